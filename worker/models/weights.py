"""Reads safetensors into the decoder's fused matrices."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ...protocol.errors import StartError
from ...protocol.model import ModelInfo


@dataclass
class Linear:
    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)


@dataclass
class Layer:
    attention_norm: torch.Tensor
    qkv: Linear
    qk_norm: torch.Tensor | None  # [2, head_dim]
    output: Linear
    mlp_norm: torch.Tensor
    gate_up: Linear
    down: Linear


@dataclass
class Weights:
    embedding: torch.Tensor
    layers: list[Layer]
    final_norm: torch.Tensor
    head: torch.Tensor


def load_weights(model: ModelInfo, device: torch.device, dtype: torch.dtype) -> Weights:
    with _open_tensors(Path(model.folder)) as stored:
        return _Reader(model, stored, device, dtype).weights()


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
                file = stack.enter_context(safe_open(folder / name, framework="pt"))
                stored |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise StartError(f"can't read the safetensors in {folder}: {error}") from None
        yield stored


class _Reader:
    def __init__(
        self, model: ModelInfo, stored: dict[str, Any], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._model = model
        self._stored = stored
        self._device = device
        self._dtype = dtype

    def weights(self) -> Weights:
        shape, vocab = self._model.shape, self._model.vocab_size
        embedding = self._fused({"model.embed_tokens.weight": vocab}, shape.hidden_size)
        head = embedding
        if not shape.tied_embeddings:
            head = self._fused({"lm_head.weight": vocab}, shape.hidden_size)
        layers = [self._layer(f"model.layers.{i}") for i in range(shape.num_layers)]
        return Weights(
            embedding, layers, self._fused({"model.norm.weight": shape.hidden_size}), head
        )

    def _layer(self, name: str) -> Layer:
        shape = self._model.shape
        hidden, inner = shape.hidden_size, shape.intermediate_size
        q, kv = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        qk_norm = None
        if shape.qk_norm:
            norms = {f"{attention}.{x}_norm.weight": shape.head_dim for x in "qk"}
            qk_norm = self._fused(norms).view(2, -1)
        return Layer(
            attention_norm=self._fused({f"{name}.input_layernorm.weight": hidden}),
            qkv=self._linear(attention, {"q": q, "k": kv, "v": kv}, hidden, shape.qkv_bias),
            qk_norm=qk_norm,
            output=self._linear(attention, {"o": hidden}, q, shape.output_bias),
            mlp_norm=self._fused({f"{name}.post_attention_layernorm.weight": hidden}),
            gate_up=self._linear(mlp, {"gate": inner, "up": inner}, hidden, shape.mlp_bias),
            down=self._linear(mlp, {"down": hidden}, inner, shape.mlp_bias),
        )

    def _linear(self, block: str, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        def parts(kind: str) -> dict[str, int]:
            return {f"{block}.{name}_proj.{kind}": size for name, size in outputs.items()}

        return Linear(
            self._fused(parts("weight"), inputs), self._fused(parts("bias")) if bias else None
        )

    def _fused(self, parts: dict[str, int], *width: int) -> torch.Tensor:
        """The named tensors, each with so many rows, one below the other."""
        fused = torch.empty(sum(parts.values()), *width, device=self._device, dtype=self._dtype)
        for name, target in zip(parts, fused.split(list(parts.values())), strict=True):
            if name not in self._stored:
                raise StartError(f"the weights in {self._model.folder} lack {name}")
            stored = self._stored[name]
            if stored.get_dtype() not in ("F32", "F16", "BF16"):
                raise StartError(f"{name} is {stored.get_dtype()}: quantisation is not supported")
            if stored.get_shape() != list(target.shape):
                raise StartError(
                    f"{name} has shape {stored.get_shape()}, "
                    f"but config.json implies {list(target.shape)}"
                )
            target.copy_(stored[:])
        return fused
