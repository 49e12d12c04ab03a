"""The gated delta rule on a GPU. Its kernels read their plan on the device, so graphs hold them."""

from typing import Any

import torch
import triton.language as tl

from ...protocol.errors import StartError
from ..kernels.delta_decode import finish_step, prepare_step
from ..kernels.delta_plan import RUN_FIELDS, plan_runs
from ..kernels.delta_rule import scan_tiles, solve_tiles
from ..kernels.delta_tokens import convolve, norm_and_keep
from ..kernels.pdl import PDL_LAUNCH
from ..kernels.state_pages import DeltaLayout
from ..state_cache import TILE, StateCache
from .delta_backend import DeltaBackend, DeltaInputs, DeltaPlan, DeltaWeights

_HEAD_DIMS = (16, 32, 64, 128)
# A graph's step may have far fewer tiles and runs than its size allows. So a grid has at most this
# many of them, and its programs loop.
_MAX_GRID_TILES, _MAX_GRID_RUNS = 128, 32
_SCAN_LINES = 64
_BY_TOKEN: dict[str, Any] = {"BLOCK": 16, "num_warps": 8, **PDL_LAUNCH}
_SOLVE: dict[str, Any] = {"num_warps": 1, **PDL_LAUNCH}
_SCAN: dict[str, Any] = {"STAGES": 3, "num_warps": 4, **PDL_LAUNCH}
_PREPARE: dict[str, Any] = {"num_warps": 1, "maxnreg": 128, **PDL_LAUNCH}
_FINISH: dict[str, Any] = {"COLUMNS": 16, "num_warps": 4, **PDL_LAUNCH}


class TritonDeltaBackend(DeltaBackend):
    def __init__(self, cache: StateCache) -> None:
        spec = cache.spec
        if spec.key_dim not in _HEAD_DIMS or spec.value_dim not in _HEAD_DIMS:
            raise StartError("on a GPU, linear attention needs heads of size 16, 32, 64 or 128")
        if cache.line_bytes < max(4 * spec.key_dim, cache.dtype.itemsize * spec.value_dim):
            raise StartError("pages of this --block-size can't hold recurrent states: double it")
        self._cache, self._layout = cache, DeltaLayout.of(cache)

    def plan(self, rows: torch.Tensor, positions: torch.Tensor, decodes: torch.Tensor) -> DeltaPlan:
        return _ChunkwisePlan(self._cache, self._layout, (rows, positions, decodes))

    def plan_decoding(
        self, rows: torch.Tensor, positions: torch.Tensor, decodes: torch.Tensor
    ) -> DeltaPlan:
        kind = _SingleTokenPlan if self._cache.keeps_updates else _ChunkwisePlan
        return kind(self._cache, self._layout, (rows, positions, decodes))


class _PlannedRuns(DeltaPlan):
    def __init__(
        self, cache: StateCache, layout: DeltaLayout, tokens: tuple[torch.Tensor, ...]
    ) -> None:
        self._cache, self._layout, self._count = cache, layout, len(tokens[0])
        max_runs, empty = min(self._count, cache.tables.padding_row), tokens[0].new_empty
        # Before a run's own tokens are at most a tile and a draft. After them is a tile's rest.
        max_tiles = (self._count + max_runs * (2 * TILE - 1 + cache.max_draft_tokens)) // TILE
        self._states = cache.memory, cache.memory.shape[1], cache.pages
        self._runs, self._totals = empty(max_runs, RUN_FIELDS.value), empty(2)
        self._token_runs, self._tile_runs = empty(self._count), empty(max_tiles)
        given = *tokens, self._count, *self._states, cache.checkpoint_positions
        found = self._runs, self._token_runs, self._tile_runs, self._totals
        plan_runs[(1,)](*given, *found, layout, BLOCK=512, num_warps=8)


class _ChunkwisePlan(_PlannedRuns):
    def run(self, inputs: DeltaInputs, weights: DeltaWeights, state_start: int) -> torch.Tensor:
        spec, tiles, empty = self._cache.spec, len(self._tile_runs), weights.conv.new_empty
        heads, mixed = spec.value_heads, empty(self._count, spec.value_size)
        convolved, factors = empty(tiles * TILE, spec.conv_size), empty(tiles, heads, 2, TILE, TILE)
        solved = convolved, factors, empty(tiles, heads, TILE, dtype=torch.float32)
        projections, states = [*map(_strided, inputs)], (*self._states, state_start, self._layout)
        by_token = (self._runs, self._token_runs), self._count, *states
        blocks, lines = -(-self._count // _BY_TOKEN["BLOCK"]), min(_SCAN_LINES, spec.value_dim)

        convolve[(2 * spec.key_heads + heads, blocks)](
            *projections[:3], weights.conv, convolved, *by_token, spec.key_dim**-0.5, **_BY_TOKEN
        )
        gates = *projections[4:], weights.log_rates, weights.decay_biases
        solve_tiles[(heads, min(tiles, _MAX_GRID_TILES))](
            *gates, *solved, self._runs, self._tile_runs, self._totals, *states, **_SOLVE
        )
        scan_tiles[(spec.value_size // lines, min(len(self._runs), _MAX_GRID_RUNS))](
            *solved,
            mixed,
            self._runs,
            self._totals,
            *states,
            self._cache.keeps_updates,
            lines,
            **_SCAN,
        )
        norm_and_keep[(heads, blocks, 3)](
            *projections, convolved, mixed, weights.norm, weights.eps, *by_token, **_BY_TOKEN
        )
        return mixed


class _SingleTokenPlan(_PlannedRuns):
    def run(self, inputs: DeltaInputs, weights: DeltaWeights, state_start: int) -> torch.Tensor:
        spec, count, empty = self._cache.spec, self._count, weights.conv.new_empty
        grid, mixed = (spec.value_heads, count), empty(count, spec.value_size)
        terms = [
            empty(count, spec.value_heads, 2, dim, dtype=torch.float32)
            for dim in (spec.key_dim, spec.value_dim)
        ]
        *qkv, output_gates, write_gates, decay_gates = map(_strided, inputs)
        plan = self._runs, self._totals, *self._states, state_start, self._layout
        prepare_step[grid](
            *qkv,
            write_gates,
            decay_gates,
            *weights[:3],
            *terms,
            *plan,
            spec.key_dim**-0.5,
            **_PREPARE,
        )
        finish_step[grid](output_gates, *terms, mixed, weights.norm, weights.eps, *plan, **_FINISH)
        return mixed


def _strided(projection: torch.Tensor) -> tuple[torch.Tensor, Any, Any]:
    return projection, tl.constexpr(projection.stride(0)), tl.constexpr(projection.stride(1))
