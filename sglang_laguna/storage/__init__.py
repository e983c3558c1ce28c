"""JSON, safetensors, checksums, atomic writes, the hub and threads. Knows no model."""
