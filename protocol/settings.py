"""The server's settings. Flags, the YAML file and `launch()` are all derived from this struct."""

from typing import Annotated, Any, Literal

import msgspec

from .options import LogprobsModeName


def flag(description: str, *aliases: str, **bounds: Any) -> msgspec.Meta:
    """Describe a setting. Its own name is vLLM's; `aliases` are SGLang's."""
    return msgspec.Meta(description=description, extra={"aliases": aliases}, **bounds)


Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]

SPECULATORS = ("draft", "mtp", "eagle3")
_AMPLE_LOGIT_ROWS = 2048  # beyond these, further draft tokens cost as much as plain ones
_MAX_TREE_TOKENS = 256  # in a step. Trees pay only while reading the weights is most of its time


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """As the user gave them. None and "auto" are resolved at start, into an `EngineConfig`."""

    model: Annotated[str, flag("Hub id or folder of safetensors.", "model-path")] = (
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    revision: Annotated[str | None, flag("Branch, tag or commit of a hub model.")] = None
    hf_overrides: Annotated[
        str | dict[str, Any] | None,
        flag(
            "JSON object of fields that replace those of config.json.", "json-model-override-args"
        ),
    ] = None
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"],
        flag("Where weights come from. dummy makes random ones, for benchmarks."),
    ] = "auto"
    runner: Annotated[
        Literal["auto", "generate", "pooling"],
        flag("pooling serves embeddings or scores in place of text. auto asks the checkpoint."),
    ] = "auto"
    tokenizer: Annotated[
        str | None,
        flag(
            "Hub id or folder of the tokenizer and its chat template. Default: the model's.",
            "tokenizer-path",
        ),
    ] = None
    served_model_name: Annotated[
        str | None,
        flag("Model id that clients use; further ones are aliases. Default: the model as given."),
    ] = None
    served_model_alias: Annotated[
        tuple[str, ...], flag("Another model id that clients may use. Repeatable.")
    ] = ()
    chat_template: Annotated[
        str | None, flag("Jinja chat template, or a file that holds one. Default: the model's.")
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None,
        flag("JSON object of the template's variables, for requests that don't set them."),
    ] = None
    skip_tokenizer_init: Annotated[bool, flag("Take and return token ids only.")] = False

    host: Annotated[str, flag("Address that HTTP listens on.")] = "127.0.0.1"
    port: Annotated[int, flag("HTTP port; 0 picks a free one.", ge=0, le=65535)] = 8000
    zmq_endpoint: Annotated[
        str | None, flag("Where the SDK connects, such as tcp://127.0.0.1:5555. Default: off.")
    ] = None
    zmq_curve_key_file: Annotated[
        str | None,
        flag("Encrypt the SDK's socket with the CURVE secret key in this file, made if missing."),
    ] = None
    # `credentials.api_key` checks its type, since an error from here would quote it.
    api_key: Annotated[
        Any, flag("Key that clients must send. Default: $STRETTO_API_KEY, or else none.")
    ] = None
    allowed_origins: Annotated[
        list[str] | None,
        flag('JSON list of the origins whose pages may call, or ["*"]. Default: no CORS.'),
    ] = None
    allowed_methods: Annotated[
        list[str] | None, flag("JSON list of the methods that those pages may use. Default: all.")
    ] = None
    allowed_headers: Annotated[
        list[str] | None, flag("JSON list of the headers that those pages may send. Default: all.")
    ] = None
    allow_credentials: Annotated[bool, flag("Let those pages send cookies.")] = False
    response_store: Annotated[
        str | None,
        flag("SQLite file of the stored responses. Default: a temporary one, removed at exit."),
    ] = None
    response_store_mib: Annotated[
        Positive, flag("Size of that file, beyond which the oldest responses go.")
    ] = 1024
    response_store_ttl: Annotated[
        float, flag("Seconds until a stored response expires.", gt=0, le=1e10)
    ] = 604800.0
    api_server_count: Annotated[
        Positive | None,
        flag(
            "Fronts, each with its own detokenizer. Default: one for every 4 cores, at most 4.",
            "tokenizer-worker-num",
        ),
    ] = None

    device: Annotated[Literal["auto", "cpu", "cuda"], flag("Where the model runs.")] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half", "float32", "float"],
        flag("Type of weights and KV. A GPU takes bfloat16 or float16, a CPU float32."),
    ] = "auto"
    quantization: Annotated[
        str | None,
        flag(
            "`fp8` converts 16-bit weights as they load. A quantised checkpoint needs no flag.", "q"
        ),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3"],
        flag("Type of the KV: that of --dtype, or FP8 for half the size."),
    ] = "auto"
    enforce_eager: Annotated[bool, flag("Use no CUDA graphs.", "disable-cuda-graph")] = False
    deterministic: Annotated[
        bool,
        flag(
            "Make tokens and logprobs independent of the batch, bit for bit. GPUs only.",
            "enable-deterministic-inference",
        ),
    ] = False
    max_model_len: Annotated[
        Positive | None,
        flag(
            "Tokens of prompt and output together. Default: the model's, if the KV cache holds it.",
            "context-length",
        ),
    ] = None
    max_num_seqs: Annotated[
        Positive | None,
        flag("Sequences that run at once. Default: 512 (GPU) or 32 (CPU).", "max-running-requests"),
    ] = None
    max_num_batched_tokens: Annotated[
        Positive | None,
        flag("Tokens in one step. Default: 8192 (GPU) or 512 (CPU).", "chunked-prefill-size"),
    ] = None
    max_queued_requests: Annotated[
        int,
        flag("Sequences that a replica holds beyond --max-num-seqs before it answers 429.", ge=0),
    ] = 65536
    gpu_memory_utilization: Annotated[
        float,
        flag("Share of the GPU's memory to use in all.", "mem-fraction-static", gt=0, le=1),
    ] = 0.9
    kv_cache_tokens: Annotated[
        Positive | None,
        flag(
            "Size of the KV cache. Default: what the GPU share leaves, or 2 GiB on a CPU.",
            "max-total-tokens",
        ),
    ] = None
    kv_offloading_size: Annotated[
        float,
        flag(
            "GiB of host memory for each replica, as a second tier of the prefix cache.",
            "hicache-size",
            ge=0,
            le=1e6,
        ),
    ] = 0.0
    block_size: Annotated[Positive, flag("Tokens in a KV page.", "page-size")] = 16
    enable_prefix_caching: Annotated[bool, flag("Reuse the KV of shared prefixes.")] = True

    tensor_parallel_size: Annotated[
        Positive, flag("GPUs, or CPU processes, that share one copy of the model.", "tp", "tp-size")
    ] = 1
    tensor_parallel_backend: Annotated[
        Literal["auto", "nccl", "gloo"],
        flag(
            "How ranks add up their parts. Default: nccl on GPUs. With gloo they may share a GPU."
        ),
    ] = "auto"
    enable_return_routed_experts: Annotated[
        bool, flag("Keep the experts that each token chose, so that replies can return them.")
    ] = False
    enable_expert_parallel: Annotated[
        bool, flag("Give each rank whole experts, rather than a part of every expert.", "ep")
    ] = False
    data_parallel_size: Annotated[
        Positive, flag("Independent replicas behind the same endpoints.", "dp", "dp-size")
    ] = 1
    ray_address: Annotated[
        str | None, flag("Place replicas on this existing Ray cluster. Default: on this host.")
    ] = None
    watchdog_timeout: Annotated[
        float,
        flag(
            "Seconds, beyond what a step's size explains, until a process counts as hung.",
            gt=0,
            le=1e6,
        ),
    ] = 15.0
    restart_timeout: Annotated[
        float,
        flag(
            "Seconds, beyond what its last start took, for a restarted process to get ready.",
            gt=0,
            le=1e6,
        ),
    ] = 600.0
    spare_processes: Annotated[
        bool | None,
        flag("Keep a replica's processes ready for a restart. Default: on GPUs, unless under Ray."),
    ] = None
    shutdown_timeout: Annotated[
        float, flag("Seconds that SIGTERM leaves open requests to finish.", ge=0, le=1e6)
    ] = 30.0
    allow_weight_updates: Annotated[
        str | None, flag("Folder under which new weights may be loaded. Default: no updates.")
    ] = None
    allow_weight_transfer: Annotated[
        bool, flag("Take weights from a trainer's memory, at an address that the caller gives.")
    ] = False
    weight_transfer_dir: Annotated[
        str | None, flag("Where those weights are kept, best in memory. Default: $TMPDIR.")
    ] = None
    weight_transfer_timeout: Annotated[
        float, flag("Seconds to wait for a trainer to join, and for each broadcast.", gt=0, le=1e6)
    ] = 300.0
    trainer_vllm_version: Annotated[
        Annotated[str, msgspec.Meta(pattern=r"^[0-9]+(\.[0-9]+)+$(?!\n)")] | None,
        flag("Version of the vLLM whose sender the trainer uses, such as 0.35."),
    ] = None
    enable_sleep_mode: Annotated[
        bool | None,
        flag(
            "Let callers release the GPU's memory. Default: where weights may change, if possible.",
            "enable-memory-saver",
        ),
    ] = None

    enable_lora: Annotated[bool, flag("Serve LoRA adapters. --lora-modules implies it.")] = False
    lora_modules: Annotated[
        tuple[str | dict[str, Any], ...],
        flag("Adapters, each as NAME=PATH with a PEFT folder or a hub id.", "lora-paths"),
    ] = ()
    max_loras: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=1024)] | None,
        flag("Adapters in one batch; further ones take turns. Default: 4.", "max-loras-per-batch"),
    ] = None
    max_lora_rank: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=1024)] | None,
        flag("Largest rank of an adapter. Default: the largest in --lora-modules, or at least 16."),
    ] = None

    language_model_only: Annotated[
        bool, flag("Leave a vision tower unloaded, and refuse images.")
    ] = False
    limit_mm_per_prompt: Annotated[
        dict[str, Annotated[int, msgspec.Meta(ge=0)]] | None,
        flag(
            'JSON object with the most images in a prompt. Default: {"image": 100}.',
            "limit-mm-data-per-request",
        ),
    ] = None
    mm_processor_kwargs: Annotated[
        dict[str, Any] | None, flag("JSON object of the image processor's options, as max_pixels.")
    ] = None
    allowed_media_domains: Annotated[
        tuple[str, ...], flag("Hosts to fetch images from, each as HOST or HOST:PORT.")
    ] = ()
    allowed_local_media_path: Annotated[
        str | None, flag("Folder under which file:// images may be read.")
    ] = None
    image_processes: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=256)] | None,
        flag("Each front's processes that decode images. Default: one for every 4 cores, up to 8."),
    ] = None
    mm_processor_cache_gb: Annotated[
        float, flag("GiB of resized images that each front keeps.", ge=0, le=1e6)
    ] = 1.0
    max_num_encoder_tokens: Annotated[
        Positive | None,
        flag(
            "Image tokens that one step encodes, unless one image has more. "
            "Default: --max-num-batched-tokens."
        ),
    ] = None
    encoder_cache_tokens: Annotated[
        Positive | None,
        flag(
            "Image tokens whose features the device keeps. "
            "Default: twice the former, or the largest image's if more."
        ),
    ] = None

    metrics_compat: Annotated[
        Literal["vllm", "sglang"] | None, flag("Also expose that engine's metric names.")
    ] = None
    log_format: Annotated[Literal["text", "json"], flag("Form of the log's lines.")] = "text"
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], flag("Least level logged; requests are info.")
    ] = "info"

    seed: Annotated[
        int | None, flag("Seeds the requests that bring no seed of their own.", "random-seed")
    ] = None
    sampling_backend: Annotated[
        str, flag("Sampling provider: auto, torch, flashinfer, triton, greedy or a plug-in.")
    ] = "auto"
    max_logprobs: Annotated[
        int, flag("Most alternatives that a request may ask for at a position.", ge=0, le=1024)
    ] = 64
    logprobs_mode: Annotated[
        LogprobsModeName | None,
        flag("Distribution of logprobs, for requests that name none. Default: each route's own."),
    ] = None
    return_sampling_mask: Annotated[
        bool, flag("On /inference/v1/generate, return the ids that top_k, top_p and min_p kept.")
    ] = False
    observer: Annotated[
        tuple[str, ...], flag("Observer to load, as module:Class. Repeatable.")
    ] = ()

    speculative_algorithm: Annotated[
        str | None,
        flag("Makers of drafts: ngram, grammar, and one of draft, mtp and eagle3. Default: none."),
    ] = None
    speculative_tokens: Annotated[
        int, flag("Most tokens of a draft.", "speculative-num-draft-tokens", ge=1, le=32)
    ] = 7
    speculative_num_steps: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=32)] | None,
        flag("Depth of a model's draft. Default: --speculative-tokens; for trees, at most 5."),
    ] = None
    speculative_eagle_topk: Annotated[
        int,
        flag("Branches that a head follows. Above 1, drafts are trees.", ge=1, le=16),
    ] = 1
    speculative_acceptance: Annotated[
        Literal["match", "rejection"],
        flag("match keeps a seed's tokens; rejection keeps only their distribution."),
    ] = "match"
    speculative_adaptive: Annotated[
        bool, flag("Shorten drafts that fail, and stop drafting while it is slower.")
    ] = True
    speculative_config: Annotated[
        str | dict[str, Any] | None, flag("vLLM's JSON, in place of these flags.", "sc")
    ] = None
    draft_model: Annotated[
        str | None,
        flag(
            "Hub id or folder of a small model with the same vocabulary, or of an EAGLE-3 head.",
            "speculative-draft-model-path",
        ),
    ] = None
    ngram_min: Annotated[int, flag("Fewest tokens that must match for a draft.", ge=1, le=64)] = 2
    ngram_max: Annotated[int, flag("Most tokens that are compared.", ge=1, le=64)] = 8

    grammar_backend: Annotated[
        Literal["auto", "xgrammar", "llguidance", "none"], flag("Engine for structured output.")
    ] = "auto"
    grammar_compilers: Annotated[
        Positive | None,
        flag("Processes that try new grammars. Default: one for every 2 cores, from 2 to 8."),
    ] = None
    grammar_compile_timeout: Annotated[
        float,
        flag(
            "Seconds to wait for a compiler, again for the compile, and for any one mask.",
            "grammar-compile-timeout-secs",
            gt=0,
            le=3600,
        ),
    ] = 10.0
    grammar_compile_max_retries: Annotated[
        Positive, flag("Timeouts after which a grammar stays refused.")
    ] = 2
    complete_within_budget: Annotated[
        bool, flag("By default, steer JSON and tool calls to a valid end within max_tokens.")
    ] = False
    show_response_schema: Annotated[
        bool, flag("Beside tools, add the schema of the final answer to the system message.")
    ] = False
    tool_call_parser: Annotated[
        str, flag("Format of tool calls, such as hermes. auto reads the chat template.")
    ] = "auto"
    exclude_tools_when_tool_choice_none: Annotated[
        bool, flag('Leave the tools out of the prompt if tool_choice is "none".')
    ] = True
    reasoning_parser: Annotated[
        str | None,
        flag("Format of thinking, such as qwen3. auto reads the chat template. Default: none."),
    ] = None

    @property
    def may_pause(self) -> bool:
        return bool(
            self.allow_weight_updates or self.allow_weight_transfer or self.enable_sleep_mode
        )

    @property
    def wants_sleep(self) -> bool:
        return self.may_pause and self.enable_sleep_mode is not False

    @property
    def proposers(self) -> tuple[str, ...]:
        return tuple(self.speculative_algorithm.split(",")) if self.speculative_algorithm else ()

    @property
    def speculator(self) -> str | None:
        """The one among the proposers that is a model, and drafts on the device."""
        return next((name for name in self.proposers if name in SPECULATORS), None)

    @property
    def host_proposers(self) -> tuple[str, ...]:
        """Beside a model, the text that a grammar forces is always drafted."""
        implied = ("grammar",) if self.speculator and self.grammar_backend != "none" else ()
        named = tuple(name for name in self.proposers if name not in SPECULATORS)
        return named if "grammar" in named else implied + named

    @property
    def draft_depth(self) -> int:
        usual = 5 if self.speculative_eagle_topk > 1 else self.speculative_tokens
        depth = min(self.speculative_num_steps or usual, self.speculative_tokens)
        return depth if self.speculator else 0

    @property
    def uses_rejection_sampling(self) -> bool:
        return self.speculative_acceptance == "rejection" and self.speculator is not None


