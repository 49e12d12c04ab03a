"""How many schemas of a test set are enforced exactly, and what they cost.

    python bench/schemas.py FILE [--model FOLDER] [--backend auto] [--walks 5]

FILE has a JSON object a line, perhaps gzipped: {"name", "schema", "valid": [], "invalid": []}.
A schema passes if it compiles, and a matcher accepts every valid instance and no invalid one.
With --walks, texts drawn at random from each grammar's masks are checked by jsonschema too.
"""

import argparse
import collections
import gzip
import json
import re
import sys
import time
from pathlib import Path

import numpy as np

from stretto.grammar.engines import Engines
from stretto.protocol.errors import RequestError
from stretto.protocol.options import Constraint

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from grammar_walks import Walker, model_info, schema_errors
from tiny_models import smollm2_folder


def serializations(instance):
    for separators in ((",", ":"), (", ", ": ")):
        yield json.dumps(instance, separators=separators, ensure_ascii=False)


def judge(case, engines, walker, walks, report):
    """The case's outcomes, each with the text or the message that shows it."""
    start = time.perf_counter()
    try:
        grammar_source, grammar = engines.choose(
            Constraint("json_schema", json.dumps(case["schema"]))
        )
    except RequestError as error:
        keyword = re.search(r"'([$\w]+)' at #", str(error))
        cause = keyword[1] if keyword else re.sub(r" \(?at #.*", "", str(error))[:60]
        return {"refused": str(error), f"refused: {cause}": ""}
    report[f"compile ms, {grammar_source.engine}"].append(1e3 * (time.perf_counter() - start))
    found = {}
    for kind, fault in (("valid", "valid rejected"), ("invalid", "invalid accepted")):
        for text in (text for instance in case[kind] for text in serializations(instance)):
            if engines.accepts(grammar, text) != (kind == "valid"):
                found[fault] = text
    found = found or {"passing": ""}
    for seed in range(walks):
        walk = walker.walk(grammar, seed)
        report[f"mask µs, {grammar_source.engine}"] += [
            1e6 * seconds for seconds in walk.mask_seconds
        ]
        if walk.error:
            found["walk stuck"] = f"{walk.error} after {walk.text[-200:]}"
        elif walk.finished:
            report["characters of a finished walk"].append(len(walk.text))
            if errors := schema_errors(case["schema"], walk.text):
                found["walk invalid"] = f"{errors[0][:200]} in {walk.text}"
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--model", type=Path, help="a folder with tokenizer.json (default: SmolLM2)"
    )
    parser.add_argument("--backend", default="auto", choices=["auto", "xgrammar", "llguidance"])
    parser.add_argument("--walks", type=int, default=0, help="random texts for each schema")
    parser.add_argument("--verbose", action="store_true", help="show each schema that fails")
    args = parser.parse_args()

    model = model_info(args.model or smollm2_folder())
    engines = Engines(model, args.backend)
    walker = Walker(engines, model)
    with (gzip.open if args.file.suffix == ".gz" else open)(args.file, "rt") as lines:
        cases = [json.loads(line) for line in lines]
    counts = collections.Counter(
        {"passing": 0, "refused": 0, "valid rejected": 0, "invalid accepted": 0}
    )
    report = collections.defaultdict(list)
    for case in cases:
        outcomes = judge(case, engines, walker, args.walks, report)
        counts.update(outcomes.keys())
        for outcome, detail in outcomes.items():
            if detail and args.verbose:
                print(f"{case['name']}: {outcome}: {detail[:400]!r}", flush=True)

    print(f"{len(cases)} schemas")
    for outcome, count in sorted(counts.items()):
        print(f"{count:6} {count / len(cases):6.1%}  {outcome}")
    for name, values in sorted(report.items()):
        p50, p99 = np.percentile(values, [50, 99])
        print(f"{name}: n {len(values)}, p50 {p50:.1f}, p99 {p99:.0f}, max {max(values):.0f}")
    sys.exit(any(counts[fault] for fault in ("invalid accepted", "walk invalid")))


if __name__ == "__main__":
    main()
