"""Regexes, choices, users' grammars, structural tags and thinking, on both engines."""

import itertools
import random
import re

import pytest
from grammar_walks import schema_errors

from stretto.grammar.regexes import matches, parse_regex
from stretto.protocol.errors import RequestError

TEXTS = ["".join(text) for size in range(4) for text in itertools.product("ab1", repeat=size)]


def random_regex(rng, depth=3):
    if not depth:
        return rng.choice(["a", "b", ".", r"\d", r"\D", "[a1]", "[^a]", "", "^", "$"])
    left, right = random_regex(rng, depth - 1), random_regex(rng, rng.randrange(depth))
    count = rng.choice(["*", "+", "?", "{2}", "{1,2}", "{2,}", "{2,3}", "*?"])
    return rng.choice([left + right, left + right, f"({left}|{right})", f"(?:{left}){count}"])


def test_random_regexes_agree_with_python(each):
    for seed in range(100):
        pattern = random_regex(random.Random(seed))
        whole = [text for text in TEXTS if re.fullmatch(pattern, text)]
        found = [f'"{text}"' for text in TEXTS if re.search(pattern, text)]
        if whole:
            assert each.accepted(each.grammar("regex", pattern), TEXTS) == whole, pattern
        if found:
            grammar = each.grammar("json_schema", {"type": "string", "pattern": pattern})
            assert each.accepted(grammar, [f'"{text}"' for text in TEXTS]) == found, pattern


def random_lookaheads(rng, depth=3):
    if not depth:
        return rng.choice(["a", "b", ".", r"\d", "[^a]", "a*", ".+", ""])
    left, right = random_lookaheads(rng, depth - 1), random_lookaheads(rng, rng.randrange(depth))
    look = f"(?{rng.choice('=!')}{right}{rng.choice(['', '$'])})"
    optional = f"({look}{left}){rng.choice(['?', '{2}', '{0,2}'] if depth == 1 else '?')}"
    return rng.choice([left + right, left + look, f"({look}{left}|{right})", optional])


def test_random_lookaheads_agree_with_python(auto):
    enforced = 0
    for seed in range(100):
        pattern = random_lookaheads(random.Random(seed))
        pattern = random.Random(seed).choice(["{}", "^{}", "{}$", "^{}$"]).format(pattern)
        found = [f'"{text}"' for text in TEXTS if re.search(pattern, text)]
        assert [f'"{t}"' for t in TEXTS if matches(parse_regex(pattern, True), t)] == found, pattern
        if found:
            grammar = auto.grammar("json_schema", {"type": "string", "pattern": pattern})
            assert auto.accepted(grammar, [f'"{text}"' for text in TEXTS]) == found, pattern
            enforced += 1
    assert enforced > 70


@pytest.mark.parametrize(
    "pattern, texts",
    [
        (  # a decimal of five digits and two places, as Pydantic 2.12 describes one
            r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
            ["1", "-123.45", "0.5", "1234.5", "1.234", "1234", ".", "", "-", "+001.500"],
        ),
        (  # an ISO 8601 duration, with the lookaheads that zod's has
            r"^P(?:\d+W|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+D)?(T(?=\d)(\d+H)?(\d+S)?)?)$",
            ["P", "P2W", "P1Y2D", "PT", "PT3S", "P1YT", "P1Y2W", "P1DT1H2S"],
        ),
    ],
)
def test_a_lookahead_within_an_alternative(auto, pattern, texts):
    schema = {"type": "string", "pattern": pattern}
    grammar, quoted = auto.grammar("json_schema", schema), [f'"{text}"' for text in texts]
    expected = [f'"{text}"' for text in texts if re.search(pattern, text)]
    assert 2 < len(expected) < len(texts)
    assert auto.accepted(grammar, quoted) == expected
    for seed in range(10):
        walk = auto.walker.walk(grammar, seed)
        assert (walk.error, schema_errors(schema, walk.text) if walk.finished else []) == ("", [])


@pytest.mark.parametrize("pattern", ["((?!ab).)*", "a(?=^b)", "a$(?!b)", "((?=a)a|b)" * 9])
def test_lookaheads_that_are_refused(auto, pattern):
    with pytest.raises(RequestError, match="lookahead"):
        auto.grammar("regex", pattern)


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def schema(value):
    return {"type": "json_schema", "json_schema": value}


def const(value):
    return {"type": "const_string", "value": value}


def new_form(kind, **fields):
    return {"type": "structural_tag", "format": {"type": kind, **fields}}


