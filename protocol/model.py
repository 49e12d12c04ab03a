"""What processes other than the workers know about the model. None of it names an architecture."""

from typing import Any

import msgspec

from .pooling import PoolingSpec
from .vision import VisionSpec


class ModelInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What the supervisor reads from the checkpoint, before any process starts."""

    folder: str  # local, with config.json and the weights
    tokenizer_folder: str  # local; the same, unless --tokenizer names another
    config: dict[str, Any] = {}  # config.json with --hf-overrides applied, for the model registry
    architecture: str  # such as "LlamaForCausalLM"
    model_type: str  # such as "llama"
    stored_dtype: str
    context: int  # the model's own limit; `max_model_len` is the one in force
    vocab_size: int  # width of the logits
    tokenizer_vocab_size: int  # ids from here up are embedding padding, and never sampled
    eos_ids: tuple[int, ...]  # the main one first
    # From generation_config.json, under the request options' names (max_tokens, top_p, ...).
    generation_defaults: dict[str, float]
    draft: "ModelInfo | None" = None
    pooling: PoolingSpec | None = None  # if set, it serves embeddings or scores, and no text
    vision: VisionSpec | None = None  # if set, prompts may have images


# Tokens that a sequence keeps behind a sliding window. A chat's next turn often parts from the last
# one a little before its end, and needs the window of that point for a prefix hit.
WINDOW_MARGIN = 64
# Pairs of a prompt token and one that it attends to. A step with more may go to FlashInfer, whose
# kernel is quicker than ours, but doesn't overlap with decoding.
MAX_OVERLAPPED_PAIRS = 1 << 22


class CacheSpec(msgspec.Struct, frozen=True):
    """One kind of layer in the KV cache. All kinds take pages from one pool."""

    window: int | None = None  # pages further behind a sequence's end are freed
    page_tables: int = 1  # each takes a page for every `block_size` tokens, for some of the layers
    least_chunk: int = 0  # tokens that may have to be prefilled together, as an image's

    def most_blocks(self, length: int, block_size: int) -> int:
        """Blocks of tokens that a sequence needs at once, on its way to `length`."""
        blocks = -(-length // block_size)
        if self.window is None:
            return blocks
        return min(blocks, (self.window + WINDOW_MARGIN + self.least_chunk) // block_size + 3)


class StateSpec(msgspec.Struct, frozen=True):
    """One sequence's state in all recurrent layers. It takes pages from the KV cache's pool."""

    pages: int
    # A state can go on from any position since the last multiple of this, and from none before.
    tile: int


class RoutingSpec(msgspec.Struct, frozen=True):
    """The array of one token's routed experts: [layers, top_k]. A dense layer's line is zeros."""

    layers: int
    top_k: int
    experts: int

    @property
    def dtype(self) -> str:
        return "uint8" if self.experts <= 256 else "uint16"


class EncoderCost(msgspec.Struct, frozen=True):
    """At most so many FLOPs for each of an image's tokens, and for each pair of them."""

    per_token: int = 0
    per_pair: int = 0


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What scheduling needs to know. A worker derives it from the layers that it has built."""

    caches: tuple[CacheSpec, ...] = (CacheSpec(),)  # the one without a window comes first
    state: StateSpec | None = None
    host_pages: int = 0  # that --kv-offloading-size holds
    flops_per_token: int = 0  # of one rank's GEMMs
    flops_per_pair: int = 0  # of its attention, for a token and one that it attends to
    # Up to this size, a step hides much of its prefill behind its decoding. 0 if it doesn't.
    piggyback_step_tokens: int = 0
    encoder_cost: EncoderCost = EncoderCost()
    # LongRoPE: a longer sequence has other rotary frequencies at all its positions, so a request
    # that grows past this length is prefilled again.
    rope_switch_length: int | None = None
    routing: RoutingSpec | None = None  # only with --enable-return-routed-experts
    # With --enable-lora: the outputs and inputs of each module that an adapter may change.
    lora_modules: dict[str, tuple[int, int]] = {}

    @property
    def page_tables(self) -> int:
        return sum(cache.page_tables for cache in self.caches)

    def cache_tokens_for(self, length: int, block_size: int) -> int:
        """The least `kv_cache_tokens` for a sequence. That counts tokens kept in every layer."""
        pages = sum(c.page_tables * c.most_blocks(length, block_size) for c in self.caches)
        pages += self.state.pages if self.state else 0
        return -(-pages // self.page_tables) * block_size
