"""Quantised checkpoints: their schemes, their tensors, and the GEMMs that keep them small."""