def own_defs(kind):
    return schema({"$ref": "#/$defs/x", "$defs": {"x": {"type": kind}}})


TEXT = {"type": "any_text"}
TAGS = [tag("<f=a>", own_defs("integer"), "</f>"), tag("<f=b>", own_defs("null"), "</f>")]
A, B = "<f=a>1</f>", "<f=b>null</f>"
OLD_FORM = {
    "type": "structural_tag",
    "structures": [{"begin": "<f=a>", "schema": {"type": "integer"}, "end": "</f>"}],
    "triggers": ["<f"],
}
SUMS = 'root ::= term ("+" term)*  # sums\nterm ::= [0-9]+ "0" |\n  "(" root ")"'
CASES = [
    ("regex", r"a 🦉 \p{Lu}[é-雪]/\x41", ["a 🦉 Éü/A"], ["a 🦉 éü/A", "a 🦉 Éa/A"]),
    ("regex", "(?i)ok", ["Ok"], ["ok ", ""]),
    ("choice", ["a", "a|b", "", 'x"\\\n'], ["a", "a|b", "", 'x"\\\n'], ["b", "a|"]),
    ("ebnf", SUMS, ["100+(20)"], ["0", "(10"]),
    ("ebnf", 'root ::= word "s" [^a-z]?\nword ::= [a-z]{1,3}', ["ass", "as雪"], ["s", "abcds"]),
    ("structural_tag", OLD_FORM, ["", f"hi {A} <e {A}."], ["<f=b>", "<f=a>x</f>", "<f=a>1"]),
    (
        "structural_tag",
        new_form("triggered_tags", triggers=["<f"], tags=TAGS, at_least_one=True, excludes=["no"]),
        [A, f"{B} and {A}!"],
        ["", f"x{A}", f"{A} no", f"{A} no {A}", "<f=b>1</f>"],
    ),
    (
        "structural_tag",
        new_form("triggered_tags", triggers=["<f=a", "<f=b"], tags=TAGS, stop_after_first=True),
        ["x", f"x{B}"],
        [A + "x", A + A, f"<f=a {B}"],
    ),
    (
        "structural_tag",
        new_form("tags_with_separator", tags=TAGS, separator=", ", at_least_one=True),
        [A, f"{A}, {B}"],
        ["", A + B, f"{A}, "],
    ),
    (
        "structural_tag",
        new_form(
            "sequence", elements=[tag("<t>", TEXT, ["</t>", "END"]), TEXT, const("="), schema(True)]
        ),
        ["<t>a<b</t>x=[]", "<t>END=1"],
        ["<t>a=1", "<t></t>="],
    ),
    (
        "structural_tag",
        new_form(
            "or",
            elements=[
                tag("[", {"type": "regex", "pattern": ".+"}, "]"),
                {"type": "plus", "content": const("ab")},
            ],
        ),
        ["[x]", "abab"],
        ["[]", "", "aba"],
    ),
    (
        "structural_tag",
        new_form("tag", begin="(", content={"type": "grammar", "grammar": SUMS}, end=")"),
        ["(10)"],
        ["10"],
    ),
]


@pytest.mark.parametrize(("kind", "body", "good", "bad"), CASES)
def test_language(each, kind, body, good, bad):
    assert each.accepted(each.grammar(kind, body), good + bad) == good


@pytest.mark.parametrize(("kind", "body", "good", "bad"), CASES)
@pytest.mark.parametrize("end", ["</think>", "[/THINK]", "</over>"])  # added, special and plain
def test_the_constraint_starts_after_the_thinking(each, kind, body, good, bad, end):
    grammar = each.grammar(kind, body, think_end=end, think_gap="\n\n")
    stop = each.model.eos_ids[0]
    for text, fits in [(good[-1], True), (bad[-1], False)]:
        tokens = each.ids(f"<f=? maybe {end}\n\n{text}")
        assert grammar.matcher().advance([*tokens, stop]) == fits
    assert not grammar.matcher().advance([*each.ids(good[-1]), stop])


def test_thinking_is_optional_when_the_model_opens_it(each):
    grammar = each.grammar(
        "regex", "ok", think_start="<think>", think_end="</think>", think_gap="\n"
    )
    good = ["ok", "<think>no</think>\nok"]
    bad = ["no</think>ok", "<think>ok", "<think></think></think>ok", "<think></think>\n\nok"]
    assert each.accepted(grammar, good + bad) == good


