"""Score two small tasks with lm-eval, through a Stretto server and with its own `hf` model.

    python -m venv /tmp/lm-eval && /tmp/lm-eval/bin/pip install 'lm-eval[api,hf]==0.4.13'
    python bench/lm_eval_parity.py /tmp/lm-eval/bin/lm_eval

lm-eval runs unmodified, and finds the tokenizer through the server. Exits with 1 unless every
score and generated text is the same, and every log-likelihood is within 1e-3.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from stretto.deploy import launch

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Australia": "Canberra",
    "Iceland": "Reykjavík",
    "Canada": "Ottawa",
    "Colombia": "Bogotá",
    "Kenya": "Nairobi",
    "Turkey": "Ankara",
    "Burkina Faso": "Ouagadougou",
    "Malaysia": "Kuala Lumpur",
    "Brazil": "Brasília",
    "Bhutan": "Thimphu",
}
TASKS = {
    "capital_choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "cities",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "capital_text": {
        "output_type": "generate_until",
        "doc_to_target": " {{capital}}",
        "generation_kwargs": {"until": ["\n", ".", ",", "Q:", "A:"], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder: Path) -> None:
    cities = list(CAPITALS.values())
    rows = [
        {
            "country": country,
            "capital": capital,
            "cities": [cities[(i + shift - i % 4) % len(cities)] for shift in range(4)],
            "label": i % 4,
        }
        for i, (country, capital) in enumerate(CAPITALS.items())
    ]
    data = folder / "capitals.jsonl"
    data.write_text("\n".join(map(json.dumps, rows)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "doc_to_text": "Q: What is the capital of Italy?\nA: Rome\n\n"
        "Q: What is the capital of {{country}}?\nA:",
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))


def evaluate(program: str, folder: Path, kind: str, model_args: str) -> tuple[dict, dict]:
    """Return the scores, and each task's answers in order."""
    output = folder / kind
    command = [program, "--model", kind, "--model_args", model_args, "--device", "cpu"]
    command += ["--tasks", ",".join(TASKS), "--include_path", str(folder), "--batch_size", "2"]
    subprocess.run([*command, "--log_samples", "--output_path", str(output)], check=True)
    results = json.loads(next(output.rglob("results_*.json")).read_text())["results"]
    scores = {
        f"{name} {metric['metric']}": results[name][f"{metric['metric']},none"]
        for name, task in TASKS.items()
        for metric in task["metric_list"]
    }
    answers = {}
    for name in TASKS:
        lines = next(output.rglob(f"samples_{name}_*.jsonl")).read_text().splitlines()
        samples = sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])
        answers[name] = [answer for sample in samples for answer in sample["filtered_resps"]]
    return scores, answers


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lm_eval", help="path of the lm_eval program")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tasks(folder)
        with launch(args.model, device="cpu", served_model_name="served") as client:
            served = f"model=served,base_url={client.server_info()['url']}/v1/completions"
            scores, ours = evaluate(args.lm_eval, folder, "local-completions", served)
        local = f"pretrained={args.model},dtype=float32"
        expected, theirs = evaluate(args.lm_eval, folder, "hf", local)

    for name, score in scores.items():
        print(f"{name:26} served {score:.4f}   hf {expected[name]:.4f}")
    pairs = list(zip(ours["capital_choice"], theirs["capital_choice"], strict=True))
    gap = max(abs(float(one[0]) - float(other[0])) for one, other in pairs)
    same_greedy = all(one[1] == other[1] for one, other in pairs)
    same_texts = ours["capital_text"] == theirs["capital_text"]
    print(f"largest gap in {len(pairs)} log-likelihoods: {gap:.1e}")
    print(f"same is_greedy flags: {same_greedy}; same generated texts: {same_texts}")
    return scores == expected and gap < 1e-3 and same_greedy and same_texts


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
