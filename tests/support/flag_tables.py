"""The manual's tables of flags. `make docs` runs this file, which rewrites them in place."""

import re
from pathlib import Path

from stretto.deploy.config.flags import ALWAYS_ON, FLAGS, NOT_TAKEN

DOCS = Path(__file__).parents[2] / "docs"
# Each heading, by the first setting under it.
SECTIONS = {
    "model": "Model",
    "host": "HTTP and the SDK",
    "device": "Device, batches and KV cache",
    "tensor_parallel_size": "Replicas",
    "enable_lora": "LoRA",
    "language_model_only": "Images",
    "metrics_compat": "Metrics and logs",
    "seed": "Sampling",
    "speculative_algorithm": "Speculative decoding",
    "grammar_backend": "Grammars, tools and thinking",
}


def listing(words):
    return ", ".join(f"`{word}`" for word in words)


def spelled(names):
    return listing(("-" if len(name) <= 2 else "--") + name for name in names)


def row(flag):
    meaning, _, default = flag.description.partition(" Default: ")
    if isinstance(flag.default, bool):
        default = "on" if flag.default else "off"
    elif flag.default not in (None, ()):
        value = f"{flag.default:g}" if isinstance(flag.default, float) else flag.default
        meaning, default = flag.description, f"`{value}`"
    name, *aliases = flag.spellings()
    names = f"`{name}`" + "".join(f"<br>`{alias}`" for alias in aliases)
    values = f" One of {listing(flag.choices)}." if flag.choices else ""
    return f"| {names} | {default.removesuffix('.') or 'none'} | {meaning}{values} |"


def all_flags():
    for flag in FLAGS:
        if title := SECTIONS.get(flag.setting):
            yield from ["", f"### {title}", "", "| Flag and aliases | Default | Meaning |"]
            yield "|---|---|---|"
        yield row(flag)


def peer_flags():
    yield from ["", "| Flag | What happens |", "|---|---|"]
    yield f"| {spelled(ALWAYS_ON)} | Accepted, and changes nothing. |"
    for names, instead in NOT_TAKEN.items():
        yield f"| {spelled(names.split())} | Refused. {instead} |"


PAGES = {DOCS / "configuration.md": all_flags, DOCS / "migration.md": peer_flags}


def renewed(page):
    table = re.sub(r"(?<= )--[a-z-]+", r"`\g<0>`", "\n".join(PAGES[page]()))
    between = r"(?<=<!-- Written by `make docs`. -->\n).*(?=<!-- End. -->)"
    text, count = re.subn(between, lambda _: table + "\n\n", page.read_text(), flags=re.DOTALL)
    assert count == 1, f"{page} has lost its markers"
    return text


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(renewed(page))
