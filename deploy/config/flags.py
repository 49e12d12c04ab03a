"""Builds `Settings` from command-line flags, a YAML file or keyword arguments."""

import argparse
import contextlib
import difflib
import io
import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import inspect

from ...protocol.errors import StartError
from ...protocol.settings import Settings

_NEGATED = {"disable-radix-cache": "enable_prefix_caching"}  # SGLang's switch for the opposite
# Switches of vLLM and SGLang that ask only for what Stretto always does.
ALWAYS_ON = (
    "enable-auto-tool-choice",
    "enable-cache-report",
    "enable-chunked-prefill",
    "enable-metrics",
    "enable-prompt-tokens-details",
    "trust-remote-code",  # accepted, but Stretto never runs a model's code
)
# Flags of vLLM and SGLang that are refused, each with what to do instead.
NOT_TAKEN = {
    "max-cpu-loras max-loaded-loras": "Every loaded adapter stays in the supervisor's memory.",
    "lora-target-modules": "Adapters may change any attention or dense MLP projection.",
    "pipeline-parallel-size pp pp-size": "Use --tensor-parallel-size, which can span nodes.",
    "ep-size expert-parallel-size": "Use --enable-expert-parallel, which spans all the ranks.",
    "distributed-executor-backend nnodes dist-init-addr": "For several nodes, use --ray-address.",
    "download-dir": "Set HF_HUB_CACHE.",
    "generation-config sampling-defaults override-generation-config preferred-sampling-params": (
        "Defaults always come from the model's generation_config.json."
    ),
    "structured-outputs-config": "Use --grammar-backend.",
    "scheduling-policy schedule-policy": "The order is always by priority, then by arrival.",
    "incremental-streaming-output": "Each request sets its own incremental_streaming_output.",
    "disable-decode-cuda-graph disable-prefill-cuda-graph": "Use --enforce-eager.",
}

_TOKEN_COUNTS = ("max_model_len", "max_num_batched_tokens", "kv_cache_tokens")
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


class Flag:
    def __init__(self, field: inspect.Field) -> None:
        assert isinstance(field.type, inspect.Metadata)
        assert field.type.extra and field.type.extra_json_schema
        self.setting = field.name
        self.default = field.default
        self.names: list[str] = [field.name.replace("_", "-"), *field.type.extra["aliases"]]
        self.description: str = field.type.extra_json_schema["description"]
        self.type = field.type.type
        kinds = self.type.types if isinstance(self.type, inspect.UnionType) else [self.type]
        literals = (kind for kind in kinds if isinstance(kind, inspect.LiteralType))
        self.choices = [str(value) for kind in literals for value in kind.values]
        self.is_switch = isinstance(kinds[0], inspect.BoolType)
        self.takes_json = isinstance(kinds[0], inspect.DictType | inspect.ListType)

    def spellings(self) -> list[str]:
        """vLLM's users write -tp, and SGLang's --tp."""
        return [f"--{name}" for name in self.names] + [f"-{n}" for n in self.names if len(n) <= 2]


_STRUCT = inspect.type_info(Settings)
assert isinstance(_STRUCT, inspect.StructType)
FLAGS = [Flag(field) for field in _STRUCT.fields]
_BY_NAME = {name: flag for flag in FLAGS for name in flag.names}


def add_flags(parser: argparse.ArgumentParser, other_positionals: bool = False) -> None:
    """With `other_positionals`, no flag takes several words, since it would swallow those."""
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="Same as --model.")
    parser.add_argument("--config", metavar="FILE", help="YAML file of these flags; flags win.")
    for flag in FLAGS:
        options: dict[str, Any] = {"help": flag.description}
        if flag.is_switch:
            options["action"] = argparse.BooleanOptionalAction
        elif flag.choices:
            options["metavar"] = "|".join(flag.choices)
        else:
            options["metavar"] = flag.setting.rpartition("_")[2].upper()
            options["action"] = "append" if flag.default == () else "store"
        if flag.setting == "served_model_name" and not other_positionals:
            options["nargs"] = "+"
        if flag.setting in ("lora_modules", "allowed_media_domains") and not other_positionals:
            options |= {"action": "extend", "nargs": "+"}
        if flag.default not in (None, (), False):
            options["help"] += f" Default: {flag.default}."
        parser.add_argument(*flag.spellings(), dest=flag.setting, default=None, **options)
    for name, setting in _NEGATED.items():
        parser.add_argument(
            f"--{name}", dest=setting, action="store_false", default=None, help=argparse.SUPPRESS
        )
    for name in ALWAYS_ON:
        parser.add_argument(f"--{name}", action="store_true", help=argparse.SUPPRESS)


