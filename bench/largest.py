"""The largest request of each kind that docs/api.md's limits allow, and some just beyond them.

    for kind in KINDS:
        request = make(kind, context=8192, vocab=49152, scale=0.1)
        post(url + request.path, data=request.body)

`scale` shrinks what makes a request large. The server needs the default --max-logprobs, and a chat
template. Without --allow-weight-transfer, --allow-weight-updates and --enable-lora, requests for
trainers may get a 404. Every request that samples is seeded.
"""

import json
from typing import NamedTuple

BODY_BYTES = 32 * 2**20 - 2**16  # with room for a body's other fields
VALUES = 7_900_000
GRAMMAR_BYTES = 4 * 2**20 - 2**10
LOGPROBS = 2**22
COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
TOKENS = "/inference/v1/generate"
HELLO = [{"role": "user", "content": "Hello"}]
SENTENCE = "Once upon a time there was a fox. "


class LargeRequest(NamedTuple):
    path: str
    body: bytes
    status: int = 200  # what it gets at full scale
    endless: bool = False  # the model would take hours over it on a CPU, so the client should leave


class Sizes(NamedTuple):
    context: int
    vocab: int
    scale: float

    def of(self, largest):
        return max(1, int(largest * self.scale))

    def text(self, chars, unit=SENTENCE):
        return unit * (self.of(chars) // len(unit) + 1)

    def ids(self, count):
        return [100 + i % 900 for i in range(count)]  # three digits each

    @property
    def alternatives(self):
        return {"logprob_token_ids": self.ids(256)}

    @property
    def phrases(self):
        stops = [f"{i:04}" * 256 for i in range(128)]
        return {"stop": stops, "bad_words": ["the end of it " * 50] * 1024}


KINDS = {}


def make(kind, context, vocab, scale=1.0):
    return KINDS[kind](Sizes(context, vocab, scale))


def kind(maker):
    KINDS[maker.__name__] = maker
    return maker


def request(path, status=200, endless=False, **fields):
    if path in (COMPLETIONS, CHAT):
        fields = {"max_tokens": 1, "seed": 0} | fields
    return LargeRequest(path, json.dumps(fields, separators=(",", ":")).encode(), status, endless)


def generate(params, count, **fields):
    defaults = {"max_new_tokens": 1, "sampling_seed": 0}
    params = defaults | params if isinstance(params, dict) else [defaults | p for p in params]
    return request(GENERATE, text=["Hi"] * count, sampling_params=params, **fields)


def truncated_chat(**fields):
    return request(CHAT, truncate_prompt_tokens=64, **{"messages": HELLO} | fields)


@kind
def truncated_text(size):
    return request(COMPLETIONS, prompt=size.text(BODY_BYTES), truncate_prompt_tokens=64)


@kind
def refused_spaces(size):
    return request(COMPLETIONS, 400, prompt=size.text(BODY_BYTES, " "))


@kind
def text_batch(size):
    prompt = SENTENCE * (min(4000, size.context * 3) // len(SENTENCE))
    return request(COMPLETIONS, endless=True, prompt=[f"{i}{prompt}" for i in range(size.of(8192))])


@kind
def token_batch(size):
    ids = size.ids(min(VALUES // 8192, size.context - 2))
    return request(COMPLETIONS, endless=True, prompt=[[i, *ids] for i in range(size.of(8192))], n=2)


@kind
def choices(size):
    return request(COMPLETIONS, prompt=["Hi"] * 16, n=size.of(1024), temperature=0)


@kind
def echoed_choices(size):
    prompt = size.ids(min(size.context, 65000) - 1)
    return request(COMPLETIONS, prompt=prompt, n=size.of(1024), echo=True, return_token_ids=True)


@kind
def logit_bias(size):
    n = min(1024, 2**28 // (14 * size.vocab))
    bias = dict.fromkeys(range(size.vocab), 0.5)
    return request(COMPLETIONS, prompt="Hi", logit_bias=bias, n=size.of(n))


@kind
def logit_bias_for_each_prompt(size):
    count = size.of(BODY_BYTES // (11 * size.vocab))
    return generate([{"logit_bias": dict.fromkeys(range(size.vocab), 1)}] * count, count)


@kind
def allowed_token_ids(size):
    n = min(1024, 2**28 // (5 * size.vocab))
    return request(COMPLETIONS, prompt="Hi", allowed_token_ids=[*range(size.vocab)], n=size.of(n))


@kind
def repeated_token_ids(size):
    return request(COMPLETIONS, prompt="Hi", allowed_token_ids=size.ids(size.of(VALUES)))


@kind
def stops_and_bad_words(size):
    return generate(size.phrases | {"stop_token_ids": size.ids(128)}, size.of(2000))


@kind
def schema(size):
    wanted = {"type": "boolean", "description": "x" * GRAMMAR_BYTES}
    return request(COMPLETIONS, prompt="Hi", json_schema=wanted, n=size.of(63))


@kind
def regex_for_each_prompt(size):
    count = size.of(8192)
    return generate([{"regex": f"a{i}"} for i in range(count)], count, endless=True)


@kind
def options_for_each_prompt(size):
    params = {"stop": [f"<{i}>" for i in range(128)], "stop_token_ids": size.ids(128)}
    logprobs = {"return_logprob": True, "top_logprobs_num": 64}
    ids = [size.ids(256 - i % 2) for i in range(size.of(8192))]
    return generate([params] * len(ids), len(ids), endless=True, token_ids_logprob=ids, **logprobs)


@kind
def refused_schema(size):
    return request(COMPLETIONS, 400, prompt="Hi", json_schema={"enum": [1.5] * size.of(VALUES)})


@kind
def grammar_samples(size):
    return request("/grammar/compile", regex="a+", samples=["b" * 64] * size.of(4096))


@kind
def prompt_logprobs(size):
    prompt = size.ids(size.of(min(size.context - 1, LOGPROBS // 321)))
    return request(COMPLETIONS, prompt=prompt, prompt_logprobs=64, **size.alternatives)


@kind
def refused_prompt_logprobs(size):
    """It is served if the context is too short for it to pass the limit."""
    prompt = size.ids(size.of(size.context - 1))
    status = 400 if size.context * 321 > LOGPROBS else 200
    return request(COMPLETIONS, status, prompt=prompt, prompt_logprobs=64, **size.alternatives)


@kind
def output_logprobs(size):
    fields = {"n": 32, "max_tokens": size.of(512), "ignore_eos": True, **size.alternatives}
    return request(CHAT, messages=HELLO, logprobs=True, top_logprobs=64, **fields)


@kind
def cumulative_stream(size):
    params = {"n": 8, "max_new_tokens": size.of(128), "ignore_eos": True}
    logprobs = {"return_logprob": True, "top_logprobs_num": 64, "token_ids_logprob": size.ids(256)}
    return generate(params, 1, stream=True, logprob_format="both", **logprobs)


@kind
def beams(size):
    fields = {"n": 32, "max_tokens": size.of(LOGPROBS // (32 * 321)), "ignore_eos": True}
    fields |= {"use_beam_search": True, "logprobs": 64, **size.alternatives}
    return request(COMPLETIONS, prompt="Hi", **fields)


@kind
def messages(size):
    return truncated_chat(messages=[{"role": "user", "content": "x" * 450}] * size.of(65536))


@kind
def refused_tool_messages(size):
    message = {"role": "tool", "tool_call_id": "1", "content": SENTENCE * 12}
    return request(CHAT, 400, messages=[message] * size.of(65536))


@kind
def content_parts(size):
    parts = [{"type": "text", "text": "Hello"}] * size.of(499_000)
    return truncated_chat(messages=[{"role": "user", "content": parts}])


@kind
def tools(size):
    functions = ({"name": f"f{i}", "description": SENTENCE} for i in range(size.of(249_000)))
    return truncated_chat(tools=[{"type": "function", "function": f} for f in functions])


@kind
def tool_parameters(size):
    parameters = {"properties": {"x": {"enum": [1.5] * size.of(VALUES)}}}
    return truncated_chat(tools=[{"function": {"name": "f", "parameters": parameters}}])


@kind
def tool_calls(size):
    calls = [{"function": {"name": "f", "arguments": "{}"}}] * size.of(249_000)
    return truncated_chat(messages=[{"role": "assistant", "tool_calls": calls}, *HELLO])


@kind
def tool_call_arguments(size):
    call = {"function": {"name": "f", "arguments": f"[{size.text(BODY_BYTES, '[],')}0]"}}
    return truncated_chat(messages=[{"role": "assistant", "tool_calls": [call]}, *HELLO])


@kind
def template_variables(size):
    documents = [{"text": "Hello"}] * size.of(400_000)
    variables = dict.fromkeys(map(str, range(size.of(1_900_000))), 1)
    return truncated_chat(documents=documents, chat_template_kwargs=variables)


@kind
def ignored_field(size):
    return request(COMPLETIONS, prompt="Hi", user=[10**4000] * size.of(8000))


@kind
def response_metadata(size):
    metadata = dict.fromkeys(map(str, range(size.of(2_600_000))), "")
    fields = {"input": "Hi", "max_output_tokens": 1, "seed": 0, "stream": True}
    return request("/v1/responses", metadata=metadata, **fields)


@kind
def refused_response_items(size):
    item = {"type": "function_call_output", "call_id": "1", "output": "Hello"}
    return request("/v1/responses", 400, input=[item] * size.of(499_000))


@kind
def stored_response(size):
    items = [{"role": "user", "content": SENTENCE}] * size.of(20_000)
    fields = {"max_output_tokens": 1, "seed": 0, "truncation": "auto", "store": True}
    return request(
        "/v1/responses", input=items, metadata={"a": size.text(BODY_BYTES - 2**21)}, **fields
    )


@kind
def refused_namespace(size):
    members = [{"type": "custom", "name": f"f{i}"} for i in range(size.of(499_000))]
    tools = [{"type": "namespace", "name": "a", "tools": members}]
    return request("/v1/responses", 400, input="Hi", tools=tools)


@kind
def refused_message_blocks(size):
    result = {"type": "tool_result", "tool_use_id": "1", "content": "Hello"}
    messages = [{"role": "user", "content": [result] * size.of(490_000)}]
    return request("/v1/messages", 400, messages=messages)


@kind
def tolerated_fields(size):
    fields = dict.fromkeys(map(str, range(size.of(2_600_000))), 1)
    return request("/v1/messages", messages=HELLO, max_tokens=1, seed=0, **fields)


@kind
def chat_echo(size):
    said = {"role": "assistant", "content": size.text(2**24 - 100)}
    return truncated_chat(messages=[*HELLO, said], echo=True)


@kind
def tokenize_batch(size):
    return request("/tokenize", prompt=[SENTENCE * 12] * size.of(8192), return_token_strs=True)


@kind
def tokenize(size):
    return request("/tokenize", prompt=" the" * size.of(2**20), return_token_strs=True)


@kind
def refused_tokenize(size):
    return request("/tokenize", 400, prompt=size.text(BODY_BYTES))


@kind
def detokenize(size):
    return request("/detokenize", tokens=size.ids(size.of(2**20)))


@kind
def tokens_in_and_out(size):
    params = {"n": size.of(1024), "max_tokens": 1, "seed": 0, "logprobs": 64, **size.alternatives}
    ids = size.ids(min(size.context, 65000) - 1)
    return request(TOKENS, token_ids=ids, sampling_params=params)


@kind
def refused_token_ids(size):
    return request(TOKENS, 400, token_ids=size.ids(size.of(VALUES)))


@kind
def sampling_masks(size):
    params = {"n": 32, "max_tokens": size.of(64), "seed": 0, "ignore_eos": True}
    params |= {"top_k": size.vocab - 1, "return_sampling_mask": True}
    return request(TOKENS, token_ids=[100], sampling_params=params)


@kind
def slime_sampling_masks(size):
    params = {"n": 32, "max_new_tokens": size.of(64), "ignore_eos": True, "top_p": 0.999}
    return generate(params | {"custom_params": {"return_top_p_token_ids": True}}, 1)


def tensors(size, dtypes_field):
    count = size.of(2**17)
    names = [f"{i}.".ljust(180, "x") for i in range(count)]
    return {"names": names, dtypes_field: ["bfloat16"] * count, "shapes": [[2] * 8] * count}


@kind
def distributed_weights(size):
    """Like the next, it is read in full and then refused, since no trainer has a group."""
    return request("/update_weights_from_distributed", 409, **tensors(size, "dtypes"))


@kind
def engine_weights(size):
    return request("/update_weights", 409, update_info=tensors(size, "dtype_names"))


@kind
def refused_shapes(size):
    fields = {"names": ["a"], "dtypes": ["bfloat16"], "shapes": [[1]] * size.of(490_000)}
    return request("/update_weights_from_distributed", 400, **fields)


@kind
def refused_engine_metadata(size):
    metadata = [["a", "bfloat16", [1]]] * size.of(240_000)
    return request("/init_weight_transfer_engine", 400, init_info={"metadata": metadata})


@kind
def refused_memory_tags(size):
    return request("/release_memory_occupation", 400, tags=["weights"] * size.of(3_000_000))


@kind
def refused_adapter_path(size):
    return request("/v1/load_lora_adapter", 400, lora_name="a", lora_path=size.text(BODY_BYTES))


@kind
def unknown_adapter(size):
    return request("/v1/unload_lora_adapter", 404, lora_name="a", user=[1] * size.of(VALUES))
