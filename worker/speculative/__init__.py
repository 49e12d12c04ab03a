"""Proposers of draft tokens. The sampler verifies them."""
