"""Hybrid NVFP4 and EXL3 mixture-of-experts layers for SGLang."""
