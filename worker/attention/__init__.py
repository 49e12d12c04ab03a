"""Attention back ends: which kernel attends for which of a step's tokens, and with what plan."""
