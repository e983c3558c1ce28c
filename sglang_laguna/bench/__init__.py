"""Checking and timing a layer on a card, for `sglang-laguna bench` and for `benchmarks/`."""
