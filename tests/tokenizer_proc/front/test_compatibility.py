"""What the clients of OpenAI, vLLM and SGLang send, and what they expect to find in a reply."""

import json

import openai
import pytest
import transformers
from http_calls import CHAT, COMPLETIONS, GENERATE, HELLO, http, parse_events, post, refusal
from tiny_models import EOS, smollm2_folder

from stretto.client import Client
from stretto.protocol.errors import StartError
from stretto.protocol.sequences import Delta, Deltas, Finish, Segment, Submit

STOP = Finish("stop", EOS)
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("first", "second")]
CALLING = [Segment("tool_call", "{}", 0, "first")]
PAGE = {"Origin": "https://page.example"}
PREFLIGHT = PAGE | {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type",
}


def answered(front, function, *args, **kwargs):
    """Make a call whose every choice gets the text "Hi" in two tokens."""
    pending = front.call(function, *args, **kwargs)
    sequences = front.expect(Submit).sequences
    front.send(Deltas([Delta(each.id, [5, EOS], "Hi", finish=STOP) for each in sequences]))
    return pending.result(20)


def answered_post(front, path, headers=None, **body):
    return answered(front, http.post, front.url + path, json=body, headers=headers)


def test_turns_that_share_a_request_id_get_distinct_call_ids(front):
    body, ids = {"messages": HELLO, "tools": TOOLS}, set()
    for _ in range(2):
        pending = front.call(http.post, front.url + CHAT, json=body, headers={"X-Request-Id": "a"})
        (sequence,) = front.expect(Submit).sequences
        front.send(Deltas([Delta(sequence.id, [5], segments=CALLING, finish=STOP)]))
        ids.add(pending.result(20).json()["choices"][0]["message"]["tool_calls"][0]["id"])
    assert len(ids) == 2


def test_a_call_keeps_its_one_id_through_a_crash(start_front):
    front = start_front()
    body = {"messages": HELLO, "tools": TOOLS, "stream": True}
    request = http.build_request("POST", front.url + CHAT, json=body)
    pending = front.call(http.send, request, stream=True)
    (sequence,) = front.expect(Submit).sequences
    front.send(Deltas([Delta(sequence.id, [5], segments=[Segment("tool_call", "{", 0, "first")])]))
    response = pending.result(20)
    front.replace_scheduler()
    (resumed,) = front.expect(Submit).sequences
    rest = [Segment("tool_call", "}", 0), Segment("tool_call", "{}", 1, "first")]
    front.send(Deltas([Delta(resumed.id, [6], segments=rest, finish=STOP)]))
    deltas = [event["choices"][0]["delta"] for event in parse_events(response.read().decode())]
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert [(call["index"], "id" in call) for call in calls] == [(0, True), (0, False), (1, True)]
    assert calls[0]["id"] != calls[2]["id"]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_grammar_and_leave_the_prompt(front, mode):
    def choice(tools):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}

    body = {"messages": HELLO, "tools": TOOLS}
    (free,) = front.submitted(CHAT, **body)
    (narrowed,) = front.submitted(CHAT, **body, tool_choice=choice(TOOLS[1:]))
    assert narrowed.prompt_ids.tolist() == free.prompt_ids.tolist()
    assert "second" in narrowed.constraint.text and '\\"first' not in narrowed.constraint.text
    assert ("triggered_tags" in narrowed.constraint.text) == (mode == "auto")
    other = [{"type": "function", "function": {"name": "third"}}]
    assert "'third'" in refusal(front.url, CHAT, **body, tool_choice=choice(other))["message"]


def test_a_refusal_is_the_assistants_text(front):
    forms = [
        {"content": "No."},
        {"content": [{"type": "refusal", "refusal": "No."}]},
        {"content": None, "refusal": "No."},
    ]
    chats = ([*HELLO, {"role": "assistant", **form}, *HELLO] for form in forms)
    first, *others = (post(front.url, "/tokenize", messages=chat)["tokens"] for chat in chats)
    assert others == [first, first]


