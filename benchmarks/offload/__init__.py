"""Serving a model that is larger than the card."""
