"""Turns flags and a checkpoint into the settings and model description of a server."""
