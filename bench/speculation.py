"""Measure what speculative decoding gains on a real model, and what it costs where drafts fail.

    python bench/speculation.py [MODEL] [--repeats 3] [--draft-model MODEL] [--eagle3 FOLDER]
                                [--only TASK,…] [--servers NAME,…]

Starts one server without drafts and one for each proposer, and sends each the same chats. With an
EAGLE-3 head, `failing` is a server whose head has its LM head's rows shuffled.
"""

import argparse
import contextlib
import re
import shutil
import statistics
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors.torch
import torch

from stretto.deploy import launch

TEXTS = [
    "The ferry leaves the harbour at seven each morning and crosses to the island in forty "
    "minutes. Passengers may bring bicycles, but cars must be booked a day ahead. In winter "
    "the ferry runs only on weekdays, and it stays in port whenever the wind is too strong. "
    "Tickets are sold at the kiosk beside the pier, where the bus timetable is also posted.",
    "To bake the bread, mix the flour with water and salt, and leave the dough to rest overnight. "
    "In the morning fold it twice, shape it into a round loaf and let it rise under a cloth for "
    "hours. Heat the oven with a heavy pot inside, bake the loaf covered for thirty minutes, then "
    "remove the lid and wait until the crust is dark. Let it cool before you cut it.",
    "def average_price(orders):\n    total = 0\n    count = 0\n    for order in orders:\n"
    "        if order.status == 'cancelled':\n            continue\n        total += order.price\n"
    "        count += 1\n    if count == 0:\n        return None\n    return total / count\n",
]
EDITS = ["ferry with boat", "bread with cake", "total with subtotal"]
ORDERS = [
    "Order 5521: two desk lamps at 40 dollars each, sent to Lisbon, Portugal. Paid, express.",
    "Order 318: one wool blanket at 75 dollars, sent to Oslo, Norway. Not paid, standard.",
    "Order 90417: six coffee mugs at 9 dollars each, sent to Osaka, Japan. Paid, standard.",
]
FIELDS = {
    "order_number": {"type": "integer"},
    "product_name": {"type": "string", "maxLength": 30},
    "quantity_ordered": {"type": "integer"},
    "unit_price_dollars": {"type": "integer"},
    "shipping_city": {"type": "string", "maxLength": 20},
    "shipping_country": {"type": "string", "maxLength": 20},
    "payment_received": {"type": "boolean"},
    "delivery_method": {"enum": ["standard", "express"]},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}
QUESTIONS = [
    "Write a story about a lighthouse keeper who finds a map.",
    "Why do leaves change colour in autumn?",
    "Plan a weekend in Prague for a family with two children.",
    "Draft an email that asks my landlord to repair the heating.",
    "What should I think about before adopting an older dog?",
    "In plain words, how does a bank decide on its interest rates?",
    "Our team misses its deadlines. What can we do about it?",
    "Tell me about the causes of the French Revolution.",
]
TASKS = {
    "copy and edit": [
        (f"{text}\n\nRepeat the text above word for word, but replace {edit}.", {})
        for text, edit in zip(TEXTS, EDITS, strict=True)
    ],
    "compact JSON": [
        (f"Extract as JSON: {order}", {"json_schema": SCHEMA, "disable_any_whitespace": True})
        for order in ORDERS
    ],
    "free text": [(question, {}) for question in QUESTIONS],
    "sampled text": [(question, {"temperature": 0.7, "seed": 0}) for question in QUESTIONS],
    "32 at once": [(QUESTIONS[1], {"temperature": 0.7, "seed": 0, "ignore_eos": True, "n": 32})],
    "256 at once": [(QUESTIONS[1], {"temperature": 0.7, "seed": 0, "ignore_eos": True, "n": 256})],
}


def counters(client):
    with urllib.request.urlopen(client.server_info()["url"] + "/metrics") as response:
        text = response.read().decode()
    names = ("generation_tokens_total", "accepted_draft_tokens_total")
    return [float(re.search(rf"^stretto_{name}{{.*}} (.*)$", text, re.M)[1]) for name in names]


def send(client, requests):
    def chat(request):
        options = {"max_tokens": 128, "temperature": 0} | request[1]
        replies = client.chat([{"role": "user", "content": request[0]}], **options)
        return [reply.token_ids for reply in (replies if "n" in options else [replies])]

    start = time.perf_counter()
    replies = [reply for request in requests for reply in chat(request)]
    return sum(map(len, replies)) / (time.perf_counter() - start), replies


def compare(task, requests, clients, repeats):
    """The servers take turns, so that a change in the machine's speed affects them all alike."""
    replies = {name: send(client, requests)[1] for name, client in clients.items()}  # warms up
    before = {name: counters(client) for name, client in clients.items()}
    rounds = [{name: send(c, requests)[0] for name, c in clients.items()} for _ in range(repeats)]
    for name, client in clients.items():
        tokens, accepted = (b - a for a, b in zip(before[name], counters(client), strict=True))
        rate = statistics.median(rates[name] for rates in rounds)
        ratio = statistics.median(rates[name] / rates["none"] for rates in rounds)
        same = sum(a == b for a, b in zip(replies[name], replies["none"], strict=True))
        print(
            f"{task:14} {name:8} {rate:6.0f} tok/s  x{ratio:.2f}  "
            f"{tokens / (tokens - accepted):.2f} tokens a step  "
            f"{same}/{len(replies[name])} replies identical",
            flush=True,
        )


def shuffled_head(head, folder):
    weights = safetensors.torch.load_file(Path(head, "model.safetensors"))
    order = torch.randperm(len(weights["lm_head.weight"]))
    weights["lm_head.weight"] = weights["lm_head.weight"][order]
    safetensors.torch.save_file(weights, Path(folder, "model.safetensors"))
    shutil.copy(Path(head, "config.json"), folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--draft-model")
    parser.add_argument("--only", default=",".join(TASKS))
    parser.add_argument("--eagle3")
    parser.add_argument("--servers", help="by default, all")
    args = parser.parse_args()
    variants = {"none": {}} | {
        name: {"speculative_algorithm": name} for name in ("ngram", "grammar")
    }
    if args.draft_model:
        variants["draft"] = {"draft_model": args.draft_model}
    small = {
        "kv_cache_tokens": 50_000,
        "api_server_count": 1,
        "grammar_compilers": 1,
    }
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        if args.eagle3:
            failing = shuffled_head(args.eagle3, stack.enter_context(tempfile.TemporaryDirectory()))
            trees = {"speculative_eagle_topk": 4, "speculative_tokens": 15}
            variants["chains"] = {"draft_model": args.eagle3}
            variants["trees"] = {"draft_model": args.eagle3} | trees
            variants["failing"] = {"draft_model": failing}
        if args.servers:
            variants = {name: variants[name] for name in ["none", *args.servers.split(",")]}
        starting = [launch(args.model, **small, **settings) for settings in variants.values()]
        clients = dict(zip(variants, threads.map(stack.enter_context, starting), strict=True))
        for task in args.only.split(","):
            compare(task, TASKS[task], clients, args.repeats)


if __name__ == "__main__":
    main()
