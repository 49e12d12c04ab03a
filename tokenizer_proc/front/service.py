"""From a request struct to a running `Generation`. Every route and both doors come through here."""

import asyncio
import hashlib
import logging
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from ...protocol import VERSION
from ...protocol.credentials import Keys
from ...protocol.errors import Failure, RequestError
from ...protocol.logs import event
from ...protocol.mailbox import encode
from ...protocol.metrics import METRICS
from ...protocol.model import ModelInfo
from ...protocol.options import Constraint, TextOptions
from ...protocol.sequences import Answer, Load, Ping, Sequence
from ...protocol.weights import UpdateWeights, WeightsUpdated
from .api import logprobs
from .api.constraints import MAX_GRAMMAR_BYTES, constraint_of
from .api.fields import (
    ChatRequest,
    CompletionRequest,
    GenerateRequest,
    NativeLogprobs,
    OpenAIRequest,
    SamplingFields,
    UpdateWeightsRequest,
)
from .api.logprobs import Scoring
from .engine.client import EngineClient
from .engine.generation import Generation
from .prepare import beams
from .prepare.prompts import Prompt, PromptEncoder, split_prompts
from .prepare.sampling import SamplingRules

MAX_CHOICES = 16384  # over all of a request's prompts
MAX_SUBMIT_BYTES = 256 * 2**20  # each choice carries its own prompt and options
INLINE_BYTES = 8192  # of a request; a larger one is prepared on a thread

Value = TypeVar("Value")


class PreparedPrompt(NamedTuple):
    """A prompt's sequence, which is yet to be copied and seeded for each choice."""

    sequence: Sequence
    n: int
    seed: int | None


class NativePrompt(msgspec.Struct):
    """One prompt of /generate, with its share of the request."""

    prompt: Prompt
    options: SamplingFields
    logprobs: NativeLogprobs
    request_id: str