def test_thinking_is_required_when_an_answer_could_pass_for_it(each):
    grammar = each.grammar("regex", ".{9,}", think_start="<think>", think_end="</think>")
    good, bad = ["<think></think>123456789"], ["<think>123456789", "<think>12345</think>6"]
    assert each.accepted(grammar, good + bad) == good


@pytest.mark.parametrize("marker", ["[CALLS]", "<call>", "<plain>"])
def test_a_trigger_works_as_a_token_and_spelled_out(each, marker):
    tags = [tag(marker + "\n", schema({"type": "string"}), "\n" + marker)]
    grammar = each.grammar(
        "structural_tag", new_form("triggered_tags", triggers=[marker], tags=tags)
    )
    stop = each.model.eos_ids[0]
    for opening in (each.ids(marker), each.ids(*marker)):
        assert grammar.matcher().advance(
            [*each.ids("hi"), *opening, *each.ids(f'\n"a"\n{marker}.'), stop]
        )
        assert not grammar.matcher().advance([*each.ids("hi"), *opening, *each.ids("\n1")])
    assert not grammar.matcher().advance(each.ids("hi<s>"))


def test_a_tag_whose_schema_xgrammar_cannot_enforce_is_served(auto):
    body = new_form(
        "triggered_tags", triggers=["<f"], tags=[tag("<f>", schema({"multipleOf": 7}), "</f>")]
    )
    grammar_source, grammar = auto.choose("structural_tag", body)
    assert grammar_source.engine == "llguidance"
    assert auto.accepted(grammar, ["x<f>14</f>", "x<f>15</f>"]) == ["x<f>14</f>"]


def test_lark(auto):
    source = 'start: WORD ("," WORD)*\nWORD: /[a-z<>]+/\n%ignore " "'
    assert auto.accepted(auto.grammar("ebnf", source), ["a, b", "a,"]) == ["a, b"]
    thinking = auto.grammar("ebnf", source, think_end="</think>")
    assert auto.accepted(thinking, ["1</think>a, b", "a"]) == ["1</think>a, b"]


@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        ("regex", "[a-", "missing ]"),
        ("regex", r"\bx", "word boundary"),
        ("choice", [], "no text can satisfy"),
        ("choice", [1], "invalid choice"),
        ("ebnf", "root ::= other", "'other' is not defined"),
        ("ebnf", 'root ::= "a" root', "no text can satisfy"),
        ("ebnf", "start: <[*]>", "may not use"),
        ("ebnf", "start: missing", "llguidance can't compile"),
        ("structural_tag", new_form("token", token=1), "unsupported structural tag at #/format"),
        ("structural_tag", OLD_FORM | {"triggers": ["<g"]}, "needs one trigger"),
        (
            "structural_tag",
            OLD_FORM
            | {"structures": [{"begin": "<f", "schema": {"uniqueItems": True}, "end": ""}]},
            "'uniqueItems' at #/structures/0/schema/uniqueItems",
        ),
    ],
)
def test_refusals_name_the_cause(auto, kind, body, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        auto.grammar(kind, body)


def test_the_size_of_a_grammar_follows_its_content(each):
    words = [f"{number**7:x}" for number in range(1000, 1500)]
    few, many = (each.grammar("choice", words[:count]).size for count in (5, 500))
    assert many > 10 * few and many > sum(map(len, words))


@pytest.mark.parametrize(
    ("kind", "body", "skips"),
    [
        ("regex", "a+ b", True),
        ("regex", "a*", True),
        ("regex", "[a ]+", False),
        ("choice", ["a", " a"], False),
        ("choice", [" "], False),
        ("json_schema", {"type": "integer"}, True),
        ("ebnf", 'root ::= "a" root | "1"', True),
        ("ebnf", 'root ::= " "? "a"', False),
        ("ebnf", "start: /a+/", True),
    ],
)
def test_a_text_may_start_with_a_space_only_if_dropping_it_leaves_a_match(each, kind, body, skips):
    texts = ["".join(text) for size in range(5) for text in itertools.product("ab1 ", repeat=size)]
    if "start:" in body and each.backend == "xgrammar":
        pytest.skip("Lark is llguidance's")
    plain = each.accepted(each.grammar(kind, body), texts)
    source, grammar = each.choose(kind, body, starts_text=True)
    expected = [text for text in texts if text.removeprefix(" " * skips) in plain]
    assert (source.skips_space, each.accepted(grammar, texts)) == (skips, expected)
