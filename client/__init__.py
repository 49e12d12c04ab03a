"""The ZMQ SDK."""
