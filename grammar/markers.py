"""Fixed text in a grammar, where a special token's name may come as that token or as plain text."""

from .syntax import Expr, FreeText, Literal, Token, alt, seq
from .vocabulary import Vocabulary


class Markers:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._names = {token_id: name for name, token_id in vocabulary.markers.items()}

    def marker(self, text: str) -> Expr:
        parts, names = self._vocabulary.split(text), self._names
        return seq(*(p if isinstance(p, str) else alt(Token(p), Literal(names[p])) for p in parts))

    def text_until(self, stop: str, excludes: tuple[str, ...], then: str = "") -> Expr:
        """Free text up to the first `stop`, which ends with one of `excludes`, and then `then`."""
        spelled = seq(FreeText(excludes, stop), self.marker(then))
        parts = self._vocabulary.split(stop + then)
        lead = parts.pop(0) if isinstance(parts[0], str) else ""
        if len(lead := str(lead)) >= len(stop):
            return spelled
        token_id = int(parts[0])
        after = self.marker((stop + then)[len(lead + self._names[token_id]) :])
        return alt(spelled, seq(FreeText(excludes, lead), Token(token_id), after))
