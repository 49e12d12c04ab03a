"""A model that would think for ever is made to answer, in each format's own markup."""

import numpy as np
import pytest
from chat_templates import Chat

from stretto.protocol.options import Constraint
from stretto.tokenizer_proc.formats import THINK_FORMATS
from stretto.tokenizer_proc.front.prepare.chat_formats import ChatPlan
from stretto.worker.grammar.thinking import ThinkingTracker

PARSERS = {"harmony": {"tool_call_parser": "harmony"}}


def reply_within(budget, name, script, engines, walker, constraint=None):
    """The model writes each part of `script`, and goes on to the next when a marker is forced."""
    chat = Chat(
        "{{ messages }}",
        constraint=constraint,
        settings={"reasoning_parser": name} | PARSERS.get(name, {}),
    )
    limit = chat.formats.thinking_limit(ChatPlan([], constraint=constraint), "", budget)
    tracker, output = ThinkingTracker(limit, budget, engines.vocabulary), []
    for part in script:
        for token_id in walker.tokenizer.encode(part).ids:
            allowed = tracker.allowed(np.array(output, int))
            if allowed and token_id not in allowed:
                break
            output.append(token_id)
        while allowed := tracker.allowed(np.array(output, int)):
            output.append(allowed[0])
    if constraint:
        assert (
            engines.choose(chat.constraint)[1].matcher().advance([*output, *walker.model.eos_ids])
        )
    return chat.parse(walker.tokenizer.decode(output, skip_special_tokens=False))


@pytest.mark.parametrize("name", THINK_FORMATS)
@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("constraint", [None, Constraint("choice", '["Yes"]')])
def test_the_answer_follows(grammars_of, name, special, constraint):
    think = THINK_FORMATS[name]
    script = [think.lead + think.start + think.label + "ab雪" * 9, "Yes"]
    # A token is a byte here, and the third to the fifth are one character.
    for budget, thought in ((0, ""), (2, "ab"), (3, "ab雪"), (6, "ab雪a")):
        reply = reply_within(budget, name, script, *grammars_of("auto", special), constraint)
        assert (reply.reasoning, reply.text) == (thought, "Yes")


def test_a_reply_that_ends_its_thinking_or_has_none_is_left_alone(grammars_of):
    for text, thought in (("<think>ab</think>Yes <think>more", "ab"), ("Yes <think>more", "")):
        reply = reply_within(3, "qwen3", [text], *grammars_of("auto"))
        assert (reply.reasoning, reply.text) == (thought, "Yes <think>more")


def test_thinking_again_draws_on_the_same_budget(grammars_of):
    script = ["<|channel>thought\nab<channel|>Yes<|channel>thought\ncdefgh", "!"]
    reply = reply_within(5, "gemma4", script, *grammars_of("auto"))
    assert (reply.reasoning, reply.text) == ("abcde", "Yes!")


def test_a_marker_that_the_model_has_begun_is_finished(grammars_of):
    script = ["Here is my thought process:ab Here is my response:Yes"]
    reply = reply_within(9, "granite", script, *grammars_of("auto"))
    assert (reply.reasoning, reply.text) == ("ab ", "Yes")