class EngineConfig(Settings, frozen=True, kw_only=True):
    """The settings in force, once a worker has seen its device. None now only means "off"."""

    served_model_name: str
    device: Literal["cpu", "cuda"]
    dtype: Literal["bfloat16", "float16", "float32"]
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int  # 0 until the worker has measured its free memory

    @classmethod
    def resolve(cls, settings: Settings, **resolved: Any) -> "EngineConfig":
        name: dict[str, Any] = {"served_model_name": settings.served_model_name or settings.model}
        return cls(**msgspec.structs.asdict(settings) | name | resolved)

    @property
    def model_names(self) -> list[str]:
        """Every id that a request's `model` may have. Replies and metrics use the first."""
        return list(dict.fromkeys([self.served_model_name, *self.served_model_alias]))

    @property
    def table_rows(self) -> int:
        """Rows of the device's tables. There are at least as many logit rows."""
        return max(self.max_num_seqs, 4 * (self.speculative_tokens + 1) if self.proposers else 0)

    @property
    def logit_rows(self) -> int:
        """Each decoding sequence takes one, and so does each draft token."""
        if not self.speculator or self.uses_rejection_sampling:
            return self.table_rows
        rows, per_row = self.max_num_seqs, self.speculative_tokens + 1
        most = min(max(_AMPLE_LOGIT_ROWS, 2 * rows), self.max_num_batched_tokens)
        return max(self.table_rows, min(rows * per_row, most))

    @property
    def tree_rows(self) -> int:
        """Most sequences in a step whose drafts are trees."""
        tokens = min(_MAX_TREE_TOKENS, self.max_num_batched_tokens)
        rows = min(tokens // (self.speculative_tokens + 1), self.max_num_seqs)
        return rows if self.speculative_eagle_topk > 1 else 0

    @property
    def drafting_rows(self) -> int:
        """Most logit rows in a step with drafts. Rejection sampling needs megabytes for each."""
        return min(self.table_rows, 64) if self.uses_rejection_sampling else self.logit_rows
