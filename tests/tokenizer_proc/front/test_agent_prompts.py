"""Every text of an agent's request reaches the prompt, in order, whatever the template takes.

To check real templates too, name a folder of `.jinja` files in STRETTO_TEST_TEMPLATES.
"""

import os
from pathlib import Path

import pytest
from agent_requests import CLAUDE_CODE_TEXTS, CODEX, CODEX_TEXTS, claude_code
from http_calls import CHAT, HELLO, MESSAGES, RESPONSES

EACH = "{% for m in messages %}CHECK({{ m.role }}){{ m.content }}{% endfor %}"
CHECKS = {
    "any": "",
    "system first": "{{ raise_exception('no') if m.role == 'system' and not loop.first }}",
    "system dropped": "{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}",
    "alternating": "{{ raise_exception('no') if m.role != loop.cycle('user', 'assistant') }}",
}
TEMPLATES = {name: EACH.replace("CHECK", check) for name, check in CHECKS.items()}
if folder := os.environ.get("STRETTO_TEST_TEMPLATES"):
    specials = "{% set bos_token, eos_token = '<s>', '</s>' %}"
    TEMPLATES |= {p.stem: specials + p.read_text() for p in sorted(Path(folder).glob("*.jinja"))}


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_text_is_lost_or_moved(start_front, name):
    front = start_front(chat_template=TEMPLATES[name])
    for path, body, texts in (
        (RESPONSES, CODEX, CODEX_TEXTS),
        (MESSAGES, claude_code(), CLAUDE_CODE_TEXTS),
    ):
        prompt = front.prompt(path, **body)
        places = [prompt.find(text) for text in texts]
        assert places[0] >= 0 and places == sorted(places), prompt
        assert "billing" not in prompt
        assert name != "any" or prompt.count("(system)") == 3


def test_beside_tools_the_schema_is_shown_only_if_asked_and_there_is_room(front, start_front):
    def prompt(words, front, **options):
        schema = {"enum": [f"word{i}" for i in range(words)]}
        answer = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        return front.prompt(CHAT, **body, response_format=answer, **options)

    body = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}]}
    showing, plain = start_front(show_response_schema=True), front.prompt(CHAT, **body)
    assert "word99" in prompt(100, showing)
    assert prompt(100, front) == prompt(2000, showing) == plain
    assert prompt(100, showing, max_tokens=7900) == plain
