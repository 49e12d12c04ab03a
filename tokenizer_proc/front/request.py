"""The internal request. Every API translates its own body into a `GenerationRequest`.

An API checks the types and ranges of its fields. `prepare/` applies the defaults, and checks
whatever depends on the model or on the server's settings.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from ...protocol.errors import RequestError
from ...protocol.options import Constraint, LogprobOptions, LogprobsModeName, TextOptions

Prompt: TypeAlias = str | list[int]  # text or token ids


# Chat templates expect tools in OpenAI's shape, so that is the internal shape too.
class Function(Struct, frozen=True, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, frozen=True):
    function: Function
    type: Literal["function"] = "function"


class NamedTool(Struct, frozen=True):
    function: Function
    type: Literal["function"] = "function"


ToolChoice: TypeAlias = Literal["none", "auto", "required"] | NamedTool


class InputGrammar(Struct, frozen=True):
    """What the text of a function's only argument, `input`, must match."""

    syntax: Literal["lark", "regex"]
    definition: str


class ConversationToolCall(Struct):
    """A call that the assistant made in an earlier turn."""

    id: str | None
    name: str
    arguments: dict[str, Any] | str  # a JSON object, or its text


class ImageSource(Struct, frozen=True):
    """One distinct image of a request."""

    key: bytes  # a digest of the next two
    url: str  # a data, http, https or file URL
    salt: str
    name: str  # for errors, such as "Image 2 of `messages`"
    field: str

    @property
    def is_inline(self) -> bool:
        return self.url[:5].lower() == "data:"

    def refusal(self, problem: str) -> RequestError:
        return RequestError(f"{self.name} {problem}", self.field)


class ImageLayout(Struct, frozen=True):
    """What a prompt needs to know of its image's `Pixels`."""

    digest: bytes
    tokens: int
    grid: tuple[int, int]


class ImagesNeeded(Exception):
    """Raised by a body's reader. It is run again once these have been processed."""

    def __init__(self, sources: list[ImageSource]) -> None:
        self.sources = sources


class ImagePart(Struct):
    url: str  # a data, http, https or file URL
    kind: str = "image"  # the API's name for such a part
    layout: ImageLayout | None = None  # set once it has been processed


class ConversationMessage(Struct):
    role: str  # system, developer, user, assistant, tool, or one of the template's own
    parts: list[str | ImagePart] = []  # of its content
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[ConversationToolCall] = []
    tool_call_id: str | None = None  # the call that a tool message answers


class Conversation(Struct, kw_only=True):
    """Everything that the chat template turns into one prompt."""

    messages: list[ConversationMessage]
    adapt_roles: bool = False  # merge or recast the messages that the template wouldn't take
    tools: list[Tool] | None = None
    input_grammars: dict[str, InputGrammar] = {}  # by the name of a strict tool
    tool_choice: ToolChoice | None = None
    allowed_tools: list[str] | None = None  # all tools are shown, but a grammar allows only these
    parallel_tool_calls: bool = True
    validate_arguments: bool = False  # check at the end what a tool's grammar can't enforce
    shows_schema: bool = False  # beside tools, tell the model the schema of its final answer
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def images(self) -> list[ImagePart]:
        return [p for each in self.messages for p in each.parts if isinstance(p, ImagePart)]


class SamplingOptions(Struct, kw_only=True):
    """Sampling and stopping, as the caller asked for them. None means the default."""

    model_defaults: bool = True  # those of its generation_config.json, rather than neutral ones
    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    seed: int | None = None  # None and -1 both mean a random seed
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] = []
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    thinking_token_budget: int | None = None  # None sets no limit
    complete_within_budget: bool | None = None


class LogprobRequest(Struct, frozen=True):
    options: LogprobOptions = LogprobOptions()  # what the engine computes
    rendering: TextOptions = TextOptions()  # how the detokenizer writes it; logprob fields only
    mode: LogprobsModeName | None = None  # the caller's choice; `options` has the API's default

    @property
    def wanted(self) -> bool:
        return self.options.top is not None or self.options.prompt_start is not None


class RoutedExpertsRequest(Struct, frozen=True):
    start: int = 0  # the first position to return
    required: bool = True  # if not, they are returned only if the server keeps them


class FieldNames(Struct, frozen=True, kw_only=True):
    """What the caller calls the options whose names differ between APIs, for use in errors."""

    input: str = "prompt"
    max_tokens: str = "max_tokens"
    min_tokens: str = "min_tokens"
    top_logprobs: str = "top_logprobs"
    prompt_logprobs: str = "prompt_logprobs"
    logprob_token_ids: str = "logprob_token_ids"
    thinking_token_budget: str = "thinking_token_budget"
    routed_experts_start: str = "routed_experts_start_len"


class GenerationRequest(Struct, kw_only=True):
    """A conversation, or prompts that share their options. Each prompt gets `n` choices."""

    request_id: str
    model: str | None  # as the caller named it, since it may be an adapter
    lora_path: Any = None  # SGLang's field for an adapter's name
    input: list[Prompt] | Conversation
    image_data: list[ImagePart] = []  # for the placeholders in its one prompt
    field_names: FieldNames
    prompt_index: int | None = None  # if its one prompt is among several with their own options
    add_special_tokens: bool = False
    truncate_prompt_tokens: int | None = None  # -1 keeps as many as leave room for `max_tokens`
    truncation_side: Literal["left", "right"] = "left"
    truncate_messages: bool = False  # drop a conversation's oldest until it fits

    sampling: SamplingOptions
    default_max_tokens: int | None = None  # the API's own default; None takes the model's
    clamp_max_tokens: bool = False  # cut a limit that doesn't fit, rather than refuse it
    constraint: Constraint | None = None
    pools: bool = False  # it wants each prompt's vector, and no text
    use_beam_search: bool = False
    length_penalty: float = 1.0

    stream: bool = False
    echo: bool = False
    logprobs: LogprobRequest = LogprobRequest()
    observers: list[str] = []
    routed_experts: RoutedExpertsRequest | None = None
    sampling_mask_field: str = ""  # the caller's field that asks for sampling masks
    sampling_mask_if_filtered: bool = False  # they aren't asked for, and come where they can

    priority: int = 0
    cache_salt: str = ""

    def images(self) -> list[ImagePart]:
        return self.input.images() if isinstance(self.input, Conversation) else self.image_data

    @property
    def image_field(self) -> str:
        """The caller's field that has the images."""
        return self.field_names.input if isinstance(self.input, Conversation) else "image_data"


@contextlib.contextmanager
def naming_prompt(index: int | None) -> Iterator[None]:
    """Make a refusal name its prompt. `index` is None for a request's only one."""
    try:
        yield
    except RequestError as error:
        if index is None:
            raise
        raise RequestError.of(error.failure.of_prompt(index)) from None
