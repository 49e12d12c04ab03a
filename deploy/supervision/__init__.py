"""The supervisor: it starts, watches and restarts the other processes."""
