import random

import pytest

from stretto.protocol.options import Constraint

ARGUMENTS = '{"q": "}\\"\\\\ </tool_call> 雪", "n": [1, {"m": {}}]}'
F, G = ["f", ARGUMENTS], ["g", "{}"]


def call(name, arguments, key="arguments"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.mark.parametrize(
    "tool_format, output, text, calls",
    [
        ("hermes", hermes(call(*F)), "", [F]),
        ("hermes", f"\n{hermes(call(*F))}\n{hermes(call(*G))}\n", "", [F, G]),
        ("hermes", f"Let me see. {hermes(call(*G))} Done.", "Let me see.  Done.", [G]),
        ("hermes", hermes(f'{{"arguments":{ARGUMENTS},"name":"f"}}'), "", [F]),
        ("hermes", hermes('{"name": "g"}'), "", [G]),
        ("hermes", hermes(call("g", '"{}"')), "", [G]),
        ("hermes", hermes(call("\\ud83d", "{}")), "", [["?", "{}"]]),
        ("hermes", f"<tool_call>{call(*G)}", "", [G]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"q": "a\\', "", [["f", '{"q": "a\\']]),
        ("hermes", hermes('{"name": "g", "arguments": {} oops'), " oops\n", [G]),
        ("hermes", f"<tool_call> no {hermes(call(*G))}", "<tool_call> no ", [G]),
        ("llama3", call(*F, "parameters"), "", [F]),
        ("llama3", f"<|python_tag|>{call(*F, 'parameters')}; {call(*G)}", "", [F, G]),
        ("llama3", '{"type": "function", "name": "g", "parameters": {}}', "", [G]),
        ("llama3", f"{call(*G)}; and so on", "; and so on", [G]),
        ("mistral", f"[TOOL_CALLS] [{call(*F)}, {call(*G)}]", "", [F, G]),
        ("mistral", 'Hm.[TOOL_CALLS][{"name":"g","arguments":{},"id":"abcdefghi"}]', "Hm.", [G]),
        ("hermes", f"Well.\n{hermes(call(*G))}", "Well.", [G]),
        ("hermes", 'Well.<tool_call>\n{"name": "f', "Well.", []),
    ],
)
def test_calls(byte_level, tool_format, output, text, calls):
    reply = byte_level.run(output, tool_format=tool_format)
    assert (reply.text, reply.calls) == (text, calls)


@pytest.mark.parametrize(
    "tool_format, output",
    [
        ("hermes", "  plain <tool text <tool_ca"),
        ("hermes", " \n"),
        ("hermes", hermes("not json")),
        ("hermes", hermes('{"arguments": {}}')),
        ("hermes", hermes('{"arguments": {"a": }, "name": "f"}')),
        ("hermes", hermes('{"name": 3, "arguments": {}}')),
        ("hermes", hermes(call("f", "[1]"))),
        ("hermes", '<tool_call>\n{"name": "f'),
        ("llama3", '{"name": "Alice"}'),
        ("llama3", '{"name": "Alice", "age": 3}'),
        ("llama3", f"Write {call(*G)}"),
        ("llama3", '<|python_tag|>search.call(query="x")'),
        ("mistral", "[TOOL_CALLS] []"),
    ],
)
def test_what_is_not_a_call_stays_text(byte_level, tool_format, output):
    reply = byte_level.run(output + "<|im_end|>", "stop", tool_format=tool_format)
    assert (reply.text, reply.calls) == (output, [])


@pytest.mark.parametrize(
    "tool_format, output, calls",
    [
        ("llama3", f"<|python_tag|>{call(*G)}", [G]),
        ("llama3", call(*G, "parameters"), []),
        ("hermes", '{"a": "<tool_call>{"name": "g"}"}', []),
    ],
)
def test_beside_a_schema_only_a_leading_marker_starts_calls(byte_level, tool_format, output, calls):
    reply = byte_level.run(output, tool_format=tool_format, calls_or_json=True)
    assert (reply.text, reply.calls) == ("" if calls else output, calls)


def test_arguments_are_streamed_as_they_come(byte_level):
    reply = byte_level.run(hermes(call("f", '{"q": "one two"}')), tool_format="hermes")
    assert [" two"] in [[call.text for call in delta.tool_calls] for delta in reply.deltas]


def test_only_the_formats_special_tokens_are_seen(sentencepiece):
    reply = sentencepiece.run(f"[THINK][TOOL_CALLS][{call(*F)}]", tool_format="mistral")
    assert (reply.text, reply.calls) == ("", [F])


@pytest.mark.parametrize(
    "name, output",
    [
        (
            "gemma4",
            '<|channel>thought\nHm.\n<channel|>ok[THINK]<|tool_call>call:f{a:<|"|>雪<|"|>}<tool_call|>',
        ),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>ok[THINK]<|end|><|start|>assistant<|channel|>commentary to=functions.f "
            '<|constrain|>json<|message|>{"a": "雪"}',
        ),
    ],
)
def test_markup_made_of_special_tokens(byte_level, name, output):
    reply = byte_level.run(output + "<|im_end|>", "stop", tool_format=name, reasoning_format=name)
    assert (reply.reasoning, reply.text, reply.calls) == ("Hm.", "ok", [["f", '{"a": "雪"}']])


@pytest.mark.parametrize(
    "output, opened, reasoning, text",
    [
        ("<think>\nhm </thin\n</think>\n\nYes </think>", False, "\nhm </thin\n", "Yes </think>"),
        ("\n<think>hm", False, "hm", ""),
        ("hm</think> Yes", True, "hm", "Yes"),
        ("hm\n</think>\n</think>\nYes", True, "hm\n", "Yes"),  # as SmolLM3 has written
        ("hm</thi", True, "hm</thi", ""),
        (" Yes <think>", False, "", " Yes <think>"),
        ("<thi", False, "", "<thi"),
    ],
)
def test_thinking(byte_level, output, opened, reasoning, text):
    reply = byte_level.run(output, reasoning_format="qwen3", starts_thinking=opened)
    assert (reply.reasoning, reply.text) == (reasoning, text)


@pytest.mark.parametrize(
    "output, reasoning, text",
    [("[THINK]hm[/THINK]\n\na", "hm", "\n\na"), (" [THINK]", "", " [THINK]")],
)
def test_thinking_ends_and_starts_where_the_grammar_has_it(byte_level, output, reasoning, text):
    constraint = Constraint("regex", ".*", think_start="[THINK]", think_end="[/THINK]")
    reply = byte_level.run(output, reasoning_format="mistral", sequence={"constraint": constraint})
    assert (reply.reasoning, reply.text) == (reasoning, text)


@pytest.mark.parametrize(
    "output, stop, reasoning, text",
    [
        ("<think>a. b.</think>\n\nYes. No.", ".", "a. b.", "Yes"),
        ("<think>a\n\nb</think>\n\n\nYes\n\nNo", "\n\n", "a\n\nb", "Yes"),
        ("\n<think>雪\n</think> Yes\nNo", "\n", "雪\n", "Yes"),
        ("<think>a</think>\n\nYes", "</think>", "a", ""),
        ("<think>a\n</think>\n\nYes", "\n</think>\n", "a", ""),
        ("<think>a</think><b>", "<", "a", ""),
        ("<think>a</think></think>\nYes<b>", "<", "a", "Yes"),
        ("<thin> a", "<", "", ""),
        (" \nYes", "\n", "", " "),
    ],
)
def test_a_stop_string_applies_to_the_answer(byte_level, output, stop, reasoning, text):
    reply = byte_level.run(output, reasoning_format="qwen3", stop=(stop,))
    assert (reply.reasoning, reply.text, reply.finish) == (reasoning, text, ("stop", stop))


def test_a_stop_string_does_not_match_in_harmonys_headers(byte_level):
    output = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>ba"
    reply = byte_level.run(output, reasoning_format="harmony", stop=("a",))
    assert (reply.reasoning, reply.text, reply.finish) == ("a", "b", ("stop", "a"))


@pytest.mark.parametrize("thought", ["", "Snow", "🦉 is 雪 and so on" * 9])
def test_the_thinkings_tokens_are_counted(rig, thought):
    parts = [rig.encode(part) for part in ("[THINK]", thought, "[/THINK]", "ok 雪")]
    reply = rig.run([token_id for part in parts for token_id in part], reasoning_format="mistral")
    assert reply.reasoning_tokens == len(parts[1])


def test_a_call_that_is_rehearsed_in_the_thinking_is_made_once(byte_level):
    output = f"<think>{hermes(call(*F))}</think>\n\n{hermes(call(*G))}"
    reply = byte_level.run(output, reasoning_format="qwen3", tool_format="hermes")
    assert (reply.reasoning, reply.text, reply.calls) == (hermes(call(*F)), "", [G])


@pytest.mark.parametrize("tool_format", ["hermes", "llama3", "mistral"])
def test_jumbled_calls_lose_no_text(byte_level, tool_format):
    """`run` also checks that the result depends neither on token grouping nor on a crash."""
    syntax = [
        "<tool_call>",
        "</tool_call>",
        "<|python_tag|>",
        "[TOOL_CALLS]",
        "<think>",
        "</think>",
    ]
    header = '{"name": "f", "arguments": {'
    syntax += [*'{}[]",;\\ \n@@', header, '{"name": "f"', "}}"]
    rng, called = random.Random(3), 0
    for _ in range(300):
        output = "".join(rng.choices(syntax, k=rng.randint(0, 8)))
        output = (
            rng.choice(["", syntax[0], syntax[2], syntax[3]]) + rng.choice(["", header]) + output
        )
        formats = {"tool_format": tool_format, "reasoning_format": "qwen3"}
        reply = byte_level.run(output + "<|im_end|>", "stop", skip_special_tokens=False, **formats)
        kept = reply.text + reply.reasoning + "".join(map("".join, reply.calls))
        assert kept.count("@") == output.count("@")
        if not reply.calls and not output.lstrip().startswith("<think>"):
            assert reply.text == output
        called += bool(reply.calls)
    assert called > 20
