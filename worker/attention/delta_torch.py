"""The gated delta rule on a CPU: runs of about the same length go through their tiles together."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import functional

from ..state_cache import TILE, StateCache
from .delta_backend import DeltaBackend, DeltaInputs, DeltaPlan, DeltaWeights

NORM_EPS = 1e-6  # of the queries' and keys' L2 norm


class _Run(NamedTuple):
    row: int
    first_token: int  # in the batch
    start: int  # the position of that token
    end: int
    origin: int  # where the matrices stand before the step
    target: int  # and after it


class TorchDeltaBackend(DeltaBackend):
    def __init__(self, cache: StateCache) -> None:
        self._cache = cache

    def plan(self, rows: torch.Tensor, positions: torch.Tensor, decodes: torch.Tensor) -> DeltaPlan:
        cache, first, by_tiles = self._cache, 0, defaultdict(list)
        for row, tokens in itertools.groupby(rows.tolist()):
            count, start = len(list(tokens)), int(positions[first])
            if row != cache.tables.padding_row:
                origin = int(_matrix_position(cache, 0, row)) if start else 0
                target = (start if decodes[first] else start + count - 1) // TILE * TILE
                run = _Run(row, first, start, start + count, origin, target)
                by_tiles[((run.end - 1 - origin) // TILE).bit_length()].append(run)
            first += count
        return _TorchDeltaPlan([_RunGroup(cache, runs) for runs in by_tiles.values()])


@dataclass
class _TorchDeltaPlan(DeltaPlan):
    groups: list["_RunGroup"]

    def run(self, inputs: DeltaInputs, weights: DeltaWeights, state_start: int) -> torch.Tensor:
        gates, size = inputs.output_gates.flatten(1), len(weights.norm)
        entries = torch.cat([each.flatten(1) for each in (*inputs[:3], *inputs[4:])], 1)
        out = gates.new_zeros(gates.shape)
        for group in self.groups:
            mixed = group.mix(entries, weights, state_start)
            normed = functional.rms_norm(mixed, [size], weights.norm, weights.eps)
            out[group.tokens] = normed.flatten(1) * functional.silu(gates[group.tokens])
        return out


class _RunGroup:
    """Lays its runs out as [runs, places], from the convolution's first input to whole tiles."""

    def __init__(self, cache: StateCache, runs: list[_Run]) -> None:
        self._cache, self._history = cache, cache.spec.conv_width - 1
        rows, first_tokens, starts, ends, origins, targets = torch.tensor(runs).T[:, :, None]
        places = torch.arange(-self._history, -(-int((ends - origins).max()) // TILE) * TILE)
        positions = self._positions = origins + places
        self._pages = cache.pages[:, rows[:, 0]].long()
        self._has_matrices = (origins[:, 0] > 0).nonzero()[:, 0]
        self._old = ((positions >= 0) & (positions < starts)).nonzero(as_tuple=True)
        self._new = (positions >= starts) & (positions < ends)
        self._used = (positions < ends)[:, self._history :, None]
        self.tokens = (first_tokens + positions - starts)[self._new]

        # For the runs' own states and for each checkpoint: where the matrices are stored, and which
        # entries. A position of -1 stores nothing.
        stops = cache.checkpoint_positions[:, rows]
        cache.checkpoint_positions[:, rows] = -1
        stops[0] = targets
        for number, run in (stops[:, :, 0] >= 0).nonzero().tolist():
            _matrix_position(cache, number, runs[run].row).fill_(stops[number, run, 0])
        kept = (positions >= stops - self._history) & (positions < stops)
        kept[0] = self._new & (positions >= targets - self._history)
        self._kept = (kept & (positions >= 0)).nonzero(as_tuple=True)
        stops[0] = torch.where(targets > origins, targets, -1)
        self._stored = [(stops == origins + at)[:, :, 0] for at in places[self._history :: TILE]]

    def mix(self, new_entries: torch.Tensor, weights: DeltaWeights, start: int) -> torch.Tensor:
        """The delta rule's output: [`tokens`, value heads, value_dim]."""
        spec, history = self._cache.spec, self._history
        entries = self._exchange_entries(new_entries, start + self._cache.matrix_bytes)
        raw, write_gates, decay_gates = entries.split([spec.conv_size, *[spec.value_heads] * 2], 2)
        length = raw.shape[1] - history
        convolved = raw[:, :length] * weights.conv[0]
        for at in range(1, spec.conv_width):
            convolved.addcmul_(raw[:, at : at + length], weights.conv[at])
        qk, values = functional.silu(convolved).split([2 * spec.key_size, spec.value_size], 2)
        qk = qk.unflatten(2, (-1, spec.key_dim))
        qk = qk * (qk.square().sum(3, keepdim=True) + NORM_EPS).rsqrt()
        queries, keys = qk.repeat_interleave(spec.group, 2).chunk(2, 2)
        steps = functional.softplus(decay_gates[:, history:] + weights.decay_biases)
        by_token = (
            queries * spec.key_dim**-0.5,
            keys,
            values.unflatten(2, (-1, spec.value_dim)),
            write_gates[:, history:].sigmoid() * self._used,
            -weights.log_rates.exp() * steps,
        )
        mixed = self._scan([each.transpose(1, 2) for each in by_token], start)
        return mixed.transpose(1, 2)[self._new[:, history:]]

    def _exchange_entries(self, new_entries: torch.Tensor, ring_start: int) -> torch.Tensor:
        """Join the ring's entries with the step's, and store those that later steps need."""
        cache, pages = self._cache, self._pages
        conv, gates = cache.spec.conv_size, 2 * cache.spec.value_heads
        starts = ring_start + self._positions % cache.ring_length * cache.entry_bytes
        gates_at, width = (
            at // cache.dtype.itemsize for at in (cache.entry_parts.gates, cache.entry_bytes)
        )
        columns = torch.cat([torch.arange(conv), torch.arange(gates) + gates_at])
        entries = new_entries.new_zeros(*starts.shape, conv + gates)
        old = _read(
            cache, pages[0, self._old[0]], starts[self._old], cache.entry_bytes, cache.dtype
        )
        entries[self._old], entries[self._new] = old[:, columns], new_entries[self.tokens]
        numbers, runs, places = self._kept
        kept = entries.new_zeros(len(runs), width).index_copy_(1, columns, entries[runs, places])
        _write(cache, pages[numbers, runs], starts[runs, places], kept)
        return entries

    def _scan(self, by_token: list[torch.Tensor], start: int) -> torch.Tensor:
        """`by_token` are the arguments of `delta_tile`, for all tiles."""
        cache, spec, known = self._cache, self._cache.spec, self._has_matrices
        starts, size = torch.full((self._pages.shape[1],), start), spec.value_size * spec.key_dim
        flat = by_token[0].new_zeros(len(starts), cache.matrix_bytes // 4)
        flat[known] = _read(
            cache, self._pages[0, known], starts[known], cache.matrix_bytes, flat.dtype
        )
        matrices, out = flat[:, :size].unflatten(1, (spec.value_heads, spec.value_dim, -1)), []
        tiles = zip(self._stored, *(each.split(TILE, 2) for each in by_token), strict=True)
        for number, (stored, *tile) in enumerate(tiles, 1):
            if stored.any():
                runs = stored.nonzero()[:, 1]
                _write(cache, self._pages[stored], starts[runs], flat[runs])
            out.append(delta_tile(matrices, *tile, advance=number < len(self._stored)))
        return torch.cat(out, 2)


def delta_tile(
    matrices: torch.Tensor,  # [..., value_dim, key_dim]
    queries: torch.Tensor,  # like the next two, [..., tokens, dim]
    keys: torch.Tensor,
    values: torch.Tensor,
    betas: torch.Tensor,  # like the next, [..., tokens]
    log_decays: torch.Tensor,
    *,
    advance: bool,  # move `matrices` past these tokens, in place
) -> torch.Tensor:
    """The chunkwise form of S = d S + beta (v - d S k) k', o = S q, for all tokens at once."""
    sums = log_decays.cumsum(-1)[..., None]
    between, decays = (sums - sums.mT).tril().exp().tril(), sums.exp()
    errors = betas[..., None] * (values - decays * (keys @ matrices.mT))
    overlaps = betas[..., None] * between * (keys @ keys.mT)
    updates = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    out: torch.Tensor = decays * (queries @ matrices.mT) + (between * (queries @ keys.mT)) @ updates
    if advance:
        matrices.mul_(decays[..., -1:, :]).add_((updates.mT * between[..., -1:, :]) @ keys)
    return out


def _matrix_position(cache: StateCache, number: int, row: int) -> torch.Tensor:
    return cache.memory[0, int(cache.pages[number, row, 0]), :4].view(torch.int32)


def _lines(cache: StateCache, pages: torch.Tensor, starts: torch.Tensor, size: int) -> torch.Tensor:
    """For each state's `pages`, the memory's lines that hold `size` bytes from its start."""
    fragments, page_count, fragment_bytes = cache.memory.shape
    offsets = starts[:, None] + torch.arange(0, size, cache.line_bytes)
    fragment = offsets // fragment_bytes
    place = fragment % fragments * page_count + pages.gather(1, fragment // fragments)
    return ((place * fragment_bytes + offsets % fragment_bytes) // cache.line_bytes).flatten()


def _read(
    cache: StateCache, pages: torch.Tensor, starts: torch.Tensor, size: int, dtype: torch.dtype
) -> torch.Tensor:
    lines = cache.memory.view(-1, cache.line_bytes).view(dtype)
    return lines.index_select(0, _lines(cache, pages, starts, size)).view(
        -1, size // dtype.itemsize
    )


def _write(
    cache: StateCache, pages: torch.Tensor, starts: torch.Tensor, data: torch.Tensor
) -> None:
    lines = cache.memory.view(-1, cache.line_bytes).view(data.dtype)
    index = _lines(cache, pages, starts, data.shape[1] * data.itemsize)
    lines.index_copy_(0, index, data.view(-1, lines.shape[1]))
