"""What the sampler sees: masks, end tokens, special tokens, and batches of matchers."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from grammar_walks import schema_errors
from llguidance import LLParserLimits

from stretto.grammar import llguidance_engine

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Z][a-z]{2,11}$"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "note": {"type": "string", "maxLength": 4},
    },
    "required": ["name", "age", "note"],
    "additionalProperties": False,
}


@pytest.fixture(params=[False, True], ids=["sentencepiece", "byte-level"])
def bench(request, each, bench_of):
    return bench_of(each.backend, byte_level=request.param)


def test_end_tokens_are_allowed_exactly_when_satisfied(bench):
    matcher, ends = bench.grammar("regex", "ab?").matcher(), set(bench.model.eos_ids)
    assert len(ends) == 2
    assert not ends & set(bench.walker.allowed(matcher))
    assert matcher.advance(bench.ids("a"))
    assert ends < set(bench.walker.allowed(matcher))
    assert matcher.advance(bench.ids("b"))
    assert ends == set(bench.walker.allowed(matcher))


@pytest.mark.parametrize("pattern", ["a", "a+"])
def test_a_matcher_that_has_ended_still_gives_masks(each, pattern):
    matcher, end = each.grammar("regex", pattern).matcher(), each.model.eos_ids[1]
    start = list(each.walker.allowed(matcher))
    assert matcher.advance(each.ids("a"))
    assert matcher.advance([end])
    assert set(each.walker.allowed(matcher)) == set(each.model.eos_ids)
    matcher.rollback(2)
    assert list(each.walker.allowed(matcher)) == start


@pytest.mark.parametrize(
    ("kind", "body", "options", "prefix"),
    [
        ("json_schema", {"type": "string"}, {}, '"'),
        ("regex", r"[\s\S]*!", {}, "a"),
        ("regex", "a", {"think_end": "</over>"}, "a"),
    ],
)
def test_text_never_takes_special_tokens_or_padding(bench, kind, body, options, prefix):
    matcher = bench.grammar(kind, body, **options).matcher()
    assert matcher.advance(bench.ids(prefix))
    allowed = set(bench.walker.allowed(matcher))
    added = bench.walker.tokenizer.get_added_tokens_decoder()
    assert allowed & added.keys() == {i for i, token in added.items() if not token.special}
    assert max(allowed) < bench.model.tokenizer_vocab_size


@pytest.mark.parametrize(
    "broken", [b"\xed\xa0\x80", b"\xc0\x80", b"\xe0\x80\x80", b"\xf4\x90\x80\x80", b"\x80"]
)
@pytest.mark.parametrize("body", [{"maxLength": 1}, {"pattern": "^[^a]$"}])
def test_strings_are_valid_utf8(each, body, broken):
    tokens = [each.walker.tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in b'"%b"' % broken]
    assert not each.grammar("json_schema", body).matcher().advance(tokens)


def test_walks_on_a_real_vocabulary_are_valid(bench):
    grammar = bench.grammar("json_schema", RECORD)
    for seed in range(20):
        walk = bench.walker.walk(grammar, seed)
        assert walk.finished
        assert not schema_errors(RECORD, walk.text)


@pytest.mark.parametrize("compact", [False, True])
def test_every_allowed_token_is_accepted(bench_of, each, compact):
    bench = bench_of(each.backend, byte_level=True)
    schema = {"required": ["a"], "properties": {"a": {"maxLength": 0, "type": "string"}}}
    grammar = bench.grammar(
        "json_schema", schema | {"additionalProperties": False, "type": "object"}, compact=compact
    )
    matcher = grammar.matcher()
    for char in '{"a":""}':
        for token in bench.walker.allowed(matcher).tolist():
            assert matcher.advance([token]), (char, token)
            matcher.rollback(1)
        assert matcher.advance(bench.ids(char))


def test_forced_text_is_the_only_continuation_and_forks_go_their_own_way(bench):
    matcher = bench.grammar("regex", "the quick brown fox[0-9]").matcher()
    assert matcher.forced_text() == b"the quick brown fox"
    start = bench.ids("the quick")
    assert matcher.advance(start)
    twin = matcher.fork()
    matcher.rollback(len(start))
    assert (matcher.forced_text(), twin.forced_text()) == (b"the quick brown fox", b" brown fox")


def test_plain_records_go_to_xgrammar_whose_masks_are_cheaper(auto):
    assert auto.choose("json_schema", RECORD)[0].engine == "xgrammar"


def test_a_batch_mixes_engines_and_a_failure_stays_in_its_row(auto):
    chosen = [
        auto.choose("json_schema", s) for s in ({"const": 1}, {"multipleOf": 7, "type": "integer"})
    ]
    assert [grammar_source.engine for grammar_source, _ in chosen] == ["xgrammar", "llguidance"]
    matchers = [auto.engines.compile(grammar_source).matcher() for grammar_source, _ in chosen * 2]
    filler, out = auto.engines.filler(2), np.zeros((5, auto.walker.mask.shape[1]), np.int32)
    assert filler.advance(matchers, auto.ids("1", "7", "x", "x")) == [2, 3]
    assert all(matcher.error() for matcher in matchers[2:])
    assert filler.fill(matchers, out) == [3]
    for row in (0, 1):
        auto.walker.allowed(matchers[row])
        assert (out[row] == auto.walker.mask[0]).all()
    assert not out[4].any()


def test_a_prepared_call_advances_and_fills_and_names_the_row_that_failed(each):
    grammar, filler = each.grammar("regex", "ab|cd"), each.engines.filler(2)
    matchers = [grammar.matcher() for _ in range(3)]
    out = np.zeros((4, each.walker.mask.shape[1]), np.int32)
    call = filler.prepare(matchers, each.ids("a", "x", "c"), out)
    assert not out.any()
    assert list(call()) == [1]
    for row, then in ((0, "b"), (2, "d")):
        assert set(each.ids(then)) <= set(each.walker.allowed(matchers[row]))
        assert (out[row] == each.walker.mask[0]).all()
    assert not out[3].any()


def test_no_call_is_prepared_for_end_tokens_or_for_two_engines(auto):
    filler, out, end = auto.engines.filler(1), auto.walker.mask.repeat(2, 0), auto.model.eos_ids[0]
    one = auto.grammar("json_schema", {"const": 1}).matcher()
    other = auto.grammar("json_schema", {"multipleOf": 7, "type": "integer"}).matcher()
    assert filler.prepare([one, other], auto.ids("1", "7"), out) is None
    assert one.advance(auto.ids("1"))
    assert filler.prepare([one], [end], out) is None
    assert one.advance([end])
    assert filler.prepare([one], auto.ids("1"), out) is None


def test_a_request_that_exhausts_llguidances_lexer_harms_no_other(bench_of, monkeypatch):
    bench = bench_of("llguidance")
    monkeypatch.setattr(llguidance_engine, "LIMITS", LLParserLimits(max_lexer_states=300))
    grammar = bench.grammar("regex", "a{1,5000}|bc+")
    greedy, filling, advancing = (grammar.matcher() for _ in range(3))
    assert filling.advance(bench.ids("b"))
    assert not greedy.advance(bench.ids("a" * 1000))
    assert set(bench.ids("c")) < set(bench.walker.allowed(filling))
    assert not bench.walker.filler.advance([advancing], bench.ids("b"))
    assert bench.accepted(grammar, ["bc", "aa", "c"]) == ["bc", "aa"]


def test_filling_lets_other_threads_run(bench_of, each):
    """This thread sees the rows half written, which it can't while the call holds the GIL."""
    bench = bench_of(each.backend, byte_level=True)
    grammar = bench.grammar("regex", "[a-z ]{1,12}")
    matchers = [grammar.matcher() for _ in range(300)]
    out = np.zeros((len(matchers), bench.walker.mask.shape[1]), np.int32)
    seen_half_done = False
    for _ in range(50):
        out[:] = 0
        thread = threading.Thread(target=bench.engines.filler(1).fill, args=(matchers, out))
        thread.start()
        while thread.is_alive():
            seen_half_done |= bool(out[0].any() != out[-1].any())
        if seen_half_done:
            break
    assert seen_half_done