def test_a_json_schema_format_without_a_schema_is_any_object(front):
    wanted = {"type": "json_schema", "json_schema": {"name": "anything"}}
    (sequence,) = front.submitted(CHAT, messages=HELLO, response_format=wanted)
    assert json.loads(sequence.constraint.text) == {"type": "object"}


def test_a_role_is_served_if_the_template_writes_it(start_front, encoder):
    template = """{% for m in messages if m.role in ("user", "observation") %}
{{ m.role }}: {{ m.content }};{% endfor %}"""
    front = start_front(chat_template=template)
    (sequence,) = front.submitted(CHAT, messages=[*HELLO, {"role": "observation", "content": "A"}])
    assert sequence.prompt_ids.tolist() == encoder.encode("user: Hello;observation: A;", "")
    error = refusal(front.url, CHAT, messages=[*HELLO, {"role": "king", "content": "A"}])
    assert "'king'" in error["message"]


def test_chat_echo_repeats_the_assistants_last_message(front):
    started = [*HELLO, {"role": "assistant", "content": "Oh, "}]
    body = {"messages": started, "echo": True, "continue_final_message": True}
    whole = answered_post(front, CHAT, **body).json()
    assert whole["choices"][0]["message"]["content"] == "Oh, Hi"
    events = parse_events(answered_post(front, CHAT, **body, stream=True).text)
    assert [event["choices"][0]["delta"]["content"] for event in events] == ["Oh, ", "Hi"]
    unechoed = answered_post(front, CHAT, messages=HELLO, echo=True).json()
    assert unechoed["choices"][0]["message"]["content"] == "Hi"
    with Client(front.endpoint) as sdk:
        assert answered(front, sdk.chat, body.pop("messages"), **body).text == "Oh, Hi"


def test_what_was_not_asked_for_is_null(front):
    with openai.OpenAI(base_url=front.url + "/v1", api_key="none", max_retries=0) as client:
        (choice,) = answered(front, client.completions.create, model="m", prompt="a").choices
        assert choice.prompt_logprobs is choice.prompt_token_ids is choice.token_ids is None
        chat = answered(front, client.chat.completions.create, model="m", messages=HELLO)
        assert chat.prompt_logprobs is chat.prompt_token_ids is chat.choices[0].token_ids is None


def test_a_chat_streams_first_chunk_has_the_prompt_and_counts_no_token(front):
    def stream(**options):
        body = {"messages": HELLO, "stream": True, "return_token_ids": True}
        return parse_events(answered_post(front, CHAT, **body, stream_options=options).text)

    role, text, last = stream(include_usage=True, continuous_usage_stats=True)
    assert role["prompt_token_ids"] == post(front.url, "/tokenize", messages=HELLO)["tokens"]
    assert "prompt_token_ids" not in text
    assert [event["usage"]["completion_tokens"] for event in (role, text, last)] == [0, 2, 2]
    assert role["usage"]["total_tokens"] == len(role["prompt_token_ids"])
    unasked = stream(include_usage=False, continuous_usage_stats=True)
    assert ["usage" in event for event in unasked] == [False, False]


@pytest.mark.parametrize("spaces", [False, True])
def test_spaces_between_special_tokens_is_never_an_error(front, spaces):
    option = {"spaces_between_special_tokens": spaces}
    response = answered_post(front, GENERATE, text="a", sampling_params=option)
    named = "sampling_params.spaces_between_special_tokens" if spaces else None
    assert (response.status_code, response.headers.get("X-Stretto-Ignored")) == (200, named)
    with Client(front.endpoint) as sdk:
        assert answered(front, sdk.generate, "a", **option).text == "Hi"


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_tokenizing_and_detokenizing_as_sglang_does(front, prefix):
    reference = transformers.AutoTokenizer.from_pretrained(smollm2_folder())
    texts = ["Snow<|im_end|>", "", "a b c"]
    batch = reference(texts)["input_ids"]
    reply = post(front.url, prefix + "/tokenize", prompt=texts)
    assert (reply["tokens"], reply["count"]) == (batch, list(map(len, batch)))

    def detokenized(tokens, **options):
        reply = post(front.url, prefix + "/detokenize", tokens=tokens, **options)
        return reply["prompt"], reply["text"]

    assert detokenized(batch) == (texts, ["Snow", "", "a b c"])
    assert detokenized(batch[0], skip_special_tokens=True) == ("Snow", "Snow")
    assert detokenized(batch[0], skip_special_tokens=False) == (texts[0], texts[0])
    assert detokenized([]) == ("", "")
    assert "mixes" in refusal(front.url, "/detokenize", tokens=[1, [2]])["message"]


