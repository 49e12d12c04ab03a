"""Plug-ins that see the sampler."""
