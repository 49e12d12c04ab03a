"""Triton kernels for the decoder's steps."""
