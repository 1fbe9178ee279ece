"""Numba kernels for the CPU. Each has a plain torch twin that it is tested against."""
