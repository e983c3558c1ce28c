"""The hybrid layer: its reference, and the launchers of its CUDA kernels."""
