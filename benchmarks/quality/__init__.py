"""What a conversion costs in accuracy."""
