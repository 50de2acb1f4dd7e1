"""Numba kernels for float32, bfloat16 and float16. Attention enters through `calls`."""
