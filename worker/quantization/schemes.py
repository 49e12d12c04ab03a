"""Reads config.json's `quantization_config`, and refuses unknown schemes. It imports no torch."""

import re
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from ...protocol.errors import StartError

FormatName = Literal["fp8", "to-fp8", "awq", "gptq", "int4", "mxfp4", "nvfp4", "modelopt-nvfp4"]
_Size = Annotated[int, msgspec.Meta(ge=1)]


class Format(NamedTuple):
    """How one matrix is stored. "int4" and the next two are those of compressed-tensors."""

    name: FormatName
    group: int = 0  # inputs that share a scale; 0 for all
    block_rows: int = 1  # outputs that share it; 0 for all
    has_zeros: bool = False
    reordered: bool = False  # a group's inputs are not adjacent
    scale_suffix: str = "_scale"  # FP8 only

    @property
    def kind(self) -> Literal["fp8", "int4", "fp4"]:
        return "fp8" if "fp8" in self.name else "fp4" if "fp4" in self.name else "int4"


class Scheme(NamedTuple):
    """A checkpoint's tensors say which matrices are quantised, and how. This says the rest."""

    default: Format  # where there are no tensors to look at
    ignored: tuple[str, ...] = ()  # patterns of the modules that `default` is not for
    block: tuple[int, int] = (128, 128)  # of FP8
    fp8_inputs: bool = True  # FP8 weights multiply FP8 inputs, on GPUs that can
    zero_offset: int = 0  # GPTQ's first version stores zero points less 1

    def ignores(self, module: str) -> bool:
        return any(re.match(pattern, module) for pattern in self.ignored)


TO_FP8 = Scheme(Format("to-fp8"))  # for --quantization fp8
_FP4_FORMATS = {"mxfp4": Format("mxfp4", 32), "nvfp4": Format("nvfp4", 16)}


def parse_scheme(fields: dict[str, Any]) -> Scheme:
    method = str(fields.get("quant_method", "unnamed")).lower()
    if method not in _METHODS:
        raise StartError(
            f"quantisation ({method}) is not supported; these are: {', '.join(_METHODS)}"
        )
    given = {name: value for name, value in fields.items() if value is not None}
    return msgspec.convert(given, _METHODS[method]).scheme()


def _refusal(what: str) -> StartError:
    return StartError(f"quantisation with {what} is not supported")


def _containing(names: list[str]) -> tuple[str, ...]:
    """Patterns of the modules that have one of these among their dotted parts. `*` is any text."""
    return tuple(rf"(.*\.)?{re.escape(name)}(\.|$)".replace(r"\*", ".*") for name in names)


class _Method(msgspec.Struct):
    def scheme(self) -> Scheme:
        raise NotImplementedError


class _Fp8(_Method):
    weight_block_size: tuple[_Size, _Size] | None = None
    fmt: str = "e4m3"
    modules_to_not_convert: list[str] = []
    ignored_layers: list[str] = []

    def scheme(self) -> Scheme:
        if "e4m3" not in self.fmt:
            raise _refusal(f"fmt {self.fmt}")
        ignored = _containing(self.modules_to_not_convert + self.ignored_layers)
        if not (block := self.weight_block_size):
            return Scheme(Format("fp8", block_rows=0), ignored)
        return Scheme(Format("fp8", block[1], block[0], scale_suffix="_scale_inv"), ignored, block)


class _Awq(_Method):
    bits: int = 4
    group_size: int = 128
    version: str = "gemm"
    modules_to_not_convert: list[str] = []

    def scheme(self) -> Scheme:
        if self.bits != 4 or self.version.lower() != "gemm":
            raise _refusal(f"AWQ's {self.bits} bits in version {self.version}")
        default = Format("awq", max(self.group_size, 0), has_zeros=True)
        return Scheme(default, _containing(self.modules_to_not_convert))


