"""The detokenizer: incremental text, stop strings, logprobs and parsers."""
