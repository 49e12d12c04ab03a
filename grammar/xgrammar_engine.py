"""The adapter for XGrammar. A recipe's source is EBNF."""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .interface import Masks
from .syntax import EngineRefusal
from .vocabulary import Vocabulary

CACHE_BYTES = 512 << 20  # of masks, shared between grammars rule by rule
RAW_VOCABULARY = 0
# XGrammar never allows a token without bytes, even by its id. So a special token is spelled 0xFF,
# which no character matches, and then this, which all free text excludes.
SPECIAL_MARK = "\x00\x01\x02\x03"


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """tvm_ffi imports torch if it can. A compiler process has no use for it."""
    modules: dict[str, Any] = sys.modules
    hidden = modules.setdefault("torch", None) is None
    try:
        yield
    finally:
        if hidden:
            del modules["torch"]


@functools.cache
def _bindings() -> Any:
    """XGrammar's native classes, without its package, which takes seconds to import transformers.

    They are not its public interface, so pyproject.toml pins the version.
    """
    name = "xgrammar.tvm_ffi_binding._ffi_api"
    if name not in sys.modules:
        with _without_torch():
            from tvm_ffi.libinfo import load_lib_module

        package = importlib.util.find_spec("xgrammar")
        assert package and package.origin
        folder = Path(package.origin).parent
        library = load_lib_module("xgrammar", "xgrammar_bindings", extra_lib_paths=[folder])
        spec = importlib.util.spec_from_file_location(name, folder / "tvm_ffi_binding/_ffi_api.py")
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        module.__dict__["library"] = library  # keeps it loaded
        spec.loader.exec_module(module)
    return sys.modules[name]


class XGrammarMatcher:
    engine = "xgrammar"

    def __init__(self, native: Any, vocabulary: Vocabulary) -> None:
        self.native = native
        self.vocabulary = vocabulary
        # End tokens are only counted: once it has taken one, XGrammar aborts if asked for a mask.
        self.ends = 0

    def advance(self, token_ids: list[int]) -> bool:
        return all(map(self.take, token_ids))

    def take(self, token_id: int) -> bool:
        if token_id not in self.vocabulary.eos_ids:
            return not self.ends and bool(self.native.accept_token(token_id, False))
        self.ends += bool(self.native.is_completed())
        return self.ends > 0

    def error(self) -> str:
        return "the grammar allows no such token"  # XGrammar has no limits to give up at

    def rollback(self, count: int) -> None:
        if count > self.ends:
            self.native.rollback(count - self.ends)
        self.ends = max(self.ends - count, 0)

    def forced_tokens(self) -> list[int]:
        try:
            forced = "" if self.ends else self.native.find_jump_forward_string()
        except UnicodeDecodeError:  # it starts or stops inside a character
            return []
        return self.vocabulary.encode(forced.encode())[:-1]  # the last might merge with the next


class XGrammarGrammar:
    def __init__(self, compiled: Any, vocabulary: Vocabulary) -> None:
        self._compiled = compiled
        self._vocabulary = vocabulary

    def matcher(self) -> XGrammarMatcher:
        native = _bindings().GrammarMatcher(self._compiled, None, False, -1, None)
        return XGrammarMatcher(native, self._vocabulary)


class XGrammarBatch:
    def __init__(self, threads: int) -> None:
        self._batch = _bindings().BatchGrammarMatcher(threads)

    def fill(self, matchers: Sequence[Any], rows: list[int], out: Masks) -> list[int]:
        natives = [matchers[row].native for row in rows]
        self._batch.batch_fill_next_token_bitmask(natives, out, rows, False)
        for row in rows:
            if matchers[row].ends:
                out[row] = matchers[row].vocabulary.end_mask
        return []

    def advance(
        self, matchers: Sequence[Any], rows: list[int], token_ids: Sequence[int]
    ) -> list[int]:
        eos_ids = matchers[rows[0]].vocabulary.eos_ids
        ending = {row for row in rows if matchers[row].ends or token_ids[row] in eos_ids}
        failed = [row for row in ending if not matchers[row].take(token_ids[row])]
        rows = [row for row in rows if row not in ending]
        natives = [matchers[row].native for row in rows]
        accepted = self._batch.batch_accept_token(natives, [token_ids[row] for row in rows], False)
        if 0 not in accepted:  # one native call; reading the results is one for each
            return failed
        return failed + [row for row, ok in zip(rows, accepted, strict=True) if not ok]


class XGrammar:
    batch = XGrammarBatch

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Whole words, or the bits past the last token would be left set.
        tokens, native = vocabulary.tokens + [b""] * (-len(vocabulary.tokens) % 32), _bindings()
        for token_id in vocabulary.markers.values():
            tokens[token_id] = b"\xff%b%d" % (SPECIAL_MARK.encode(), token_id)
        info = native.TokenizerInfo(tokens, RAW_VOCABULARY, len(tokens), vocabulary.eos_ids, False)
        threads = min(8, os.cpu_count() or 1)
        self._compiler = native.GrammarCompiler(info, threads, True, CACHE_BYTES, False)

    def compile(self, source: str) -> XGrammarGrammar:
        try:
            compiled = self._compiler.compile_grammar_from_strings(source, "root")
        except RuntimeError as error:
            raise EngineRefusal(f"XGrammar can't compile the grammar: {str(error)[:300]}") from None
        return XGrammarGrammar(compiled, self._vocabulary)