class Service:
    def __init__(
        self, engine: EngineClient, model: ModelInfo, encoder: PromptEncoder, keys: Keys
    ) -> None:
        self.keys = keys
        self.engine = engine
        self.model = model
        self.encoder = encoder
        self._engine_info = engine.directory.engine
        self.settings = self._engine_info.settings
        self.model_name = self.settings.served_model_name
        self.context = self.settings.max_model_len
        self._rules = SamplingRules(self._engine_info, model, encoder)
        seed = self.settings.seed
        self._seeds = random.Random(None if seed is None else f"{seed}/{engine.rank}")
        self._threads = ThreadPoolExecutor(4, "prepare")

    async def complete(
        self, request: CompletionRequest, request_id: str, native: NativeLogprobs | None = None
    ) -> Generation:
        """With `native`, logprobs come in /generate's shapes, as the SDK wants them."""
        return await self._start(request, lambda: self._completion(request, request_id, native))

    async def chat(
        self, request: ChatRequest, request_id: str, native: NativeLogprobs | None = None
    ) -> Generation:
        return await self._start(request, lambda: [self._chat(request, request_id, native)])

    async def generate(self, request: GenerateRequest, prompts: list[NativePrompt]) -> Generation:
        logprobs.check_switched_on(request)
        return await self._start(request, lambda: (self._native(request, one) for one in prompts))

    async def off_loop(self, size: int, work: Callable[[], Value]) -> Value:
        """Do work on `size` bytes of a request, without keeping other clients waiting."""
        if size <= INLINE_BYTES:
            return work()
        return await self.engine.loop.run_in_executor(self._threads, work)

    async def in_time(self, seconds: int, answer: Awaitable[Value]) -> Value:
        try:
            return await asyncio.wait_for(answer, seconds)
        except TimeoutError:
            raise RequestError(f"The engine gave no answer in {seconds} s.", status=503) from None

    async def load(self) -> dict[str, int]:
        """Summed over the replicas that are up."""
        loads = await self.in_time(10, self.engine.ask_each(Ping))
        names = [name for name in Load.__struct_fields__ if name not in Answer.__struct_fields__]
        return {name: sum(getattr(load, name) for load in loads) for name in names}

    async def update_weights(self, request: UpdateWeightsRequest) -> str:
        """Returns the new version, once every replica has it."""
        if not self.settings.allow_weight_updates:
            raise RequestError("This server runs without --allow-weight-updates.", status=404)
        updated: WeightsUpdated = await self.engine.ask_supervisor(
            UpdateWeights, folder=request.model_path, version=request.weight_version
        )
        return updated.version

    async def server_info(self) -> dict[str, Any]:
        load = await self.load()
        directory = self.engine.directory
        shown = ("role", "replica", "rank", "host", "pid")
        return {
            "version": VERSION,
            "url": directory.url,
            "zmq_endpoint": self.settings.zmq_endpoint,
            "zmq_server_key": self.keys.curve_public,
            "settings": replace(self.settings, api_key="(hidden)" if self.keys.required else None),
            "processes": [
                {name: getattr(peer, name) for name in shown} for peer in directory.peers
            ],
            "sampling_features": sorted(self._engine_info.sampling_features),
            "observers": self._engine_info.observers,
            "weight_version": directory.weights.version,
            "load": load,
        }

    def note_refusal(self, request_id: str, failure: Failure) -> None:
        """Not the message, which may quote the request."""
        status = str(failure.status)
        known = status in METRICS["refusals_total"].labels["status"]
        self.engine.meters[None].add("refusals_total", 1, status if known else "other")
        event(logging.INFO, "Request refused", request_id=request_id, status=failure.status)

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise RequestError(
                f"The model {name[:200]!r} does not exist. This server has {self.model_name!r}.",
                "model",
                404,
            )

    def check_constraint(self, constraint: Constraint) -> None:
        if self.settings.grammar_backend == "none":
            raise RequestError("Structured output is off on this server (--grammar-backend none).")
        self.encoder.tokenizer("response_format")
        self._rules.require("grammar", "response_format")
        if len(constraint.text.encode()) > MAX_GRAMMAR_BYTES:
            raise RequestError(f"The grammar is over the limit of {MAX_GRAMMAR_BYTES} bytes.")

    def stop_reason(self, matched: str | int | None) -> str | int | None:
        """What stopped a choice, as vLLM tells it: nothing for the main EOS."""
        return None if matched in self.model.eos_ids[:1] else matched

    async def _start(
        self,
        request: OpenAIRequest | GenerateRequest,
        prepare: Callable[[], Iterable[PreparedPrompt]],
    ) -> Generation:
        self.check_model(request.model)
        size = len(msgspec.json.encode(request))
        prepared_prompts = await self.off_loop(size, lambda: _within_limits(prepare()))
        return self.engine.start(
            [self._choices(prepared_prompt) for prepared_prompt in prepared_prompts]
        )

    def _choices(self, prepared_prompt: PreparedPrompt) -> list[Sequence]:
        sequence = prepared_prompt.sequence
        if sequence.beam:
            return [
                replace(sequence, beam=replace(sequence.beam, rank=rank))
                for rank in range(prepared_prompt.n)
            ]
        seed = (
            self._seeds.getrandbits(63)
            if prepared_prompt.seed in (None, -1)
            else prepared_prompt.seed
        )
        return [
            replace(sequence, sampling=replace(sequence.sampling, seed=_mix(seed, choice)))
            for choice in range(prepared_prompt.n)
        ]

    def _completion(
        self, request: CompletionRequest, request_id: str, native: NativeLogprobs | None
    ) -> Iterator[PreparedPrompt]:
        options, text = self._scoring(request, native)
        scoring = Scoring(options, replace(text, continues_prompt=True, echo=request.echo))
        blank = self._blank(request, request, request_id, scoring, constraint_of(request))
        for prompt in split_prompts(request.prompt, "prompt"):
            yield self._prepared_prompt(
                blank, request, self._prompt_ids(request, prompt, "prompt"), 16
            )

    def _chat(
        self, request: ChatRequest, request_id: str, native: NativeLogprobs | None
    ) -> PreparedPrompt:
        options, text = self._scoring(request, native)
        prompt, plan = self.encoder.render_chat(request, constraint_of(request))
        constraint, text = self.encoder.formats.with_reasoning(
            prompt, plan.constraint, replace(text, tool_format=plan.tool_format)
        )
        text = replace(text, continues_prompt=request.continue_final_message)
        blank = self._blank(request, request, request_id, Scoring(options, text), constraint)
        default_max = int(self.model.generation_defaults.get("max_tokens", self.context))
        return self._prepared_prompt(
            blank, request, self._prompt_ids(request, prompt, "messages"), default_max
        )

    def _native(self, request: GenerateRequest, one: NativePrompt) -> PreparedPrompt:
        logprobs.check_counts(one.logprobs, self._max_logprobs)
        options, text = logprobs.native_scoring(one.logprobs, request.logprobs_mode)
        scoring = Scoring(options, replace(text, continues_prompt=True))
        blank = self._blank(
            request, one.options, one.request_id, scoring, constraint_of(one.options)
        )
        field = "text" if isinstance(one.prompt, str) else "input_ids"
        prompt_ids = self.encoder.prompt_ids(one.prompt, field, self.context)
        return self._prepared_prompt(blank, one.options, prompt_ids, 128)

    @property
    def _max_logprobs(self) -> int:
        return min(self.settings.max_logprobs, self.model.tokenizer_vocab_size)

    def _scoring(
        self, request: CompletionRequest | ChatRequest, native: NativeLogprobs | None
    ) -> Scoring:
        for asked in (request, native):
            logprobs.check_counts(asked, self._max_logprobs)
        if native is None:
            return logprobs.openai_scoring(request)
        return logprobs.sdk_scoring(request, native)

    def _prompt_ids(
        self, request: CompletionRequest | ChatRequest, prompt: Prompt, field: str
    ) -> np.ndarray:
        keep, special = request.truncate_prompt_tokens, request.add_special_tokens
        if keep is None:
            return self.encoder.prompt_ids(prompt, field, self.context, special)
        if keep == -1:  # as much as leaves room for the output
            keep = max(1, self.context - (_max_tokens(request)[1] or 1))
        if not 0 < keep <= self.context:
            raise RequestError(
                f"`truncate_prompt_tokens` must be -1, or from 1 to {self.context}.",
                "truncate_prompt_tokens",
            )
        return self.encoder.prompt_ids(prompt, field, keep, special, request.truncation_side)

    def _blank(
        self,
        request: OpenAIRequest | GenerateRequest,
        options: SamplingFields,
        request_id: str,
        scoring: Scoring,
        constraint: Constraint | None,
    ) -> Sequence:
        """A sequence that lacks only its prompt, its `max_tokens` and its seed."""
        if unknown := set(request.observers) - set(self._engine_info.observers):
            known = ", ".join(self._engine_info.observers) or "none"
            raise RequestError(
                f"Unknown observer {min(unknown)[:64]!r}. This server has: {known}.", "observers"
            )
        if scoring.options:
            self._rules.require("logprobs", "logprobs")
            field = "token_ids_logprob" if options is not request else "logprob_token_ids"
            self.encoder.check_ids(scoring.options.token_ids, field)
        text = self._text_options(options, replace(scoring.text, stream=request.stream))
        if constraint:
            self.check_constraint(constraint)
            stops_at_text = bool(text.stop or set(options.stop_token_ids) - set(self.model.eos_ids))
            _check_text_can_satisfy(constraint, text, stops_at_text)
        sequence = Sequence(
            id=0,
            request_id=request_id,
            front=0,
            prompt_ids=np.empty(0, np.int32),
            sampling=self._rules.resolve(options),
            text=text,
            logprobs=scoring.options,
            constraint=constraint,
            observers=tuple(dict.fromkeys(request.observers)),
            priority=request.priority,
            cache_salt=request.cache_salt,
        )
        if isinstance(request, OpenAIRequest) and beams.asked_for(request):
            self._rules.require("logprobs", "use_beam_search")
            return beams.as_search(sequence, request, self._max_logprobs)
        return sequence

    def _text_options(self, options: SamplingFields, text: TextOptions) -> TextOptions:
        stop = (options.stop,) if isinstance(options.stop, str) else tuple(options.stop or ())
        needs_text = {
            "stop": stop,
            "echo": text.echo,
            "return_text_in_logprobs": text.text_in_logprobs,
        }
        for field, wanted in needs_text.items():
            if wanted:
                self.encoder.tokenizer(field)
        return replace(
            text,
            stop=stop,
            include_stop=options.include_stop_str_in_output or options.no_stop_trim,
            skip_special_tokens=text.skip_special_tokens and options.skip_special_tokens,
            tokens_as_ids=text.tokens_as_ids or self.settings.skip_tokenizer_init,
        )

    def _prepared_prompt(
        self, blank: Sequence, options: SamplingFields, prompt_ids: np.ndarray, default_max: int
    ) -> PreparedPrompt:
        field, max_tokens = _max_tokens(options)
        room = self.context - len(prompt_ids)
        if max_tokens is None:
            max_tokens = max(1, min(max(default_max, options.min_tokens), room))
        if max_tokens > room:
            raise RequestError(
                f"This model's maximum context length is {self.context} tokens. The prompt has "
                f"{len(prompt_ids)}, which leaves {room} for `{field}`, not {max_tokens}.",
                field,
            )
        if options.min_tokens > max_tokens:
            least = options.spelling("min_tokens")
            raise RequestError(f"`{least}` must be at most `{field}`, here {max_tokens}.", least)
        if (blank.text.shown_prompt_start or 0) > len(prompt_ids):
            raise RequestError(
                f"`logprob_start_len` must be at most the prompt's length, {len(prompt_ids)}.",
                "logprob_start_len",
            )
        sampling = replace(blank.sampling, max_tokens=max_tokens)
        return PreparedPrompt(
            replace(blank, prompt_ids=prompt_ids, sampling=sampling), options.n, options.seed
        )


