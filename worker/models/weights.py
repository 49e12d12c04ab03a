"""A rank's weights, as fused matrices, and where in the safetensors each part comes from."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ...protocol.errors import StartError
from ...protocol.model import ModelInfo
from .shards import Shard


@dataclass
class Linear:
    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None


@dataclass
class Layer:
    attention_norm: torch.Tensor
    qkv: Linear
    qk_norm: torch.Tensor | None  # [2, head_dim]
    output: Linear
    mlp_norm: torch.Tensor
    gate_up: Linear
    down: Linear


class _Axis(NamedTuple):
    """A dimension of a stored tensor, and this rank's part of it."""

    size: int
    part: range


def _axis(units: int, part: range | None = None, unit: int = 1) -> _Axis:
    part = part or range(units)
    return _Axis(units * unit, range(part.start * unit, part.stop * unit))


class ModelWeights:
    """Allocated once and filled by `load`, so that graphs stay valid when the weights change."""

    def __init__(
        self, model: ModelInfo, shard: Shard, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._shape, self._shard, self._device, self._dtype = model.shape, shard, device, dtype
        self._sources: dict[str, tuple[tuple[_Axis, ...], torch.Tensor]] = {}  # by stored name
        hidden, vocab = _axis(model.shape.hidden_size), _axis(model.vocab_size, shard.vocab)
        self.embedding = self.head = self._fused({"model.embed_tokens.weight": vocab}, hidden)
        if not model.shape.tied_embeddings:
            self.head = self._fused({"lm_head.weight": vocab}, hidden)
        self.layers = [self._layer(f"model.layers.{i}") for i in range(model.shape.num_layers)]
        self.final_norm = self._fused({"model.norm.weight": hidden})

    def check(self, folder: str) -> None:
        """Raise `StartError` unless the folder's tensors fit."""
        with _open_tensors(Path(folder)) as stored:
            for name, (axes, _) in self._sources.items():
                if name not in stored:
                    raise StartError(f"the weights in {folder} lack {name}")
                dtype, shape = stored[name].get_dtype(), stored[name].get_shape()
                if dtype not in ("F32", "F16", "BF16"):
                    raise StartError(f"{name} is {dtype}: quantisation is not supported")
                if shape != (expected := [axis.size for axis in axes]):
                    raise StartError(f"{name} has shape {shape}, but the model needs {expected}")

    def load(self, folder: str) -> None:
        """Only this rank's part of each tensor is read."""
        self.check(folder)
        with _open_tensors(Path(folder)) as stored:
            for name, (axes, target) in self._sources.items():
                part = stored[name][tuple(slice(p.start, min(p.stop, size)) for size, p in axes)]
                target[: len(part)].copy_(part)

    def _layer(self, name: str) -> Layer:
        shape, shard = self._shape, self._shard
        hidden, inner = _axis(shape.hidden_size), _axis(shape.intermediate_size, shard.inner)
        q = _axis(shape.num_heads, shard.heads, shape.head_dim)
        kv = _axis(shape.num_kv_heads, shard.kv_heads, shape.head_dim)
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        qk_norm = None
        if shape.qk_norm:
            norms = {f"{attention}.{x}_norm.weight": _axis(shape.head_dim) for x in "qk"}
            qk_norm = self._fused(norms).view(2, -1)
        return Layer(
            attention_norm=self._fused({f"{name}.input_layernorm.weight": hidden}),
            qkv=self._linear(attention, {"q": q, "k": kv, "v": kv}, hidden, shape.qkv_bias),
            qk_norm=qk_norm,
            output=self._linear(
                attention, {"o": hidden}, q, shape.output_bias and shard.adds_biases
            ),
            mlp_norm=self._fused({f"{name}.post_attention_layernorm.weight": hidden}),
            gate_up=self._linear(mlp, {"gate": inner, "up": inner}, hidden, shape.mlp_bias),
            down=self._linear(mlp, {"down": hidden}, inner, shape.mlp_bias and shard.adds_biases),
        )

    def _linear(self, block: str, outputs: dict[str, _Axis], inputs: _Axis, bias: bool) -> Linear:
        def parts(kind: str) -> dict[str, _Axis]:
            return {f"{block}.{name}_proj.{kind}": axis for name, axis in outputs.items()}

        weight = self._fused(parts("weight"), inputs)
        return Linear(weight, self._fused(parts("bias")) if bias else None)

    def _fused(self, rows: dict[str, _Axis], *columns: _Axis) -> torch.Tensor:
        """The named tensors, one below the other."""
        heights, width = [len(axis.part) for axis in rows.values()], [len(c.part) for c in columns]
        fused = torch.empty(sum(heights), *width, device=self._device, dtype=self._dtype)
        for (name, axis), target in zip(rows.items(), fused.split(heights), strict=True):
            self._sources[name] = (axis, *columns), target
        return fused


@contextlib.contextmanager
def _open_tensors(folder: Path) -> Iterator[dict[str, Any]]:
    """Each tensor by name, not yet read."""
    index = folder / "model.safetensors.index.json"
    stored: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        try:
            files = ["model.safetensors"]
            if index.exists():
                files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            for name in files:
                if Path(name).name != name:
                    raise ValueError(f"the index names {name}, which is not in the folder itself")
                file = stack.enter_context(safe_open(folder / name, framework="pt"))
                stored |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            SafetensorError,
        ) as error:
            raise StartError(f"can't read the safetensors in {folder}: {error}") from None
        yield stored
