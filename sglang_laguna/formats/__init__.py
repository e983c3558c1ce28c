"""The weight formats in plain torch: bytes to weights."""
