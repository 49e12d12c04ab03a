"""Incremental detokenization of one sequence: tokens go in, and deltas come out."""

from collections.abc import Iterator
from itertools import accumulate, chain

from ...protocol.sequences import (
    ROUTED_EXPERTS,
    SAMPLING_MASK,
    Delta,
    Ending,
    Finish,
    Logprobs,
    Opening,
    VersionChange,
)
from ..formats.parser import OutputParser
from .logprobs import Columns, LogprobRenderer, encode_columns
from .stops import StopChecker
from .tokens import OutputToken, read_scores
from .vocabulary import DecodingVocabulary, Utf8Decoder

# An unstreamed sequence sends deltas too, so that the front can resume it. They can be larger.
UNSTREAMED_DELTA_TOKENS = 32


class SequenceDetokenizer:
    def __init__(
        self, opening: Opening, vocabulary: DecodingVocabulary | None, eos_ids: frozenset[int]
    ) -> None:
        sequence, options = opening.sequence, opening.sequence.text
        self.pending: list[OutputToken] = []  # received, but not yet sent in a delta
        self.prompt_scores: list[Logprobs] = []
        self.ending: Ending | None = None
        self.steered = False
        self.version_changes: list[VersionChange] = []
        self.tokens_per_delta = 1  # a delta is due once this many tokens are pending

        self.sequence, self._vocabulary = sequence, vocabulary
        self._cached_tokens = opening.cached_tokens
        self._weight_version = opening.weight_version
        self._unenforced = opening.unenforced
        self._delivered = 0
        self._started = False
        self._cumulative_logprob = 0.0
        self._slices: Iterator[Delta] | None = None  # the rest of a delta that is sent in parts
        self._stops = StopChecker(sequence) if options.stop else None
        self._parser = (
            OutputParser(options, sequence.constraint)
            if options.tool_format or options.reasoning_format
            else None
        )
        self._renderer = sequence.logprobs and LogprobRenderer(
            sequence, sequence.logprobs, vocabulary
        )
        self._utf8 = Utf8Decoder(vocabulary.errors if vocabulary else "replace")
        self._table = vocabulary and vocabulary.without(self._hidden_ids(vocabulary, eos_ids))
        # SentencePiece's leading space stays if the text continues the prompt, or if a grammar
        # may have matched it as text. Tool calls and their JSON are valid without it.
        matched = sequence.constraint and not (options.skips_space or options.tool_format)
        keeps_space = options.continues_prompt or matched
        self._trims = bool(vocabulary and vocabulary.trims_first_token and not keeps_space)

    def next_delta(self) -> Delta | None:
        """Turn pending tokens into a delta. Return None if all may be part of a stop string.

        Many logprobs take several calls. All but the last return a delta that is `ahead`.
        """
        if self._slices:
            return next(self._slices)
        if not self._started and (resumed := self.sequence.resumed):
            self._replay(resumed.token_ids.tolist())
            self._cumulative_logprob = resumed.cumulative_logprob
        ending = self.ending
        tokens, options = self.pending, self.sequence.text
        token_ids = [token.id for token in tokens]
        pieces = self._pieces(token_ids)
        finish = Finish(ending.reason, failure=ending.failure) if ending else None
        if ending and ending.reason == "stop" and tokens:
            finish = Finish("stop", token_ids[-1])
            if not options.include_stop:
                pieces[-1] = b""

        self.pending, cut = [], None
        if self._stops:
            ready, matched, end = self._stops.scan(tokens, pieces, self._delivered, bool(ending))
            if matched is not None:
                finish, cut = Finish("stop", matched), end
            self.pending = tokens[ready:]
            tokens, token_ids, pieces = tokens[:ready], token_ids[:ready], pieces[:ready]
        if not tokens and not finish:
            return None

        delta = Delta(self.sequence.id, token_ids, steered=self.steered, finish=finish)
        if ending:
            delta.pooled = ending.pooled
        delta.weight_version, self._weight_version = self._weight_version, None
        if self.version_changes:
            delta.version_changes, self.version_changes = self.version_changes, []
        echo = None if self._started else self._start(delta)
        self._add_text(delta, pieces if cut is None else _first_bytes(pieces, cut))
        for name in self.sequence.observers:
            delta.observations[name] = [token.observed.get(name) for token in tokens]
        if self.sequence.sampling.routed_experts_start is not None:
            delta.routed_experts = b"".join([token.observed[ROUTED_EXPERTS] for token in tokens])
        if self.sequence.sampling.returns_mask:
            delta.sampling_masks = [token.observed[SAMPLING_MASK] for token in tokens]
        if not (renderer := self._renderer):
            return delta
        if echo is None and len(tokens) <= renderer.slice_tokens:
            delta.logprobs = encode_columns(self._render(delta, renderer, tokens, pieces))
            return delta
        self._slices = self._in_slices(delta, renderer, tokens, pieces, echo)
        return next(self._slices)

    def _hidden_ids(
        self, vocabulary: DecodingVocabulary, eos_ids: frozenset[int]
    ) -> frozenset[int]:
        """Return the token ids that add no text to this sequence's output."""
        if self.sequence.constraint:
            return eos_ids  # the grammar has matched the text of all other special tokens
        if not self.sequence.text.skip_special_tokens:
            return frozenset()
        return vocabulary.special_ids_outside(self._parser.markers if self._parser else "")

    def _pieces(self, token_ids: list[int]) -> list[bytes]:
        """Return the bytes that each token adds to the text."""
        if not (self._table and self._vocabulary):
            return [b""] * len(token_ids)
        pieces = list(map(self._table.__getitem__, token_ids))
        if self._trims and self.sequence.text.skips_space:  # exactly what the grammar skipped
            pieces[:1] = [piece.removeprefix(b" ") for piece in pieces[:1]]
        elif self._trims:
            self._vocabulary.trim_first(token_ids, pieces)
        return pieces

    def _echo(self) -> list[bytes]:
        """Return the bytes of each prompt token. Special tokens stay, except an added BOS."""
        token_ids, vocabulary = self.sequence.prompt_ids.tolist(), self._vocabulary
        if not vocabulary:
            return [b""] * len(token_ids)
        pieces = [vocabulary.pieces[token_id] for token_id in token_ids]
        if token_ids[:1] == vocabulary.added_start:
            pieces[0] = b""
        if vocabulary.trims_first_token:
            vocabulary.trim_first(token_ids, pieces)
        return pieces

    def _start(self, delta: Delta) -> list[bytes]:
        """Add what only the first delta carries, and return the bytes of the echoed tokens."""
        options = self.sequence.text
        self._started = True
        if not options.stream and not self._stops:
            self.tokens_per_delta = UNSTREAMED_DELTA_TOKENS
        delta.cached_tokens, delta.unenforced = self._cached_tokens, self._unenforced
        echo = self._echo() if options.echo else []
        delta.text = self._utf8.decode(b"".join(echo))
        return echo

    def _add_text(self, delta: Delta, pieces: list[bytes]) -> None:
        last = delta.finish is not None
        if self._parser:  # it counts the tokens of the thinking, so it gets each one's text
            texts = list(map(self._utf8.decode, pieces)) or [""] * last
            if last:
                texts[-1] += self._utf8.decode(b"", True)
            self._parser.feed(texts, delta)
        else:
            delta.text += self._utf8.decode(b"".join(pieces), last)
        self._delivered += len(delta.token_ids)
        if self._trims and self._table:
            self._trims = not any(self._table[token_id] for token_id in delta.token_ids)

    def _render(
        self,
        delta: Delta,
        renderer: LogprobRenderer,
        tokens: list[OutputToken],
        pieces: list[bytes],
    ) -> Columns:
        if not all(token.score for token in tokens):
            read_scores(tokens)
        columns = renderer.output([(token.id, token.score) for token in tokens], pieces)
        if "logprobs" in columns:
            for token in tokens:
                self._cumulative_logprob += token.score.logprob if token.score else 0.0
            delta.cumulative_logprob = self._cumulative_logprob
        return columns

    def _in_slices(
        self,
        delta: Delta,
        renderer: LogprobRenderer,
        tokens: list[OutputToken],
        pieces: list[bytes],
        echo: list[bytes] | None,
    ) -> Iterator[Delta]:
        """Yield the delta's logprobs ahead of it, and then the delta with their last slice."""

        def output() -> Iterator[Columns]:
            size = renderer.slice_tokens
            for first in range(0, max(len(tokens), 1), size):
                part = tokens[first : first + size]
                yield self._render(delta, renderer, part, pieces[first : first + size])
                for token in part:
                    token.score = None  # free each slice's objects before the next makes more

        scores, self.prompt_scores = self.prompt_scores, []
        prompt = () if echo is None else renderer.prompt(self.sequence.prompt_ids, scores, echo)
        slices = filter(None, map(encode_columns, chain(prompt, output())))
        delta.logprobs = next(slices, {})
        for columns in slices:
            yield Delta(delta.sequence_id, logprobs=delta.logprobs, ahead=True)
            delta.logprobs = columns
        self._slices = None
        yield delta

    def _replay(self, token_ids: list[int]) -> None:
        """Restore a resumed sequence's state by decoding its delivered tokens again."""
        delta, pieces = Delta(self.sequence.id, token_ids), self._pieces(token_ids)
        echo = self._start(delta)
        self._add_text(delta, pieces)
        if self._stops:
            self._stops.replay(b"".join(pieces))
        if self._renderer:
            self._renderer.advance(echo + pieces)


def _first_bytes(pieces: list[bytes], count: int) -> list[bytes]:
    starts = accumulate(map(len, pieces), initial=0)
    return [piece[: max(count - start, 0)] for piece, start in zip(pieces, starts, strict=False)]
