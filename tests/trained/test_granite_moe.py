"""ibm-granite/granite-3.1-1b-a400m-instruct: a small trained mixture of experts."""

import pytest
import transformers
from http_calls import CHAT, post
from reference import greedy, load_reference
from servers import serving

pytestmark = [pytest.mark.trained, pytest.mark.timeout(900)]

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a list."]


def test_greedy_tokens_are_those_of_transformers():
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    options = {"max_tokens": 40, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    with serving(MODEL, "--device=cpu", "--grammar-backend=none") as server:
        replies = [post(server.url, CHAT, messages=chat, **options) for chat in chats]
    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(MODEL), load_reference(MODEL)
    for chat, reply in zip(chats, replies, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert reply["prompt_token_ids"] == prompt
        assert reply["choices"][0]["token_ids"] == greedy(reference, prompt, 40)