class _Gptq(_Method):
    bits: int
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str = "gptq"
    dynamic: dict[str, dict[str, Any]] = {}  # patterns with other settings; "-:" is for 16 bits

    def scheme(self) -> Scheme:
        for bits in (self.bits, *(each.get("bits", 4) for each in self.dynamic.values())):
            if bits != 4:
                raise _refusal(f"GPTQ's {bits} bits")
        if self.checkpoint_format not in ("gptq", "gptq_v2"):
            raise _refusal(f"checkpoint_format {self.checkpoint_format}")
        group = max(self.group_size, 0)
        has_zeros = not all([self.sym, *(each.get("sym", True) for each in self.dynamic.values())])
        return Scheme(
            Format("gptq", group, has_zeros=has_zeros, reordered=self.desc_act and group > 0),
            tuple(pattern[2:] for pattern in self.dynamic if pattern.startswith("-:")),
            zero_offset=self.checkpoint_format == "gptq",
        )


class _Values(msgspec.Struct):
    """How compressed-tensors quantises weights, or inputs."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[_Size, _Size] | None = None
    actorder: str | bool | None = None

    def as_format(self) -> Format:
        group = max(self.group_size or 0, 0)
        match self.type, self.num_bits, self.strategy:
            case "float", 8, "block" if self.block_structure:
                return Format("fp8", self.block_structure[1], self.block_structure[0])
            case "float", 8, "channel" | "tensor":
                return Format("fp8", block_rows=self.strategy == "channel")
            case "float", 4, _ if group in (16, 32):
                return _FP4_FORMATS["nvfp4" if group == 16 else "mxfp4"]
            case "int", 4, "group" | "channel":
                reordered = self.actorder in (True, "group", "dynamic")
                return Format("int4", group, has_zeros=not self.symmetric, reordered=reordered)
        raise _refusal(f"weights of {self.type}{self.num_bits} by {self.strategy}")


class _Group(msgspec.Struct):
    weights: _Values
    input_activations: _Values | None = None


class _CompressedTensors(_Method):
    config_groups: dict[str, _Group] = {}
    ignore: list[str] = []
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}

    def scheme(self) -> Scheme:
        if self.sparsity_config.get("format", "dense") != "dense" or self.transform_config:
            raise _refusal("a transform_config" if self.transform_config else "a sparsity_config")
        groups = [
            (each.weights.as_format(), each.input_activations)
            for each in self.config_groups.values()
        ]
        for stored, inputs in groups:
            if inputs and (stored.kind == "int4" or inputs.type != "float"):
                raise _refusal(f"{stored.kind} weights and {inputs.type}{inputs.num_bits} inputs")
        fp8 = [(stored, inputs) for stored, inputs in groups if stored.kind == "fp8"]
        blocks = [(stored.block_rows, stored.group) for stored, _ in fp8 if stored.group]
        ignored = [name[3:] if name[:3] == "re:" else f"{re.escape(name)}$" for name in self.ignore]
        return Scheme(
            groups[0][0] if groups else Format("fp8"),
            tuple(ignored if groups else [""]),  # without groups, only the KV cache has scales
            blocks[0] if blocks else (128, 128),
            all(inputs for _, inputs in fp8),
        )


class _ModelOpt(_Method):
    quant_algo: str
    quantized_layers: dict[str, dict[str, Any]] = {}  # with "MIXED_PRECISION"
    ignore: list[str] = []
    exclude_modules: list[str] = []

    def scheme(self) -> Scheme:
        known = {"FP8": Format("fp8", block_rows=0), "FP8_PER_CHANNEL_PER_TOKEN": Format("fp8")}
        known |= dict.fromkeys(("NVFP4", "W4A16_NVFP4"), Format("modelopt-nvfp4", 16))
        used = [str(layer.get("quant_algo")) for layer in self.quantized_layers.values()]
        for algorithm in (used := used or [self.quant_algo]):
            if algorithm not in known:
                raise _refusal(f"ModelOpt's {algorithm}")
        return Scheme(known[used[0]], _containing(self.ignore + self.exclude_modules))


_METHODS: dict[str, type[_Method]] = {
    "fp8": _Fp8,
    "awq": _Awq,
    "gptq": _Gptq,
    "compressed-tensors": _CompressedTensors,
    "modelopt": _ModelOpt,
}
