"""Time a vision server on pictures that no cache has seen, in images a second.

    python bench/images.py http://127.0.0.1:8000 [--repeats 2]
    python bench/images.py --describe FOLDER

Each request has one JPEG, a short question, and 16 output tokens. All of a workload's requests are
sent at once, but those of `lone` one after another. `--describe` turns a folder of make_model.py
into that of Qwen3-VL-2B, for `--load-format dummy`. Needs aiohttp and Pillow.
"""

import argparse
import asyncio
import base64
import io
import json
import random
import statistics
import time
from pathlib import Path

import aiohttp
from PIL import Image

# Requests, and the pictures' size.
WORKLOADS = {"photos": (128, (640, 480)), "screens": (48, (1280, 800)), "lone": (8, (1280, 800))}


def describe(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    names = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    tokenizer.add_tokens(names, special_tokens=True)
    tokenizer.save_pretrained(folder)
    start, image, end = tokenizer.convert_tokens_to_ids(names)
    text = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 262144}
    text["vocab_size"] = max(-(-len(tokenizer) // 128) * 128, 151936)
    tower = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}
    transformers.Qwen3VLConfig(
        architectures=["Qwen3VLForConditionalGeneration"],
        text_config=text,
        vision_config=tower | {"deepstack_visual_indexes": [5, 11, 17]},
        image_token_id=image,
        vision_start_token_id=start,
        vision_end_token_id=end,
        tie_word_embeddings=True,
        dtype="bfloat16",
    ).save_pretrained(folder)
    processor = {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))


def body(size):
    coarse = Image.frombytes("RGB", (64, 48), random.randbytes(64 * 48 * 3))
    coarse.resize(size).save(file := io.BytesIO(), "JPEG", quality=85)
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What is it?"},
    ]
    options = {"max_tokens": 16, "ignore_eos": True, "temperature": 0}
    return json.dumps({"messages": [{"role": "user", "content": content}], **options})


async def prompt_tokens(session, data):
    async with session.post("/v1/chat/completions", data=data) as response:
        response.raise_for_status()
        usage = (await response.json())["usage"]
    assert usage["completion_tokens"] == 16
    return usage["prompt_tokens"]


async def main(args):
    headers, connector = {"Content-Type": "application/json"}, aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(args.url, headers=headers, connector=connector) as session:
        for name, (count, size) in WORKLOADS.items():
            rates = []
            for _ in range(args.repeats + 1):
                requests = [prompt_tokens(session, body(size)) for _ in range(count)]
                start = time.perf_counter()
                tokens = (
                    [await r for r in requests]
                    if name == "lone"
                    else await asyncio.gather(*requests)
                )
                rates.append(count / (time.perf_counter() - start))
            rate = statistics.median(rates[1:])
            print(f"{name:8} {rate:6.1f} images/s, {tokens[0]} prompt tokens each", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", nargs="?")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--describe", metavar="FOLDER")
    args = parser.parse_args()
    describe(args.describe) if args.describe else asyncio.run(main(args))
