"""The `sglang-laguna` command: one small module for each subcommand."""
