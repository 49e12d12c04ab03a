"""How many of a test set's schemas get a valid reply from `complete_within_budget`.

    python bench/completion.py FILE [--tokenizer FOLDER] [--every 1] [--n 1] [--spare 16] [--off]

FILE is as for schemas.py. `max_tokens` is `--spare` above the tokens of the schema's shortest valid
sample, as compact JSON. The model has two random layers, so it never helps by ending a value.
The exit status is 1 if a reply that finished with `stop` is invalid, or a request fails with 5xx.
"""

import argparse
import collections
import gzip
import json
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from stretto.deploy import launch

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from grammar_walks import schema_errors
from tiny_models import smollm2_folder, write_tiny_model


def outcomes(server, case, options):
    """Each reply's outcome, with the evidence unless it is valid."""
    body = {"prompt": "A short example, as JSON:\n", "json_schema": json.dumps(case["schema"])}
    response = server.post("/v1/completions", json=body | options)
    if response.is_error:
        if response.status_code >= 500:
            return [("failed", response.text)]
        compiled = server.post("/grammar/compile", json={"json_schema": body["json_schema"]})
        return [("refused" if compiled.is_success else "does not compile", response.text)]
    found = []
    for choice in response.json()["choices"]:
        if choice["finish_reason"] != "stop":
            found.append(("out of tokens", choice["text"][-200:]))
        elif errors := schema_errors(case["schema"], choice["text"]):
            found.append(("invalid", f"{errors[0][:200]} in {choice['text']}"))
        else:
            found.append(("valid, steered" if choice["stop_reason"] == "budget" else "valid", ""))
    return found


def write_model(folder, tokenizer_folder, vocab_size):
    write_tiny_model(folder, vocab_size=vocab_size, eos_token_id=None)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_folder / name, Path(folder) / name)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokenizer", type=Path, help="by default, SmolLM2's")
    parser.add_argument("--every", type=int, default=1, help="take one schema in so many")
    parser.add_argument("--n", type=int, default=1, help="replies for each schema")
    parser.add_argument("--spare", type=int, default=16)
    parser.add_argument("--off", action="store_true", help="without steering, for comparison")
    args = parser.parse_args()
    with (gzip.open if args.file.suffix == ".gz" else open)(args.file, "rt") as lines:
        cases = [json.loads(line) for line in lines][:: args.every]
    tokenizer_folder = args.tokenizer or smollm2_folder()
    tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))

    def options(case):
        """A schema without a sample gets only the spare tokens."""
        texts = (json.dumps(v, separators=(",", ":"), ensure_ascii=False) for v in case["valid"])
        sizes = (len(tokenizer.encode(text, add_special_tokens=False)) for text in texts)
        limit = {"max_tokens": min(sizes, default=0) + args.spare}
        steering = {"complete_within_budget": not args.off}
        return {"temperature": 1.2, "seed": 0, "n": args.n} | limit | steering

    replies, all_valid = collections.Counter(invalid=0), 0
    with (
        tempfile.TemporaryDirectory() as folder,
        launch(
            write_model(folder, tokenizer_folder, tokenizer.get_vocab_size()), device="cpu"
        ) as sdk,
        httpx.Client(base_url=sdk.server_info()["url"], timeout=None, trust_env=False) as server,
        ThreadPoolExecutor(8) as threads,
    ):
        results = threads.map(lambda case: outcomes(server, case, options(case)), cases)
        for case, found in zip(cases, results, strict=True):
            replies.update(outcome for outcome, _ in found)
            all_valid += all(outcome.startswith("valid") for outcome, _ in found)
            for outcome, evidence in found:
                if evidence and not args.off:
                    print(f"{case['name']}: {outcome}: {evidence[:400]!r}", flush=True)
        metrics = text_string_to_metric_families(server.get("/metrics").text)
        totals = {sample.name: sample.value for family in metrics for sample in family.samples}

    compiled = len(cases) - replies["does not compile"]
    print(f"{len(cases)} schemas, of which {compiled} compile")
    print(f"{all_valid} of those ({all_valid / compiled:.1%}) got only valid replies")
    for outcome, count in sorted(replies.items()):
        print(f"{count:6}  {outcome}")
    seconds = totals["stretto_mask_seconds_sum"] / totals["stretto_generation_tokens_total"]
    print(f"masks took {1000 * seconds:.2f} ms a token")
    sys.exit(bool(replies["invalid"] or replies["failed"]))


if __name__ == "__main__":
    main()
