"""Fetches, decodes and resizes a request's images."""
