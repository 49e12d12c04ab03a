"""What the routes for trainers refuse, and what they ask of the supervisor."""

import base64

import numpy as np
import pytest
from http_calls import GENERATE, TOKENS, http, refusal

from stretto.protocol.sampling_masks import pack_masks
from stretto.protocol.sequences import Answer, Delta, Deltas, Finish, Submit, VersionChange
from stretto.protocol.transfers import JoinTrainer, LeaveTrainer, Packing

GROUP = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
TENSOR = {"names": ["a"], "dtypes": ["float32"], "shapes": [[2]]}
JOIN, RECEIVE = "/init_weights_update_group", "/update_weights_from_distributed"


def test_without_their_flags_they_are_not_there(front, start_front):
    for path in ("/pause", "/continue_generation", "/sleep", "/wake_up", "/start_weight_update"):
        assert "--allow-weight" in refusal(front.url, path, 404)["message"]
    front = start_front(allow_weight_updates="/")
    for path, body in {JOIN: GROUP, RECEIVE: TENSOR, "/finish_weight_update": {}}.items():
        assert "--allow-weight-transfer" in refusal(front.url, path, 404, **body)["message"]


def test_refusals_name_their_cause(start_front):
    front, gloo = start_front(allow_weight_transfer=True), GROUP | {"backend": "gloo"}
    for path, body, complaint in [
        ("/pause?mode=later", {}, "one of 'abort', 'keep', 'wait'"),
        ("/pause?clear_cache=maybe", {}, "`clear_cache`"),
        ("/sleep?level=3", {}, "`level`: Expected `int` <= 2"),
        ("/wake_up?tags=weights&tags=all", {}, "`tags[1]`"),
        (JOIN, GROUP, "over gloo, not NCCL"),
        (JOIN, gloo | {"world_size": 1}, "joins with 1 ranks"),
        (JOIN, gloo | {"master_address": "a b"}, "`master_address`"),
        (RECEIVE, TENSOR | {"shapes": []}, "equally long"),
        (RECEIVE, {name: 2 * each for name, each in TENSOR.items()}, "has a twice"),
        (RECEIVE, TENSOR | {"dtypes": ["load"]}, "unknown type load"),
        (RECEIVE, TENSOR | {"shapes": [[2**30, 2**30]]}, "more than"),
        ("/update_weights", {}, "exactly one of"),
        ("/update_weights", {"update_info": {"ipc_handles_pickled": ""}}, "unpickles nothing"),
        ("/update_weights_from_tensor", {}, "unpickles nothing"),
        ("/init_weight_transfer_engine", {"init_info": {}}, "`master_address`"),
    ]:
        assert complaint in refusal(front.url, path, **body)["message"], path
    assert front.sent_nothing()


@pytest.mark.parametrize(
    ("version", "kind"), [("0.34.1", "whole"), ("0.35", "stream"), (None, None)]
)
def test_vllms_packing_is_never_guessed(start_front, version, kind):
    front = start_front(allow_weight_transfer=True, trainer_vllm_version=version)
    body = {"init_info": GROUP | {"packed": True}}
    response = front.call(http.post, front.url + "/init_weight_transfer_engine", json=body)
    front.send(Answer(call_id=(join := front.expect(JoinTrainer)).call_id))
    if kind:
        assert response.result(20).is_success and join.group.packing == Packing(kind, 2**30)
    else:
        front.send(Answer(call_id=front.expect(LeaveTrainer).call_id))
        assert "--trainer-vllm-version" in response.result(20).json()["message"]


def test_a_crash_undoes_the_versions_of_tokens_that_never_came(front):
    response, (first,) = front.begin(TOKENS, token_ids=[5])
    changes = [VersionChange(first.id, 1, "b"), VersionChange(first.id, 3, "c")]
    front.send(Deltas([Delta(first.id, [6, 7], weight_version="a", version_changes=changes)]))
    front.replace_scheduler()
    (again,) = front.expect(Submit).sequences
    front.send(Deltas([Delta(again.id, [8, 9], weight_version="d", finish=Finish("length"))]))
    spans = response.result(20).json()["choices"][0]["weight_versions"]
    assert [tuple(span.values()) for span in spans] == [("a", 0, 1), ("b", 1, 2), ("d", 2, 4)]


def test_large_masks_arrive_whole_in_both_forms(front):
    bits = np.random.default_rng(0).random((7, 49152)) < [[0.9], [1e-4], [0.5]] * 2 + [[0.01]]
    masks = pack_masks(np.packbits(bits, 1, "little").view(np.uint64))
    expected = [row.nonzero()[0].tolist() for row in bits]

    def meta(**fields):
        params = {"top_p": 0.9} | fields.pop("params", {})
        response, (sequence,) = front.begin(GENERATE, text="a", sampling_params=params, **fields)
        last = Delta(sequence.id, [5] * 7, sampling_masks=masks, finish=Finish("length"))
        front.send(Deltas([last]))
        return response.result(20).json()["meta_info"]

    assert meta(return_sampling_mask=True)["output_token_sampling_mask"] == expected
    slime = meta(params={"custom_params": {"return_top_p_token_ids": True}})
    ids, offsets = (
        np.frombuffer(base64.b64decode(slime[f"top_p_token_{name}"]), "<i4")
        for name in ("ids", "offsets")
    )
    assert [each.tolist() for each in np.split(ids, offsets)] == [[], *expected, []]
