"""What quantisation costs: each server's perplexity, and how far its logprobs are from the first's.

python bench/perplexity.py URL [URL ...]

The text is Python's language reference, as `help()` has it, in pieces of 4,000 characters.
"""

import json
import sys
import urllib.request
from pydoc_data.topics import topics

import numpy as np

PIECES, CHARACTERS = 64, 4000


def logprobs(url, prompts):
    body = {"prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 0}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        choices = json.load(response)["choices"]
    return np.concatenate([choice["logprobs"]["token_logprobs"][1:] for choice in choices])


def main():
    text = "".join(topics.values())
    prompts = [text[i * CHARACTERS : (i + 1) * CHARACTERS] for i in range(PIECES)]
    results = [logprobs(url, prompts) for url in sys.argv[1:]]
    print(f"{len(results[0]):,} tokens")
    for url, values in zip(sys.argv[1:], results, strict=True):
        errors = np.abs(values - results[0])
        print(
            f"{url}: perplexity {np.exp(-values.mean()):.3f}; logprob error: "
            f"mean {errors.mean():.4f}, 99th percentile {np.percentile(errors, 99):.3f}"
        )


if __name__ == "__main__":
    main()
