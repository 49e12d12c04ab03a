"""Each row's sampling options and history, kept on the device."""

import enum
from collections.abc import Mapping
from typing import NamedTuple, get_args

import numpy as np
import torch

from ...protocol.model import ModelInfo
from ...protocol.options import (
    BIAS,
    MAX_BAD_WORD_TOKENS,
    MAX_LOGPROB_TOKEN_IDS,
    MAX_STOP_TOKEN_IDS,
    LogprobOptions,
    LogprobsMode,
    Sampling,
)
from ...protocol.steps import NewRequest
from ...protocol.stopping import FOR_EVER, StopRule
from ..rows import RowTables
from ..transfer import to_device
from .noise import GROUP

MODES: tuple[LogprobsMode, ...] = get_args(LogprobsMode)
MODEL, MASKED, TEMPERED, SAMPLED = range(4)


class Needs(enum.IntFlag):
    """The work that a row asks for beyond an argmax."""

    GRAMMAR = enum.auto()
    ALLOWED = enum.auto()
    BIAS = enum.auto()
    HOLD = enum.auto()  # EOS or stop ids are suppressed, by min_tokens or ignore_eos
    PENALTIES = enum.auto()
    BAD_WORDS = enum.auto()
    NOISE = enum.auto()  # it samples at a temperature above 0
    FILTERS = enum.auto()  # top_k, top_p or min_p
    LOGPROBS = enum.auto()
    ADJUSTED_LOGPROBS = enum.auto()  # in the mode `tempered` or `sampled`


EVERYTHING = ~Needs(0)


class Tables(NamedTuple):
    """The sampling state, indexed by table row.

    A row of a two-dimensional option table is valid only if the row's `needs` has its flag.
    """

    # int64 [rows]
    needs: torch.Tensor
    seed: torch.Tensor
    top_k: torch.Tensor  # 0 keeps all
    prompt_len: torch.Tensor
    held_until: torch.Tensor  # `held_ids` are suppressed before this position
    mode: torch.Tensor  # the logprobs mode: an index into MODES
    top: torch.Tensor  # the number of top logprobs to return
    # float32 [rows]
    scale: torch.Tensor  # 1 / temperature, positive and finite; 1 for a greedy row
    top_p: torch.Tensor
    min_p_gap: torch.Tensor  # temperature * log(min_p): min_p's cutoff below the best logit
    repetition: torch.Tensor
    frequency: torch.Tensor
    presence: torch.Tensor
    # int32 [rows, a few], padded with -1
    held_ids: torch.Tensor
    bad_ids: torch.Tensor  # the tokens of all bad words, concatenated
    # For each entry of `bad_ids`: how many tokens of its word follow it or, for a word's last
    # token, minus the number that precede it.
    bad_spans: torch.Tensor
    picked_ids: torch.Tensor  # the ids whose logprobs the request asked for
    # As wide as the vocabulary, rounded up to whole groups of 64 ids
    allowed: torch.Tensor  # int32 bits
    bias: torch.Tensor  # float32
    counts: torch.Tensor  # int32: twice the occurrences in the output, plus 1 if in the prompt
    # Shared with the worker's `RowTables`
    tokens: torch.Tensor  # int32 [rows, max_model_len]
    lengths: torch.Tensor  # int32 [rows]


INTEGERS = Tables._fields[: Tables._fields.index("scale")]
FLOATS = Tables._fields[len(INTEGERS) : Tables._fields.index("held_ids")]