def test_sagemakers_routes(start_front):
    front, key = start_front(api_key="secret"), {"Authorization": "Bearer secret"}
    assert http.get(front.url + "/ping").status_code == 200
    assert http.post(front.url + "/ping").status_code == 200
    refusal(front.url, "/invocations", 401, prompt="a")
    chat = answered_post(front, "/invocations", key, messages=HELLO).json()
    assert chat["choices"][0]["message"]["content"] == "Hi"
    events = parse_events(answered_post(front, "/invocations", key, prompt="a", stream=True).text)
    assert events[0]["choices"][0]["text"] == "Hi"


def test_every_served_name_is_listed_and_taken(start_front):
    front = start_front(served_model_alias=("other",))
    assert [card["id"] for card in http.get(front.url + "/v1/models").json()["data"]] == [
        "m",
        "other",
    ]
    assert http.get(front.url + "/v1/models/other").json()["id"] == "other"
    assert answered_post(front, COMPLETIONS, prompt="a", model="other").json()["model"] == "m"
    refusal(front.url, COMPLETIONS, 404, prompt="a", model="third")


def test_a_request_overrides_the_default_template_variables(start_front, encoder):
    defaults = {"enable_thinking": False, "tone": "dry"}
    template = "{{ enable_thinking }} {{ tone }}"
    front = start_front(chat_template=template, default_chat_template_kwargs=defaults)
    for fields, prompt in [
        ({}, "False dry"),
        ({"reasoning_effort": "low"}, "True dry"),
        ({"chat_template_kwargs": {"tone": "warm"}}, "False warm"),
    ]:
        tokens = post(front.url, "/tokenize", messages=HELLO, **fields)["tokens"]
        assert tokens == encoder.encode(prompt, "")
    with pytest.raises(StartError, match="can't set tools"):
        start_front(default_chat_template_kwargs={"tools": []})


def test_cors_is_off_by_default(front):
    for response in (
        http.options(front.url + CHAT, headers=PREFLIGHT),
        http.get(front.url + "/v1/models", headers=PAGE),
    ):
        assert "Access-Control-Allow-Origin" not in response.headers


def test_cors_lets_in_only_what_is_listed(start_front):
    listed = {"allowed_origins": [PAGE["Origin"]], "allowed_headers": ["Authorization"]}
    front = start_front(api_key="secret", allowed_methods=["POST"], **listed)
    preflight = http.options(front.url + CHAT, headers=PREFLIGHT)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,content-type"
    key = {"Authorization": "Bearer secret"}
    stream = answered_post(front, CHAT, PAGE | key, messages=HELLO, stream=True)
    keyless = http.post(front.url + CHAT, headers=PAGE)
    for response, status in ((preflight, 200), (stream, 200), (keyless, 401)):
        assert response.status_code == status
        assert response.headers["Access-Control-Allow-Origin"] == PAGE["Origin"]
        assert "Access-Control-Allow-Credentials" not in response.headers

    stranger = {"Origin": "https://other.example"}
    for change in (stranger, *({name: "PUT"} for name in PREFLIGHT.keys() - PAGE.keys())):
        assert http.options(front.url + CHAT, headers=PREFLIGHT | change).status_code == 400
    listing = http.get(front.url + "/v1/models", headers=stranger | key)
    assert "Access-Control-Allow-Origin" not in listing.headers


def test_a_model_that_may_call_tools_is_told_the_format_of_its_answer(start_front):
    front = start_front(show_response_schema=True)
    body = {"messages": HELLO, "json_schema": {"type": "boolean"}}
    assert 'schema:\n{"type":"boolean"}' in front.prompt(CHAT, **body, tools=TOOLS)
    assert "boolean" not in front.prompt(CHAT, **body)
