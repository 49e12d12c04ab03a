"""The detokenizer: incremental detokenization, stop strings, logprob JSON and output parsing."""
