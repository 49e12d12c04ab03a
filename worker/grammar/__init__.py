"""This rank's compiled grammars, matchers and masks."""
