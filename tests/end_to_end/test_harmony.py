"""A random model with gpt-oss's special tokens, biased towards them. Grammars do the rest."""

import json

import openai
import pytest
from chat_templates import HARMONY
from tiny_models import VOCAB, write_tiny_model
from tokenizers import Tokenizer

from stretto.deploy import launch

MARKUP = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
ENDS = ["<|return|>", "<|call|>"]
K = {"properties": {"k": {"const": True}}, "required": ["k"], "additionalProperties": False}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The config lists only `<|return|>` as EOS."""
    folder = write_tiny_model(tmp_path_factory.mktemp("harmony"), "qwen3", eos_token_id=VOCAB)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(ENDS + MARKUP)
    tokenizer.save(str(folder / "tokenizer.json"))
    with launch(folder, device="cpu", served_model_name="m", chat_template=HARMONY) as sdk:
        url = sdk.server_info()["url"]
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            yield client, tokenizer


def ask(served, end, **fields):
    """Return the reply and the names of its tokens. The model thinks, and ends with `end`."""
    client, tokenizer = served
    bias = dict.fromkeys(MARKUP, 100) | {"<|constrain|>": 0, "analysis": 90, end: 200}
    reply = client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": "Hi"}],
        temperature=0,
        max_tokens=200,
        logit_bias={tokenizer.token_to_id(token): value for token, value in bias.items()},
        extra_body={"return_token_ids": True},
        **fields,
    )
    return reply.choices[0], list(map(tokenizer.id_to_token, reply.choices[0].token_ids))


def test_structured_output_follows_the_thinking(served):
    schema = {"type": "json_schema", "json_schema": {"name": "k", "schema": K | {"type": "object"}}}
    choice, tokens = ask(served, "<|return|>", response_format=schema)
    assert tokens[:5] == ["<|channel|>", "analysis", "<|message|>", "<|end|>", "<|start|>"]
    assert (json.loads(choice.message.content), choice.finish_reason) == ({"k": True}, "stop")
    assert tokens[-1] == "<|return|>"


def test_a_call_ends_the_reply(served):
    tools = [{"type": "function", "function": {"name": "f", "parameters": K}}]
    choice, tokens = ask(served, "<|call|>", tools=tools, tool_choice="required")
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"k": True})
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    assert ("<|end|>" in tokens, tokens[-1]) == (True, "<|call|>")
