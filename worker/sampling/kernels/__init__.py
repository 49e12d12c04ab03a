"""The Triton kernels of the `triton` provider."""
