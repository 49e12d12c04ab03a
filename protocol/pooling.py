"""How a model that serves embeddings or scores turns a prompt's hidden states into one vector."""

from typing import Literal

import msgspec

PoolingMode = Literal["lasttoken", "mean", "weightedmean"]  # as sentence-transformers names them
PoolingActivation = Literal["identity", "normalize", "sigmoid", "softmax"]


class Projection(msgspec.Struct, frozen=True):
    """A linear layer after the pooling: a classifier's head, or a `Dense` module."""

    module: str  # the prefix of its stored tensors
    outputs: int
    bias: bool = False
    activation: Literal["Identity", "Tanh", "ReLU", "GELU"] = "Identity"


class PoolingSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Workers pool and project. The front applies the activation, which a request may leave out."""

    task: Literal["embed", "classify"]
    width: int  # of the vector
    mode: PoolingMode = "lasttoken"
    projections: tuple[Projection, ...] = ()
    # The LM head's rows that stand in for a classifier's head. Two that give one score are "no"
    # and "yes", and the score is the second's logit less the first's.
    token_ids: tuple[int, ...] = ()
    activation: PoolingActivation = "normalize"
    labels: tuple[str, ...] = ()
    dimensions: tuple[int, ...] = ()  # if any, the only sizes that an embedding may be cut to

    # How text becomes a prompt:
    uses_template: bool = False  # plain texts go through the chat template too
    prompt: str = ""  # it goes before each text, or into the template's system message
    lowercases: bool = False
    pad_token_id: int | None = None  # a classifier reads the last token that isn't this one
