"""A real SGLang server on a small random checkpoint, compared with transformers."""