def _max_tokens(options: SamplingFields) -> tuple[str, int | None]:
    """The field that limits the output, and its value."""
    if isinstance(options, OpenAIRequest) and options.max_completion_tokens is not None:
        return "max_completion_tokens", options.max_completion_tokens
    return options.spelling("max_tokens"), options.max_tokens


def _check_text_can_satisfy(constraint: Constraint, text: TextOptions, stops_at_text: bool) -> None:
    if text.include_stop and (stops_at_text or constraint.lenient):
        raise RequestError(
            "`include_stop_str_in_output` would add text that the constraint does not allow.",
            "include_stop_str_in_output",
        )
    if text.echo and constraint.lenient:
        raise RequestError('`echo` does not go with "unenforceable": "validate".', "echo")


def _within_limits(prepared: Iterable[PreparedPrompt]) -> list[PreparedPrompt]:
    """Stop preparing as soon as the request is too large."""
    prepared_prompts, choices, size = [], 0, 0
    for prepared_prompt in prepared:
        prepared_prompts.append(prepared_prompt)
        choices += prepared_prompt.n
        size += prepared_prompt.n * len(encode(prepared_prompt.sequence)) if choices > 1 else 0
        if choices > MAX_CHOICES:
            raise RequestError(f"Prompts times `n` must be at most {MAX_CHOICES}.", "n")
        if size > MAX_SUBMIT_BYTES:
            raise RequestError(
                f"With a copy of its prompt and options for each choice, the request is over "
                f"{MAX_SUBMIT_BYTES} bytes. Send fewer prompts at once, or lower `n`.",
                "n",
            )
    return prepared_prompts


def _mix(seed: int | None, choice: int) -> int:
    """Hashed, so that choice 1 of one seed is unrelated to choice 0 of the next."""
    digest = hashlib.blake2b(f"{seed}/{choice}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
