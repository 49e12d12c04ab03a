"""Replies sampled at temperature 1.5 under a test set's schemas, checked by jsonschema.

    python bench/schemas_sampled.py FILE [URL] [--every 1] [--n 4] [--bias 10]

FILE is as for schemas.py. Without a URL, a server with a tiny random model is started.
The exit status is 1 if a reply that finished with `stop` is invalid, or a request fails with 5xx.
"""

import argparse
import collections
import contextlib
import gzip
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from stretto.deploy import launch

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from grammar_walks import schema_errors
from tiny_models import write_tiny_model

CLOSERS = ['"', '",', '"}', '"]', '":', ",", "}", "]"]
PROMPT = [{"role": "user", "content": "Give a short example, as JSON."}]


def closing_bias(server, bias):
    """A logit bias for closing tokens. At a high temperature, a model rarely ends a string."""
    spellings = [
        server.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()[
            "tokens"
        ]
        for text in CLOSERS
    ]
    return {tokens[0]: bias for tokens in spellings if len(tokens) == 1}


def outcomes(server, case, options):
    """Each reply's outcome, with the evidence if it is a fault."""
    body = {"messages": PROMPT, "json_schema": json.dumps(case["schema"]), **options}
    response = server.post("/v1/chat/completions", json=body)
    if response.is_error:
        return [(f"requests that got {response.status_code}", response.text)]
    found = []
    for choice in response.json()["choices"]:
        text = choice["message"]["content"]
        if choice["finish_reason"] != "stop":
            found.append(("replies that ran out of tokens", ""))
        elif errors := schema_errors(case["schema"], text):
            found.append(("invalid replies", f"{errors[0][:200]} in {text}"))
        else:
            found.append(("valid replies", ""))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("url", nargs="?")
    parser.add_argument("--every", type=int, default=1, help="take one schema in so many")
    parser.add_argument("--n", type=int, default=4, help="replies for each schema")
    parser.add_argument("--max-tokens", type=int, default=300)
    parser.add_argument("--bias", type=float, default=10, help="for tokens that close a value")
    args = parser.parse_args()
    with (gzip.open if args.file.suffix == ".gz" else open)(args.file, "rt") as lines:
        cases = [json.loads(line) for line in lines][:: args.every]

    counts = collections.Counter({"invalid replies": 0})
    with contextlib.ExitStack() as stack:
        if not (url := args.url):
            model = write_tiny_model(stack.enter_context(tempfile.TemporaryDirectory()))
            url = stack.enter_context(launch(model, device="cpu")).server_info()["url"]
        server = stack.enter_context(httpx.Client(base_url=url, timeout=None, trust_env=False))
        options = {"temperature": 1.5, "seed": 0, "n": args.n, "max_tokens": args.max_tokens}
        options["logit_bias"] = closing_bias(server, args.bias)
        threads = stack.enter_context(ThreadPoolExecutor(8))
        results = threads.map(lambda case: outcomes(server, case, options), cases)
        for case, found in zip(cases, results, strict=True):
            for outcome, evidence in found:
                counts[outcome] += 1
                if evidence:
                    print(f"{case['name']}: {outcome}: {evidence[:600]!r}", flush=True)

    print(f"{len(cases)} schemas")
    for outcome, count in sorted(counts.items()):
        print(f"{count:6}  {outcome}")
    sys.exit(bool(counts["invalid replies"]) or any("got 5" in outcome for outcome in counts))


if __name__ == "__main__":
    main()