HARD = [  # each stalls or crashes an engine that is given it directly
    ("json_schema", {"type": "string", "pattern": "^.{1,120}$"}, '"ok"', True),
    ("json_schema", {"required": ["k" * 20_000]}, json.dumps({"k" * 20_000: 1}), True),
    ("regex", "((.{1,30}){1,30}){1,30}", "ok", True),
    ("json_schema", {"type": "integer", "multipleOf": 1_000_003}, "0", False),
    ("regex", "(((a{100}){100}){100}){100}", "", False),
    ("regex", "(" * 5000 + ")" * 5000, "", False),
    ("json_schema", {"dependentRequired": {f"a{n}": [f"b{n}"] for n in range(40)}}, "{}", False),
    ("json_schema", {"enum": [f"value {n}" for n in range(3000)]}, '"value 2999"', True),
]  # fmt: skip
CHILD = """
import json, resource, sys
from grammar_walks import model_info
from stretto.grammar.engines import Engines
from stretto.protocol.errors import RequestError
from stretto.protocol.options import Constraint

engines = Engines(model_info(sys.argv[1]), "auto")
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
for kind, body, sample, _ in json.load(sys.stdin):
    try:
        _, grammar = engines.choose(Constraint(kind, body if kind == "regex" else json.dumps(body)))
        print(engines.accepts(grammar, sample))
    except RequestError:
        print("refused")
print("transformers" in sys.modules or "torch" in sys.modules)
"""


