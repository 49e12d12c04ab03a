"""One sequence's reply: its committed tokens go in, and deltas come out."""

from ...protocol.sequences import Delta, Ending, Finish, Logprobs, Opening
from .logprobs import Columns, LogprobRenderer, encode_columns
from .parsers import OutputParser
from .stops import StopChecker
from .tokens import OutputToken, token_scores
from .vocabulary import DecodingVocabulary, Utf8Decoder

UNSTREAMED_DELTA_TOKENS = 32  # tokens; the front needs them before the end only to resume from


class SequenceDetokenizer:
    def __init__(
        self, opening: Opening, vocabulary: DecodingVocabulary | None, eos_ids: frozenset[int]
    ) -> None:
        sequence, options = opening.sequence, opening.sequence.text
        self.waiting: list[OutputToken] = []  # committed, and not yet delivered
        self.prompt_scores: list[Logprobs] = []
        self.tokens_per_delta = 1  # it is worth a delta once this many tokens wait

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
        # A constraint counts a leading space as text. Tool calls and JSON don't depend on one.
        keeps_space = options.continues_prompt or (sequence.constraint and not options.tool_format)
        self._trims = bool(vocabulary and vocabulary.trims_first_token and not keeps_space)
        if sequence.resumed:
            self._replay(sequence.resumed.token_ids.tolist())
            self._cumulative_logprob = sequence.resumed.cumulative_logprob

    def next_delta(self, ending: Ending | None = None) -> Delta | None:
        """Deliver the waiting tokens; None if all might belong to a stop string."""
        tokens, options = self.waiting, self._sequence.text
        token_ids = [token.id for token in tokens]
        pieces = self._pieces(token_ids)
        finish = Finish(ending.reason, failure=ending.failure) if ending else None
        if ending and ending.reason == "stop" and tokens:
            finish = Finish("stop", token_ids[-1])
            if not options.include_stop:
                pieces[-1] = b""

        self.waiting, cut = [], None
        if self._stops:
            ready, matched, end = self._stops.scan(tokens, pieces, self._delivered, bool(ending))
            if matched is not None:
                finish, cut = Finish("stop", matched), end
            self.waiting = tokens[ready:]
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
        if self._sequence.constraint:
            return eos_ids  # a grammar takes any other token that it allows as text
        if not self._sequence.text.skip_special_tokens:
            return frozenset()
        return vocabulary.special_ids_outside(self._parser.markers if self._parser else "")

    def _pieces(self, token_ids: list[int]) -> list[bytes]:
        if not (self._table and self._vocabulary):
            return [b""] * len(token_ids)
        pieces = list(map(self._table.__getitem__, token_ids))
        if self._trims:
            self._vocabulary.trim_first(token_ids, pieces)
        return pieces

    def _echo(self) -> list[bytes]:
        """The prompt as it was written: with its special tokens, but for an added BOS."""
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
        """Reach the state that followed these tokens, by making a delta that nobody gets."""
        delta, pieces = Delta(self._sequence.id, token_ids), self._pieces(token_ids)
        self._start(delta)
        self._add_text(delta, b"".join(pieces))
        if self._renderer:
            self._renderer.advance(pieces)
