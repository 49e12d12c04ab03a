"""The processes that handle text: fronts and detokenizers. Neither imports torch."""
