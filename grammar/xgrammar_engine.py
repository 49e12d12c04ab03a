"""The adapter for XGrammar, which compiles EBNF.

It calls XGrammar's native bindings directly, because importing the `xgrammar` package imports
torch and transformers, which takes seconds. The bindings are private, so no other module uses
them, and pyproject.toml pins XGrammar's version.
"""

import contextlib
import copy
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..protocol.cores import usable_cores
from ..protocol.grammars import GrammarSource
from .interface import Masks, Matcher
from .syntax import EngineRefusal
from .vocabulary import Vocabulary

CACHE_BYTES = 256 << 20  # each compiler's cache of masks, which grammars share rule by rule
RAW_VOCABULARY = 0
# XGrammar never allows a token that has no bytes, even if the grammar names its id. So a special
# token gets the byte 0xFF, which matches no character, and then this mark, which all free text
# excludes.
SPECIAL_MARK = "\x00\x01\x02\x03"


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """Hide torch from tvm_ffi, which imports it if it can. A compiler process doesn't need it."""
    modules: dict[str, Any] = sys.modules
    hidden = modules.setdefault("torch", None) is None
    try:
        yield
    finally:
        if hidden:
            del modules["torch"]


@functools.cache
def _bindings() -> Any:
    """Load the module of XGrammar's native classes, without importing the package around it."""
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


class XGrammarMatcher(Matcher):
    engine = "xgrammar"

    def __init__(self, native: Any, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self.native = native

    def fork(self) -> "XGrammarMatcher":
        clone = copy.copy(self)
        clone.native = self.native.fork()
        return clone

    def _consume(self, token_ids: list[int]) -> bool:
        return all(self.native.accept_token(token_id, False) for token_id in token_ids)

    def _is_satisfied(self) -> bool:
        return bool(self.native.is_completed())

    def _undo(self, count: int) -> None:
        self.native.rollback(count)

    def forced_text(self) -> bytes:
        try:
            return str(self.native.find_jump_forward_string()).encode()
        except UnicodeDecodeError:  # the text starts or ends inside a UTF-8 character
            return b""


class XGrammarGrammar:
    def __init__(self, compiled: Any, vocabulary: Vocabulary) -> None:
        self._compiled = compiled
        self._vocabulary = vocabulary

    @property
    def size(self) -> int:
        return int(self._compiled.memory_size_bytes())

    def matcher(self) -> XGrammarMatcher:
        native = _bindings().GrammarMatcher(self._compiled, None, False, -1, None)
        return XGrammarMatcher(native, self._vocabulary)


class XGrammarBatch:
    def __init__(self, threads: int) -> None:
        # One thread only: with more, XGrammar starts them anew for every call, and aborts the
        # process if two calls overlap.
        self._batch = _bindings().BatchGrammarMatcher(1)

    def fill(self, matchers: Sequence[Any], rows: list[int], out: Masks) -> list[int]:
        natives = [matchers[row].native for row in rows]
        self._batch.batch_fill_next_token_bitmask(natives, out, rows, False)
        return []

    def advance(
        self, matchers: Sequence[Any], rows: list[int], token_ids: Sequence[int]
    ) -> list[int]:
        natives = [matchers[row].native for row in rows]
        accepted = self._batch.batch_accept_token(natives, [token_ids[row] for row in rows], False)
        return [rows[i] for i in _refused(accepted)]

    def prepare(
        self, matchers: Sequence[Any], token_ids: list[int], out: Masks
    ) -> Callable[[], Iterable[int]]:
        ffi, batch = sys.modules["tvm_ffi"], self._batch
        natives, tokens = ffi.Array([m.native for m in matchers]), ffi.Array(token_ids)
        masks = ffi.from_dlpack(out)

        def run() -> Iterable[int]:
            accepted = batch.batch_accept_token(natives, tokens, False)
            batch.batch_fill_next_token_bitmask(natives, masks, None, False)
            return _refused(accepted)

        return run


def _refused(accepted: Sequence[int]) -> Iterator[int]:
    if 0 in accepted:  # this is one native call, while iterating is one for each matcher
        yield from (i for i, ok in enumerate(accepted) if not ok)


class XGrammar:
    batch = XGrammarBatch

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Pad the vocabulary to whole 32-bit words, or a mask's bits past the last token stay set.
        tokens, native = vocabulary.tokens + [b""] * (-len(vocabulary.tokens) % 32), _bindings()
        for token_id in vocabulary.markers.values():
            tokens[token_id] = b"\xff%b%d" % (SPECIAL_MARK.encode(), token_id)
        info = native.TokenizerInfo(tokens, RAW_VOCABULARY, len(tokens), vocabulary.eos_ids, False)
        # XGrammar starts its threads anew for each grammar, which doubles the compile time of a
        # small one. So only large grammars use the threaded compiler.
        self._plain, self._threaded = (
            native.GrammarCompiler(info, threads, True, CACHE_BYTES, False)
            for threads in (1, min(8, usable_cores()))
        )

    def compile(self, grammar_source: GrammarSource) -> XGrammarGrammar:
        compiler = self._threaded if grammar_source.large else self._plain
        try:
            compiled = compiler.compile_grammar_from_strings(grammar_source.text, "root")
        except RuntimeError as error:
            raise EngineRefusal(f"XGrammar can't compile the grammar: {str(error)[:300]}") from None
        return XGrammarGrammar(compiled, self._vocabulary)
