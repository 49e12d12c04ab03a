"""What a request may say, at either door. `bodies.parse` has already taken out the nulls.

Bounds that don't depend on the model are here. They also keep the sampler's float32 finite.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ....protocol.options import MAX_LOGPROB_TOKEN_IDS, MAX_STOP_TOKEN_IDS, LogprobsMode
from ..prepare.tools import Tool, ToolChoice

MAX_PROMPTS = 8192

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Phrase = Annotated[str, Meta(min_length=1, max_length=1024)]
RequestId = Annotated[str, Meta(pattern="^[!-~]+$(?!\n)", max_length=256)]  # safe in logs, headers
ScoredIds = Annotated[list[int], Meta(max_length=MAX_LOGPROB_TOKEN_IDS)]
Json = dict[str, Any] | str  # a document, or its text


class NamedSchema(Struct, kw_only=True):
    schema: dict[str, Any] | bool
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is enforced either way


class ResponseFormat(Struct, kw_only=True):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    # A structural tag, in its newer form and in its older one:
    format: dict[str, Any] | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None
    at_least_one: bool | None = None


class StructuredOutputs(Struct, kw_only=True, forbid_unknown_fields=True):
    json: Json | bool | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Json | None = None
    disable_any_whitespace: bool = False
    unenforceable: Literal["refuse", "validate"] = "refuse"


class ConstraintFields(Struct, kw_only=True):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Json | bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    ebnf: str | None = None
    structural_tag: Json | None = None
    disable_any_whitespace: bool = False
    unenforceable: Literal["refuse", "validate"] = "refuse"


class SamplingFields(ConstraintFields, kw_only=True):
    """A sampling option that is None takes the model's default."""

    n: Annotated[int, Meta(ge=1, le=1024)] = 1
    max_tokens: Count | None = None
    min_tokens: Count = 0
    seed: Seed | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=1000)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-1e9, le=1e9)]] = {}
    allowed_token_ids: Annotated[list[int], Meta(min_length=1)] | None = None
    bad_words: Annotated[list[Phrase], Meta(max_length=1024)] = []
    ignore_eos: bool = False
    stop: Phrase | Annotated[list[Phrase], Meta(max_length=128)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_TOKEN_IDS)] = []
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False  # SGLang's name for the same
    skip_special_tokens: bool = True

    def spelling(self, option: str) -> str:
        """The option's name on this request's route."""
        return self.__struct_encode_fields__[self.__struct_fields__.index(option)]


class StreamOptions(Struct, kw_only=True):
    include_usage: bool = False
    continuous_usage_stats: bool = False


Priority = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
Salt = Annotated[str, Meta(max_length=1024)]
Observers = Annotated[list[str], Meta(max_length=64)]


class OpenAIRequest(SamplingFields, kw_only=True):
    model: str | None = None
    request_id: RequestId | None = None
    rid: RequestId | None = None  # SGLang's name for the same
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_completion_tokens: Count | None = None  # wins over max_tokens
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    priority: Priority = 0
    cache_salt: Salt = ""
    observers: Observers = []
    logprobs_mode: LogprobsMode = "masked"
    prompt_logprobs: Count | None = None
    logprob_token_ids: ScoredIds = []
    use_beam_search: bool = False
    length_penalty: Annotated[float, Meta(ge=-16, le=16)] = 1.0
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class CompletionRequest(OpenAIRequest, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: Count | None = None
    add_special_tokens: bool = True


class TextPart(Struct, kw_only=True):
    type: str
    text: str | None = None


class CalledFunction(Struct, kw_only=True):
    name: str
    arguments: Json = "{}"


class PastToolCall(Struct, kw_only=True):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Struct, kw_only=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[PastToolCall] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class ChatRequest(OpenAIRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=65536)]
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    documents: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None  # unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool = False
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: Count | None = None


class SamplingParams(SamplingFields, kw_only=True, forbid_unknown_fields=True):
    """The same options under SGLang's names."""

    max_tokens: Count | None = field(default=None, name="max_new_tokens")
    min_tokens: Count = field(default=0, name="min_new_tokens")
    seed: Seed | None = field(default=None, name="sampling_seed")
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None


LogprobFormat = Literal["sglang", "vllm", "both"]
StartLen = Annotated[int, Meta(ge=-1, le=2**31 - 1)]


class NativeLogprobs(Struct, kw_only=True):
    """How one prompt of /generate asks for logprobs. The SDK takes these too."""

    return_logprob: bool = False
    logprob_start_len: StartLen = -1
    top_logprobs_num: Count = 0
    token_ids_logprob: ScoredIds = []
    return_text_in_logprobs: bool = False
    logprob_format: LogprobFormat = "sglang"


class GenerateRequest(Struct, kw_only=True):
    """SGLang's /generate. In a batch, a list gives one value for each prompt."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: SamplingParams | list[SamplingParams] = field(default_factory=SamplingParams)
    rid: RequestId | list[RequestId] | None = None
    return_logprob: bool | list[bool] = False
    logprob_start_len: StartLen | list[StartLen] = -1
    top_logprobs_num: Count | list[Count] = 0
    token_ids_logprob: list[int | ScoredIds | None] = []
    return_text_in_logprobs: bool = False
    logprob_format: LogprobFormat = "sglang"
    logprobs_mode: LogprobsMode = "tempered"
    stream: bool = False
    incremental_streaming_output: bool = False
    model: str | None = None
    priority: Priority = 0
    cache_salt: Salt = ""
    observers: Observers = []


class TokenizeRequest(ChatRequest, kw_only=True):
    """A prompt, or a whole chat request, whose prompt is then exactly what chat would use."""

    prompt: str | None = None
    messages: list[ChatMessage] = []
    add_special_tokens: bool | None = None  # type: ignore[assignment]  # by default, for a prompt
    return_token_strs: bool = False


class DetokenizeRequest(Struct, kw_only=True):
    model: str | None = None
    tokens: Annotated[list[int], Meta(max_length=2**20)]


class CompileRequest(ConstraintFields, kw_only=True):
    samples: Annotated[list[str], Meta(max_length=4096)] = []


class AbortRequest(Struct, kw_only=True):
    rid: str = ""
    abort_all: bool = False


class UpdateWeightsRequest(Struct, kw_only=True):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    weight_version: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    # SGLang's other fields, with the values that describe what is done here:
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: Literal[False] = False
    is_async: Literal[False] = False
    keep_pause: Literal[False] = False
    flush_cache: Literal[True] = True
