"""Whether a model fits some cards, from its descriptions and tensor headers alone."""