class TableWriter:
    """Owns and writes the tables. `needs`, `top` and `picks` are copies on the host."""

    def __init__(self, model: ModelInfo, rows: RowTables, is_plug_in: bool = False) -> None:
        """Columns have an entry for each logit row too, so providers can size scratch by them.

        A plug-in may have picked any table for that, so for one they all do.
        """
        self._device = rows.device
        self._eos_ids = model.eos_ids
        self.token_count = min(model.tokenizer_vocab_size, model.vocab_size)
        self.prompt_row = rows.padding_row + 1  # holds the options while a prompt is scored
        # Rounded up, so that every column starts at an aligned address.
        count = -(-max(self.prompt_row + 1, rows.logit_rows) // 4) * 4
        height = count if is_plug_in else -(-(self.prompt_row + 1) // 4) * 4
        width = -(-model.vocab_size // GROUP) * GROUP

        def table(columns: int, fill: int = 0, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.full((height, columns), fill, dtype=dtype, device=rows.device)

        self._integers = torch.zeros(len(INTEGERS), count, dtype=torch.int64, device=rows.device)
        self._floats = torch.ones(len(FLOATS), count, dtype=torch.float32, device=rows.device)
        self.tables = Tables(
            **dict(zip(INTEGERS + FLOATS, [*self._integers, *self._floats], strict=True)),
            held_ids=table(1 << (MAX_STOP_TOKEN_IDS + len(model.eos_ids)).bit_length(), -1),
            bad_ids=table(MAX_BAD_WORD_TOKENS, -1),
            bad_spans=table(MAX_BAD_WORD_TOKENS, -1),
            picked_ids=table(MAX_LOGPROB_TOKEN_IDS, -1),
            allowed=table(width // 32),
            bias=table(width, dtype=torch.float32),
            counts=table(width),
            tokens=rows.tokens,
            lengths=rows.lengths,
        )
        self.needs, self.top, self.picks = np.zeros((3, count), np.int64)

    def write(self, new_requests: list[NewRequest]) -> None:
        rows = np.array([request.row for request in new_requests], np.int64)
        options = [self._options(request) for request in new_requests]
        integers = np.array([[row[name] for row in options] for name in INTEGERS], np.int64)
        floats = np.array([[row[name] for row in options] for name in FLOATS], np.float64)
        index = to_device(rows, self._device)
        self._integers[:, index] = to_device(integers, self._device)
        self._floats[:, index] = to_device(_to_float32(floats), self._device)
        self.needs[rows] = integers[INTEGERS.index("needs")]
        self.top[rows] = integers[INTEGERS.index("top")]
        self.picks[rows] = [
            len(request.logprobs.token_ids) if request.logprobs else 0 for request in new_requests
        ]

        def asking(need: Needs) -> list[NewRequest]:
            return [new_requests[i] for i in np.flatnonzero(self.needs[rows] & need.value)]

        tables = self.tables
        self._fill(tables.held_ids, {s.row: self._held(s)[0] for s in asking(Needs.HOLD)})
        bad = {s.row: _bad_words(s.sampling) for s in asking(Needs.BAD_WORDS)}
        self._fill(tables.bad_ids, {row: ids for row, (ids, _) in bad.items()})
        self._fill(tables.bad_spans, {row: spans for row, (_, spans) in bad.items()})
        picked = {s.row: list(s.logprobs.token_ids) for s in asking(Needs.LOGPROBS) if s.logprobs}
        self._fill(tables.picked_ids, picked)
        self._scatter(tables.allowed, {s.row: _allowed(s.sampling) for s in asking(Needs.ALLOWED)})
        self._scatter(tables.bias, {s.row: _bias(s.sampling) for s in asking(Needs.BIAS)})
        self._scatter(tables.counts, {s.row: _counts(s) for s in asking(Needs.PENALTIES)})

    def write_prompt_row(self, options: LogprobOptions) -> None:
        scored = LogprobOptions(mode="model", top=options.prompt_top, token_ids=options.token_ids)
        request = NewRequest(
            row=self.prompt_row,
            sequence_id=-1,
            token_ids=np.zeros(0, np.int32),
            prompt_len=0,
            sampling=Sampling(max_tokens=0),
            logprobs=scored,
        )
        self.write([request])

    def _options(self, request: NewRequest) -> dict[str, float]:
        sampling, logprobs = request.sampling, request.logprobs or LogprobOptions()
        noisy = sampling.temperature > 0
        temperature = min(max(sampling.temperature, 1e-30), 1e30) if noisy else 1.0
        top_k = sampling.top_k if noisy and 0 < sampling.top_k < self.token_count else 0
        top_p, min_p = (sampling.top_p, sampling.min_p) if noisy else (1.0, 0.0)
        penalties = (
            sampling.repetition_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
        )
        held_until, mode = self._held(request)[1], MODES.index(logprobs.mode)
        asked = {
            Needs.GRAMMAR: request.grammar_id is not None,
            Needs.ALLOWED: sampling.allowed_token_ids,
            Needs.BIAS: sampling.logit_bias,
            Needs.HOLD: held_until > len(request.token_ids),
            Needs.PENALTIES: penalties != (1, 0, 0),
            Needs.BAD_WORDS: sampling.bad_words,
            Needs.NOISE: noisy,
            Needs.FILTERS: (top_k, top_p, min_p) != (0, 1, 0),
            Needs.LOGPROBS: logprobs.top is not None,
            Needs.ADJUSTED_LOGPROBS: logprobs.top is not None and mode >= TEMPERED,
        }
        return {
            "needs": sum(need for need, wanted in asked.items() if wanted),
            "seed": sampling.seed,
            "top_k": top_k,
            "prompt_len": request.prompt_len,
            "held_until": held_until,
            "mode": mode,
            "top": logprobs.top or 0,
            "scale": 1 / temperature,
            "top_p": top_p,
            "min_p_gap": temperature * np.log(min_p) if min_p > 0 else -np.inf,
            "repetition": max(sampling.repetition_penalty, 1e-30),
            "frequency": sampling.frequency_penalty,
            "presence": sampling.presence_penalty,
        }

    def _held(self, request: NewRequest) -> tuple[list[int], int]:
        """The ids that would end the sequence too early, and the position up to which they do."""
        rule = StopRule(request.sampling, self._eos_ids, request.grammar_id is not None)
        ids, count = rule.suppressed()
        held = [token for token in ids if token < self.token_count]
        return held, min(request.prompt_len + count, FOR_EVER)

    def _fill(self, table: torch.Tensor, lists: Mapping[int, list[int] | np.ndarray]) -> None:
        if lists:
            block = np.full((len(lists), table.shape[1]), -1, np.int32)
            for line, values in zip(block, lists.values(), strict=True):
                line[: len(values)] = values
            rows = to_device(np.array(list(lists), np.int64), self._device)
            table[rows] = to_device(block, self._device)

    def _scatter(
        self, table: torch.Tensor, cells: dict[int, tuple[np.ndarray, np.ndarray]]
    ) -> None:
        """Zero each row of `cells`, and then write its (distinct columns, values)."""
        if cells:
            table.index_fill_(0, to_device(np.array(list(cells), np.int64), self._device), 0)
            at = np.concatenate([row * table.shape[1] + ids for row, (ids, _) in cells.items()])
            values = np.concatenate([values for _, values in cells.values()])
            table.view(-1)[to_device(at, self._device)] = to_device(values, self._device)


def _to_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _bad_words(sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
    """A row of `bad_ids`, and one of `bad_spans`."""
    packed = np.frombuffer(sampling.bad_words, np.int32)
    ends = np.flatnonzero(packed < 0)
    lengths = np.diff(ends, prepend=-1) - 1
    following = ends.repeat(lengths) - 1 - np.flatnonzero(packed >= 0)
    return packed[packed >= 0], np.where(following, following, 1 - lengths.repeat(lengths))


def _allowed(sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
    ids = np.frombuffer(sampling.allowed_token_ids, np.int32)
    flags = np.zeros((ids.max() // 32 + 1) * 32, bool)
    flags[ids] = True
    words = np.packbits(flags, bitorder="little").view(np.int32)
    return np.flatnonzero(words), words[words != 0]


def _bias(sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
    bias = np.frombuffer(sampling.logit_bias, BIAS)
    return bias["id"].astype(np.int64), bias["value"]


def _counts(request: NewRequest) -> tuple[np.ndarray, np.ndarray]:
    ids, places = np.unique(request.token_ids, return_inverse=True)
    counts = 2 * np.bincount(places[request.prompt_len :], minlength=len(ids))
    counts[places[: request.prompt_len]] |= 1
    return ids.astype(np.int64), counts.astype(np.int32)
