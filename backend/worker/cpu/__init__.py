"""The CPU path: float32 on an optimised BLAS, for Linux without a GPU. It fits any engine version."""
