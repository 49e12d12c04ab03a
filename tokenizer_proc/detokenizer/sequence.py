"""Incremental detokenization of one sequence: tokens go in, and deltas come out."""

from ...protocol.sequences import Delta, Ending, Finish, Logprobs, Opening
from .logprobs import Columns, LogprobRenderer, encode_columns
from .parsers import OutputParser
from .stops import StopChecker
from .tokens import OutputToken, token_scores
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
        self.tokens_per_delta = 1  # a delta is due once this many tokens are pending

        self._sequence, self._vocabulary = sequence, vocabulary
        self._cached_tokens = opening.cached_tokens
        self._weight_version = opening.weight_version
        self._delivered = 0
        self._started = False
        self._cumulative_logprob = 0.0
        self._stops = StopChecker(sequence) if options.stop else None
        self._parser = (
            OutputParser(sequence) if options.tool_format or options.reasoning_format else None
        )
        self._renderer = sequence.logprobs and LogprobRenderer(
            sequence, sequence.logprobs, vocabulary
        )
        self._utf8 = Utf8Decoder(vocabulary.errors if vocabulary else "replace")
        self._table = vocabulary and vocabulary.without(self._hidden_ids(vocabulary, eos_ids))
        # SentencePiece's leading space stays if the text continues the prompt, or if a grammar
        # has matched it. Tool calls and their JSON are valid without it.
        keeps_space = options.continues_prompt or (sequence.constraint and not options.tool_format)
        self._trims = bool(vocabulary and vocabulary.trims_first_token and not keeps_space)
        if sequence.resumed:
            self._replay(sequence.resumed.token_ids.tolist())
            self._cumulative_logprob = sequence.resumed.cumulative_logprob

    def next_delta(self, ending: Ending | None = None) -> Delta | None:
        """Turn pending tokens into a delta. Return None if all may be part of a stop string."""
        tokens, options = self.pending, self._sequence.text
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

        delta = Delta(self._sequence.id, token_ids, finish=finish)
        delta.weight_version, self._weight_version = self._weight_version, None
        columns = None if self._started else self._start(delta)
        self._add_text(delta, b"".join(pieces)[:cut])
        if self._renderer:
            self._add_logprobs(delta, self._renderer, tokens, pieces, columns)
        for name in self._sequence.observers:
            delta.observations[name] = [token.observed.get(name) for token in tokens]
        return delta

    def _hidden_ids(
        self, vocabulary: DecodingVocabulary, eos_ids: frozenset[int]
    ) -> frozenset[int]:
        """Return the token ids that add no text to this sequence's output."""
        if self._sequence.constraint:
            return eos_ids  # the grammar has matched the text of all other special tokens
        if not self._sequence.text.skip_special_tokens:
            return frozenset()
        return vocabulary.special_ids_outside(self._parser.markers if self._parser else "")

    def _pieces(self, token_ids: list[int]) -> list[bytes]:
        """Return the bytes that each token adds to the text."""
        if not (self._table and self._vocabulary):
            return [b""] * len(token_ids)
        pieces = list(map(self._table.__getitem__, token_ids))
        if self._trims:
            self._vocabulary.trim_first(token_ids, pieces)
        return pieces

    def _echo(self) -> list[bytes]:
        """Return the bytes of each prompt token. Special tokens stay, except an added BOS."""
        token_ids, vocabulary = self._sequence.prompt_ids.tolist(), self._vocabulary
        if not vocabulary:
            return [b""] * len(token_ids)
        pieces = [vocabulary.pieces[token_id] for token_id in token_ids]
        if token_ids[:1] == vocabulary.added_start:
            pieces[0] = b""
        if vocabulary.trims_first_token:
            vocabulary.trim_first(token_ids, pieces)
        return pieces

    def _start(self, delta: Delta) -> Columns | None:
        """Add what only the first delta carries, and return the prompt's logprobs."""
        options = self._sequence.text
        self._started = True
        if not options.stream and not self._stops:
            self.tokens_per_delta = UNSTREAMED_DELTA_TOKENS
        delta.cached_tokens = self._cached_tokens
        echo = self._echo() if options.echo else []
        delta.text = self._utf8.decode(b"".join(echo))
        if not self._renderer:
            return None
        scores = [score for chunk in self.prompt_scores for score in token_scores(chunk)]
        self.prompt_scores = []
        return self._renderer.prompt(self._sequence.prompt_ids.tolist(), scores, echo)

    def _add_text(self, delta: Delta, data: bytes) -> None:
        last = delta.finish is not None
        text = self._utf8.decode(data, last)
        if self._parser:
            self._parser.feed(text, last, delta)
        else:
            delta.text += text
        self._delivered += len(delta.token_ids)
        if self._trims and self._table:
            self._trims = not any(self._table[token_id] for token_id in delta.token_ids)

    def _add_logprobs(
        self,
        delta: Delta,
        renderer: LogprobRenderer,
        tokens: list[OutputToken],
        pieces: list[bytes],
        prompt_columns: Columns | None,
    ) -> None:
        columns = renderer.output([(token.id, token.score) for token in tokens], pieces)
        for name, values in (prompt_columns or {}).items():
            columns[name] = values + columns.get(name, [])
        delta.logprobs = encode_columns(columns)
        if "logprobs" in columns:
            for token in tokens:
                self._cumulative_logprob += token.score.logprob if token.score else 0.0
            delta.cumulative_logprob = self._cumulative_logprob

    def _replay(self, token_ids: list[int]) -> None:
        """Restore a resumed sequence's state by decoding its delivered tokens again."""
        delta, pieces = Delta(self._sequence.id, token_ids), self._pieces(token_ids)
        self._start(delta)
        self._add_text(delta, b"".join(pieces))
        if self._renderer:
            self._renderer.advance(pieces)
