"""Vision towers, the cache of their features, and how those enter a decoder's forward pass."""
