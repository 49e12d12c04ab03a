"""Allocates a rank's experts, and says where each checkpoint layout keeps them."""

from typing import NamedTuple

import torch

from ..loading.loader import DUMMY_BIAS, DUMMY_MATRIX, DummyValues, Source
from ..quantization.formats import StoredMatrix
from ..quantization.weights import QuantizedWeights
from .builder import Axis, Builder
from .experts import MXFP4_BLOCK, MXFP4_SCALES_ALIGNMENT, ExpertWeights, repack_mxfp4

_DUMMY_NIBBLES, _DUMMY_SCALES = DummyValues(std=1), DummyValues(mean=120)  # weights of about 0.02


class ExpertShard(NamedTuple):
    """A rank has a part of every expert, or with expert parallelism, all of some experts."""

    experts: Axis
    inner: Axis
    adds_bias: bool  # of the down projection, which the sum over ranks must have only once

    @classmethod
    def of(cls, build: Builder, count: int, size: int, unit: int = 1) -> "ExpertShard":
        if build.expert_parallel:
            return cls(build.shard(count), Axis.whole(size), True)
        return cls(Axis.whole(count), build.shard(size // unit, unit), build.parallel.rank == 0)


def usual_experts(
    build: Builder, shard: ExpertShard, names: tuple[str, str, str], shared: Builder | None = None
) -> tuple[ExpertWeights, ExpertWeights]:
    """Stored one by one, under the `names` of gate, up and down; or else stacked.

    `shared` stands at a shared expert that `can_join` them. It then comes last.
    """
    (experts, inner, _), hidden = shard, build.hidden.size
    for expert in set(range(experts.size)).difference(experts.part):  # other ranks read these
        for name in names:
            build.parts.weights.skip(f"{build.prefix}{expert}.{name}.weight")
    if build.quantization and (quantized := _quantized_experts(build, shard, names, shared)):
        return quantized
    local = len(experts.part)
    gate_up = build.empty(local + bool(shared), 2, len(inner.part), hidden)
    down = build.empty(local + bool(shared), hidden, len(inner.part))
    own, part, count, size = experts.as_slice(), inner.as_slice(), experts.size, inner.size

    def source(
        name: str, shape: tuple[int, ...], index: tuple[slice, ...], to: torch.Tensor
    ) -> Source:
        return Source(build.prefix + name, shape, index, to, DUMMY_MATRIX)

    def one_expert(prefix: str, at: int) -> list[Source]:
        gate, up, out = (f"{prefix}{name}.weight" for name in names)
        return [
            Source(gate, (size, hidden), (part,), gate_up[at, 0], DUMMY_MATRIX),
            Source(up, (size, hidden), (part,), gate_up[at, 1], DUMMY_MATRIX),
            Source(out, (hidden, size), (slice(None), part), down[at], DUMMY_MATRIX),
        ]

    both = count, 2 * size, hidden
    stacked = [
        source("gate_up_proj", both, (own, part), gate_up[:local, 0]),
        source("gate_up_proj", both, (own, inner.as_slice(size)), gate_up[:local, 1]),
        source("down_proj", (count, hidden, size), (own, slice(None), part), down[:local]),
    ]
    if build.config.may_transpose_experts:
        stacked = [each._replace(may_be_transposed=True) for each in stacked]
    separate = []
    for at, expert in enumerate(experts.part):
        separate += one_expert(f"{build.prefix}{expert}.", at)
    build.parts.weights.add_alternatives(stacked, separate)
    if shared:
        build.parts.weights.add_alternatives(one_expert(shared.prefix, local))
    return ExpertWeights(gate_up.flatten(1, 2), None, None), ExpertWeights(down, None, None)


def can_join(
    build: Builder, shard: ExpertShard, names: tuple[str, str, str], shared: Builder
) -> bool:
    """Whether a shared expert of the routed ones' size can be held and run as one of them."""
    if build.expert_parallel or build.parts.lora:
        return False
    if not (quantization := build.quantization):
        return True
    both = _stored_expert(build, shard, names, 0) + _stored_apart(shared, shard, names)
    return len({quantization.format_of(matrix, False) for matrix in both}) == 1


def _stored_apart(
    build: Builder, shard: ExpertShard, names: tuple[str, str, str]
) -> list[StoredMatrix]:
    """The gate, up and down of the expert at which `build` stands."""
    gate, up, down = (f"{build.prefix}{name}.weight" for name in names)
    inner, hidden = shard.inner, build.hidden
    return [
        *(StoredMatrix(name, (inner.size, hidden.size), inner.as_slice()) for name in (gate, up)),
        StoredMatrix(down, (hidden.size, inner.size), hidden.as_slice()),
    ]


def _stored_expert(
    build: Builder, shard: ExpertShard, names: tuple[str, str, str], expert: int
) -> list[StoredMatrix]:
    assert build.quantization
    gate_up, down = (build.prefix + name for name in ("gate_up_proj", "down_proj"))
    if gate_up not in (build.quantization.stored or ()):
        return _stored_apart(build.at(str(expert)), shard, names)
    (experts, inner, _), hidden, size = shard, build.hidden, shard.inner.size
    rows = inner.as_slice(), inner.as_slice(size), hidden.as_slice()
    stacked = [(gate_up, (2 * size, hidden.size))] * 2 + [(down, (hidden.size, size))]
    return [StoredMatrix(*s, r, (expert, experts.size)) for s, r in zip(stacked, rows, strict=True)]


def _quantized_experts(
    build: Builder, shard: ExpertShard, names: tuple[str, str, str], shared: Builder | None
) -> tuple[ExpertWeights, ExpertWeights] | None:
    assert build.quantization
    inner, hidden = shard.inner, build.hidden
    each = [_stored_expert(build, shard, names, expert) for expert in shard.experts.part]
    each += [_stored_apart(shared, shard, names)] if shared else []
    if not any(build.quantization.format_of(m, False) for three in each for m in three):
        return None
    pair = (
        QuantizedWeights(build.quantization, [three[:2] for three in each], hidden.as_slice()),
        QuantizedWeights(build.quantization, [three[2:] for three in each], inner.as_slice()),
    )
    stay_quantized = all(weights.stays_quantized for weights in pair)
    are_fp8_blocks = all(weights.suits_fp8_kernels for weights in pair)

    def held(weights: QuantizedWeights) -> ExpertWeights:
        build.note_kernel_options(weights.shape, frozenset(weights.formats))
        if are_fp8_blocks:
            return ExpertWeights(*weights.as_fp8_blocks(), None)
        if stay_quantized:
            return ExpertWeights(build.empty(0), None, None, weights.as_gemm(are_experts=True))
        weights.dequantize_into(dense := build.empty(*weights.shape))
        return ExpertWeights(dense, None, None)

    return held(pair[0]), held(pair[1])


def interleaved_experts(
    build: Builder, shard: ExpertShard, is_mxfp4: bool
) -> tuple[ExpertWeights, ExpertWeights]:
    """gpt-oss's: stacked, with biases, gate and up alternating; transposed unless in MXFP4."""
    (experts, inner, adds_bias), hidden = shard, build.hidden.size
    local, width, size = len(experts.part), len(inner.part), inner.size
    own, whole = experts.as_slice(), slice(None)
    pairs = slice(2 * inner.part.start, 2 * inner.part.stop)

    def add(
        name: str,
        shape: tuple[int, ...],
        index: tuple[slice, ...],
        target: torch.Tensor,
        dummy: DummyValues = DUMMY_MATRIX,
    ) -> None:
        repack = repack_mxfp4 if name.endswith("_blocks") else None
        stored = build.prefix + name, (experts.size, *shape), (own, *index)
        build.parts.weights.add(Source(*stored, target, dummy, repack))

    gate_up_bias, down_bias = build.empty(local, 2, width), build.empty(local, hidden)
    add("gate_up_proj_bias", (2 * size,), (pairs,), gate_up_bias.transpose(1, 2), DUMMY_BIAS)
    add("down_proj_bias", (hidden,), (), down_bias, DUMMY_BIAS)
    gate_up_scales = down_scales = None
    if is_mxfp4:
        gate_up, scales = _mxfp4(build, (local, 2, width), hidden)
        blocks, used = hidden // MXFP4_BLOCK, scales[..., : hidden // MXFP4_BLOCK].transpose(1, 2)
        shape = 2 * size, blocks
        add("gate_up_proj_blocks", (*shape, 16), (pairs,), gate_up.transpose(1, 2), _DUMMY_NIBBLES)
        add("gate_up_proj_scales", shape, (pairs,), used, _DUMMY_SCALES)
        gate_up_scales = scales.flatten(1, 2)

        down, down_scales = _mxfp4(build, (local, hidden), width)
        index = whole, slice(inner.part.start // MXFP4_BLOCK, inner.part.stop // MXFP4_BLOCK)
        shape, used = (hidden, size // MXFP4_BLOCK), down_scales[..., : width // MXFP4_BLOCK]
        add("down_proj_blocks", (*shape, 16), index, down, _DUMMY_NIBBLES)
        add("down_proj_scales", shape, index, used, _DUMMY_SCALES)
    else:
        gate_up, down = build.empty(local, 2, width, hidden), build.empty(local, hidden, width)
        add("gate_up_proj", (hidden, 2 * size), (whole, pairs), gate_up.permute(0, 3, 2, 1))
        add("down_proj", (size, hidden), (inner.as_slice(),), down.transpose(1, 2))
    return (
        ExpertWeights(gate_up.flatten(1, 2), gate_up_scales, gate_up_bias.flatten(1)),
        ExpertWeights(down, down_scales, down_bias if adds_bias else None),
    )


def _mxfp4(
    build: Builder, outputs: tuple[int, ...], depth: int
) -> tuple[torch.Tensor, torch.Tensor]:
    padded = -(-depth // MXFP4_BLOCK // MXFP4_SCALES_ALIGNMENT) * MXFP4_SCALES_ALIGNMENT
    packed = build.empty(*outputs, depth // 2, dtype=torch.uint8)
    return packed, build.empty(*outputs, padded, dtype=torch.uint8).zero_()
