"""Which part of the model a tensor-parallel rank holds."""

from dataclasses import dataclass

from ...protocol.model import ModelInfo


@dataclass(frozen=True)
class Shard:
    heads: range
    kv_heads: range  # several ranks hold the same one where there are fewer than ranks
    inner: range  # of the MLP
    vocab: range  # equally long on all ranks, so the last may reach past the vocabulary
    adds_biases: bool  # to outputs that are summed over the ranks


def shard_of(model: ModelInfo, rank: int, size: int) -> Shard:
    def share(total: int) -> range:
        start = total * rank // size
        return range(start, max(total * (rank + 1) // size, start + 1))

    shape, padded_vocab = model.shape, -(-model.vocab_size // size) * size
    return Shard(
        share(shape.num_heads),
        share(shape.num_kv_heads),
        share(shape.intermediate_size),
        share(padded_vocab),
        adds_biases=rank == 0,
    )
