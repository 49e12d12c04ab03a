"""Triton kernels of the forward pass. `ops` chooses among them; so do the attention back ends."""
