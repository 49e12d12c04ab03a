"""One file for each architecture. `registry` lists them, and docs/models.md shows how to add one.

Importing these files loads no torch, so the supervisor can check a config before any download.
"""
