"""Fills a model's weights, from safetensors or with random values."""
