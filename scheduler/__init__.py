"""The scheduler: continuous batching, the KV and prefix caches, and grammar admission."""