def test_hard_inputs_are_served_or_refused(bench_of, pytestconfig):
    child = subprocess.run(
        [sys.executable, "-c", CHILD, bench_of("llguidance", byte_level=True).model.folder],
        input=json.dumps(HARD),
        cwd=pytestconfig.rootpath / "tests" / "support",
        capture_output=True,
        text=True,
        timeout=120,
    )
    answers = ["True" if served else "refused" for *_, served in HARD]
    assert child.stdout.split() == [*answers, "False"], child.stderr


def test_threads_may_share_a_filler(each):
    grammar, threads = each.grammar("regex", "[a-z ]{1,12}"), 4
    filler, expected = each.engines.filler(threads), each.walker.mask
    each.walker.allowed(grammar.matcher())

    def fill_often(_):
        matchers = [grammar.matcher() for _ in range(64)]
        out = np.zeros((len(matchers), expected.shape[1]), np.int32)
        return not any(filler.fill(matchers, out) for _ in range(50)) and (out == expected).all()

    with ThreadPoolExecutor(threads) as pool:
        assert all(pool.map(fill_often, range(threads)))


@pytest.mark.parametrize(("cores", "expected"), [(7, 0), (8, 1)])
def test_bounded_strings_are_compiled_ahead_where_cores_are_spare(
    auto, monkeypatch, cores, expected
):
    compile_, grammars = auto.engines.compile, []
    monkeypatch.setattr("stretto.grammar.engines.usable_cores", lambda: cores)
    monkeypatch.setattr(
        auto.engines, "compile", lambda grammar_source: grammars.append(compile_(grammar_source))
    )
    before = set(threading.enumerate())
    auto.engines.warm_up()
    for thread in set(threading.enumerate()) - before:
        thread.join()
    longest, too_long = (json.dumps(["a" * length]) for length in (48, 49))
    assert [auto.accepted(g, [longest, too_long]) for g in grammars] == [[longest]] * expected
