"""Finds the shortest way to complete an output under its grammar, for `complete_within_budget`.

The engines say only which tokens may come next. So the common grammar is also followed here, a
byte at a time. This only ever removes tokens from an engine's mask, and can't make a reply invalid.
"""
