"""The stages of a conversion. Each reads and writes the work folder, and skips what is done."""
