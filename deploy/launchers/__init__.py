"""Starts a replica's processes, on this host or through Ray."""
