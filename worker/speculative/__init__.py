"""Makers of draft tokens: proposers on the host, and models on the device."""
