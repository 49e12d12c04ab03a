"""JSON Schema to grammar: a schema is rewritten as a union of shapes, and each becomes rules."""
