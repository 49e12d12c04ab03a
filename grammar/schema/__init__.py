"""JSON Schema, rewritten into plain alternatives and then spelled as a grammar."""
