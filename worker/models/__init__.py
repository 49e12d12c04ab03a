"""One decoder for every supported architecture."""
