"""Hybrid checkpoints on disk: finding, checking, reading and writing them. No SGLang."""