def advice(name: str, known: Collection[str]) -> str:
    """The hint that ends the error about the unknown flag `name`. Names have no leading dashes."""
    if _BY_NAME.keys() <= set(known):  # the command starts a server
        if name.removeprefix("no-") in ALWAYS_ON:
            return ". That can only be on."
        for names, instead in NOT_TAKEN.items():
            if name in names.split():
                return f". {instead}"
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    return f"; did you mean {close[0]}?" if close else ""


def settings_from_flags(arguments: argparse.Namespace) -> Settings:
    given = {flag.setting: getattr(arguments, flag.setting) for flag in FLAGS}
    if arguments.positional_model:
        if given["model"]:
            raise StartError("the model is given twice: as MODEL and by --model")
        given["model"] = arguments.positional_model
    names = given["served_model_name"]
    # In `--served-model-name NAME MODEL`, the flag has taken the model for a second name.
    may_end_in_model = isinstance(names, list) and len(names) > 1 and not given["model"]
    if may_end_in_model and ("/" in names[-1] or Path(names[-1]).is_dir()):
        given["served_model_name"], given["model"] = names[:-1], names[-1]
    from_file = _canonical(_read_config(Path(arguments.config))) if arguments.config else {}
    return settings_from(from_file | _canonical(given))


def settings_from(values: Mapping[str, Any]) -> Settings:
    """Keys are flags or their aliases, with dashes or underscores. None means "not given"."""
    values = _in_own_spelling(_canonical(values))
    try:
        return msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        name = re.split(r"\W", place)[0]
        flag = _BY_NAME[name.replace("_", "-")]
        if flag.choices:
            problem = f"expected one of {', '.join(flag.choices)}"
        raise StartError(f"--{flag.names[0]} can't be {values[name]!r}: {problem}") from None


def _in_own_spelling(values: dict[str, Any]) -> dict[str, Any]:
    """Translate what vLLM's flags take: JSON, counts such as 32k, and several model names."""
    values = dict(values)
    for flag in FLAGS:
        if flag.takes_json and isinstance(text := values.get(flag.setting), str):
            try:
                values[flag.setting] = msgspec.json.decode(text)
            except msgspec.DecodeError as error:
                raise StartError(f"--{flag.names[0]} takes JSON: {error}") from None
    for name in _TOKEN_COUNTS:
        if short := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kmgKMG])", str(values.get(name))):
            values[name] = int(Decimal(short[1]) * _MULTIPLIERS[short[2]])
    if values.get("max_model_len") in (-1, "-1", "auto"):  # as long as fits, which is the default
        del values["max_model_len"]
    if (names := values.get("served_model_name")) and isinstance(names, list | tuple):
        values["served_model_name"], *aliases = names
        values["served_model_alias"] = [*aliases, *values.get("served_model_alias", ())]
    return values


def _canonical(values: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in values.items():
        name = str(key).strip().lstrip("-").replace("_", "-")
        opposite = _NEGATED.get(name, name.removeprefix("no-")).replace("_", "-")
        if opposite != name and opposite in _BY_NAME and isinstance(value, bool):
            name, value = opposite, not value
        if name in ALWAYS_ON and (value is True or value is None):
            continue
        if name not in _BY_NAME:
            raise StartError(f"unknown setting {key}{advice(name, _BY_NAME)}")
        flag = _BY_NAME[name]
        if flag.setting in settings:
            raise StartError(f"the setting {flag.names[0]} is given twice")
        if isinstance(value, str) and isinstance(flag.type, inspect.FloatType):
            with contextlib.suppress(ValueError):
                value = float(value)  # msgspec would take only JSON's spellings, and not .5
        if value is not None:
            value = str(value) if isinstance(value, Path) else value
            settings[flag.setting] = (
                [value] if flag.default == () and isinstance(value, str) else value
            )
    return settings


def _read_config(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        # From a stream, PyYAML's errors don't quote the line, which may hold the API key.
        root = yaml.compose(io.BytesIO(content), yaml.SafeLoader)
        values = yaml.safe_load(io.BytesIO(content))
    except (OSError, yaml.YAMLError) as error:
        raise StartError(f"can't read {path}: {error}") from None
    if values is None:
        return {}
    if root is None or not isinstance(values, dict):
        raise StartError(f"{path} must map flags to values, as in `port: 8000`")
    seen = set()
    for key, value in root.value:
        if key.value in seen:  # YAML would silently keep the last
            raise StartError(f"{path}, line {key.start_mark.line + 1}: {key.value} is given twice")
        seen.add(key.value)
        # Keep the value as typed, like a flag's. YAML would read the revision 1.10 as 1.1, and the
        # port 0100 as 64.
        if value.tag.endswith((":int", ":float", ":timestamp")):
            values[key.value] = value.value
    return values
