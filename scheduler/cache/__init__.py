"""The KV cache's pages, and the prefix cache."""
