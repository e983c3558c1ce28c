"""JSON, safetensors, atomic writes and threads. Knows no model."""
