"""Drives a back end of the gated delta rule as a scheduler would, with one layer's inputs."""

import numpy as np
import torch
from torch.nn import functional

from stretto.protocol.steps import StateChanges
from stretto.worker.attention.delta_backend import DeltaInputs, DeltaWeights
from stretto.worker.rows import RowTables
from stretto.worker.state_cache import StateCache

NOTHING = np.empty(0, np.int32)


class DeltaRig:
    def __init__(self, backend, spec, dtype, device, rows=4, drafts=5, page=(3, 1024), spare=4):
        """`page` has a page's fragments, and the bytes of each. All memory starts as NaN."""
        self.spec, self.dtype, self.device = spec, dtype, device
        self.cache = cache = StateCache(RowTables(rows, 16, 16, device), dtype, drafts, not drafts)
        _, self.state_start = cache.add_layer(spec), cache.add_layer(spec)
        memory = torch.empty(page[0], 1, page[1], dtype=torch.uint8, device=device)
        cache.use(memory)
        size = cache.lay_out().pages
        cache.use(memory.new_full((page[0], 1 + (rows + spare) * size, page[1]), 255))
        self.backend = backend(cache)
        pages = 1 + np.random.default_rng(0).permutation((rows + spare) * size)
        self.states = pages.reshape(-1, size).tolist()  # each row's, and then the spare ones
        for row in range(rows):
            self.assign(row, 0, -1, row)
        group, generator = spec.group, torch.Generator(device).manual_seed(0)
        self.widths = [spec.key_dim] * 2 + [group * spec.value_dim] * 2 + [group] * 2
        self.randn = lambda *shape: torch.randn(shape, generator=generator, device=device)
        self.weights = DeltaWeights(
            self.randn(spec.conv_width, spec.conv_size).mul(0.5).to(dtype),
            torch.linspace(-5, 1, spec.value_heads, device=device),
            self.randn(spec.value_heads),
            (1 + 0.2 * self.randn(spec.value_dim)).to(dtype),
            1e-6,
        )

    def tokens(self, count):
        return self.randn(count, self.spec.key_heads, sum(self.widths)).to(self.dtype)

    def assign(self, row, number, position, state):
        assigned = np.array([[row, number, position, *self.states[state]]], np.int32)
        self.cache.assign(StateChanges(assigned, NOTHING))

    def copy(self, *pairs):
        copies = np.array([[self.states[each] for each in pair] for pair in pairs], np.int32)
        self.cache.copy(StateChanges(NOTHING, copies))

    def batch(self, runs, padding=0):
        """A run is its row, its start, its tokens, and whether it decodes."""
        lines = [(row, start + i, d) for row, start, tokens, d in runs for i in range(len(tokens))]
        lines += [(self.cache.tables.padding_row, 0, 0)] * padding
        packed = torch.tensor(lines, dtype=torch.int32, device=self.device).T.contiguous()
        tokens = torch.cat([*(run[2] for run in runs), self.tokens(padding) * torch.nan])
        return packed, DeltaInputs(*tokens.split(self.widths, 2))

    def step(self, runs, padding=0):
        packed, inputs = self.batch(runs, padding)
        plan = self.backend.plan_decoding if all(run[3] for run in runs) else self.backend.plan
        out = plan(*packed).run(inputs, self.weights, self.state_start)
        *outputs, padded = out.split([*(len(run[2]) for run in runs), padding])
        assert not padded.any()
        return outputs

    def expected(self, tokens):
        """The paper's recurrence, token by token, in float64."""
        spec, (conv, log_rates, biases, norm, eps) = self.spec, self.weights
        *qkv, gates, betas, decays = (x.flatten(1) for x in tokens.double().split(self.widths, 2))
        padded = functional.pad(torch.cat(qkv, 1), (0, 0, spec.conv_width - 1, 0))
        convolved = functional.silu((padded.unfold(0, spec.conv_width, 1) * conv.T).sum(2))
        q, k, v = convolved.split([x.shape[1] for x in qkv], 1)
        q, k = (
            x.unflatten(1, (spec.key_heads, -1)).repeat_interleave(spec.group, 1) for x in (q, k)
        )
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        v, outputs = v.unflatten(1, (spec.value_heads, -1)), []
        decays = (-log_rates.exp() * functional.softplus(decays + biases)).exp()
        state = v.new_zeros(spec.value_heads, spec.value_dim, spec.key_dim)
        for t in range(len(tokens)):
            state = state * decays[t, :, None, None]
            error = v[t] - (state * k[t, :, None]).sum(2)
            state = state + (betas[t].sigmoid()[:, None] * error)[:, :, None] * k[t, :, None]
            outputs.append((state * q[t, :, None]).sum(2) / spec.key_dim**0.5)
        normed = functional.rms_norm(torch.stack(outputs), [spec.value_dim], norm.double(), eps)
        return normed.flatten(1) * functional.silu(gates)
