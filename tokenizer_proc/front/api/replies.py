"""Values that the replies of several APIs have in common."""

from msgspec import Raw

from ....protocol.model import ModelInfo
from ....protocol.sequences import Delta, Segment
from ...formats.ids import call_id
from ..engine.generation import Choice
from ..transport import json_reply

BUDGET = "budget"  # the stop reason of a reply that `complete_within_budget` has steered


def logprob_column(delta: Delta, name: str) -> Raw | json_reply.Encoded:
    """Return one column of logprobs as a JSON array. The detokenizer has encoded its values."""
    return json_reply.array(delta.logprobs.get(name, []))


def stop_reason(delta: Delta, model: ModelInfo) -> str | int | None:
    """Return the stop string or stop token id that ended a choice. As in vLLM, EOS gives None."""
    if delta.finish and delta.finish.steered:
        return BUDGET
    if delta.finish is None or delta.finish.matched in model.eos_ids[:1]:
        return None
    return delta.finish.matched


def tool_call_id(choice: Choice, call: Segment) -> str:
    nonce, tool_format = choice.generation.nonce, choice.sequence.text.tool_format
    return call_id(nonce, choice.index, call.index, tool_format)
