"""Triton kernels for the steps between the matrix products."""
