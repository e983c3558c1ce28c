"""The ways to spend the bits, each with all that differs between them."""
