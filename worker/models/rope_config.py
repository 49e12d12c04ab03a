"""The parameters of rotary position embeddings. `layers.rotary` turns them into frequencies."""

from typing import Annotated

import msgspec

from ...protocol.errors import StartError

Positive = Annotated[float, msgspec.Meta(gt=0)]

# The supported types, and the parameters that each can't do without.
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "proportional": (),
    "longrope": ("short_factor", "long_factor"),
}


class RopeConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Under transformers' names. Layers with equal parameters share one table."""

    rope_type: str
    rope_theta: Positive
    original_max_position_embeddings: int
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: Positive = 0.0
    attention_factor: Positive | None = None  # multiplies cosines and sines
    # llama3
    low_freq_factor: Positive = 0.0
    high_freq_factor: Positive = 0.0
    # yarn
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    llama_4_scaling_beta: float = 0.0  # Ministral 3 scales queries by their position
    # longrope: a divisor for each frequency, for sequences within the original context and beyond
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    mrope_section: tuple[int, int, int] | None = None  # pairs for time, rows and columns of images

    def rotary_dim(self, head_dim: int) -> int:
        """How many of a head's dimensions are rotated. They come first."""
        whole = self.rope_type == "proportional"  # there, the other pairs have a frequency of 0
        return head_dim if whole else int(head_dim * self.partial_rotary_factor)

    def extended_context(self, max_position_embeddings: int) -> int:
        """As in vLLM, a scaling factor lengthens the context that config.json states."""
        if self.rope_type == "linear":
            return int(max_position_embeddings * self.factor)
        if self.rope_type == "yarn":
            scaled = int(self.original_max_position_embeddings * self.factor)
            return max(scaled, max_position_embeddings)
        return max_position_embeddings

    def essentials(self) -> dict[str, object]:
        """The parameters that are set, and that have an effect."""
        fields = {name: value for name, value in msgspec.structs.asdict(self).items() if value}
        if self.rope_type not in ("llama3", "yarn", "longrope") and not self.llama_4_scaling_beta:
            del fields["original_max_position_embeddings"]
        return fields

    def validate(self, head_dim: int) -> None:
        if self.rope_type not in _REQUIRED:
            raise StartError(
                f"rope type {self.rope_type} is not supported; these are: {', '.join(_REQUIRED)}"
            )
        for name in _REQUIRED[self.rope_type]:
            if not getattr(self, name):
                raise StartError(f"rope type {self.rope_type} needs {name}")
        pairs, odd = divmod(self.rotary_dim(head_dim), 2)
        if odd or head_dim % 2:
            raise StartError(f"rotary embeddings can't pair up heads of size {head_dim}")
        lengths = {len(self.short_factor), len(self.long_factor)}
        if self.rope_type == "longrope" and lengths != {pairs}:
            raise StartError(f"short_factor and long_factor must each have {pairs} entries")
