"""Sampling: one facade, several providers."""
