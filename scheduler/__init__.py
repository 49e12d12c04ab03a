"""The scheduler process: queues, KV pages, the prefix cache and every verdict."""
