import numpy as np
import pytest
from sample_observers import Faulty, Recorder
from sampling_rig import Rig, make_request
from scipy import special, stats

from stretto.protocol.errors import StartError
from stretto.protocol.options import LogprobOptions
from stretto.worker.observers import Commit, runner


def paths(*names):
    return tuple(f"sample_observers:{name}" for name in names)


@pytest.fixture(scope="module")
def shared_rig():
    return Rig("auto", rows=80, observer=paths("Recorder", "Faulty", "Skipper"))


@pytest.fixture
def rig(shared_rig):
    Recorder.calls.clear()
    return shared_rig


def peaks(rig, *token_ids):
    return np.eye(rig.token_count, dtype=np.float32)[list(token_ids)]


def test_built_in_observers_measure_the_models_own_distribution(rig):
    rng = np.random.default_rng(0)
    logits = rig.random_logits(rng, 70, 2.0)
    logits[:, 5] = -np.inf
    mask, listed = rng.random(rig.token_count) < 0.5, tuple(range(100, 3000))
    masks = [mask if row % 2 else None for row in range(70)]
    options = {"temperature": 0.5, "top_k": 3, "observers": ("entropy", "masked_mass")}
    rig.add(
        [make_request(r, allowed_token_ids=listed * (r % 3 == 0), **options) for r in range(70)]
    )
    observed = rig.draw(range(70), logits, masks).collect().drawn.observations

    probs = special.softmax(logits.astype(np.float64), 1)
    legal = np.ones_like(probs, bool)
    legal[1::2] &= mask
    legal[::3] &= np.isin(np.arange(rig.token_count), listed)
    assert observed["entropy"] == pytest.approx(stats.entropy(probs, axis=1), abs=1e-4)
    assert observed["masked_mass"] == pytest.approx((probs * ~legal).sum(1), abs=1e-5)


def test_only_committed_tokens_of_those_that_asked_are_seen(rig):
    new_requests = [
        make_request(row, output=[9] * row, observers=("recorder",)) for row in range(4)
    ]
    rig.add([*new_requests, make_request(4)])
    logits = peaks(rig, 10, 11, 12, 13, 14)
    logits[2] = np.nan
    draw = rig.draw(range(5), logits, [None] * 5, late=[False, True, False, False, False])
    rig.sampler.remove([0])
    rig.add([make_request(0, sequence_id=77, observers=("recorder",))])
    assert draw.collect().drawn.observations == {"recorder": [13, None]}
    assert Recorder.calls[-1] == [None, None, None, Commit(1003, 3, [13]), None]

    rig.draw([3, 1, 0], peaks(rig, 20, 21, 22)).collect()
    assert Recorder.calls[-1] == [Commit(1003, 4, [20]), Commit(1001, 1, [21]), Commit(77, 0, [22])]


def test_a_step_that_nobody_observes_calls_no_observer(rig):
    rig.add([make_request(0, observers=("recorder",)), make_request(1, observers=("recorder",))])
    rig.add([make_request(1)])
    assert rig.draw([1], peaks(rig, 3)).collect().drawn.observations == {}
    assert Recorder.calls == []


def test_the_end_is_told_once_to_the_observers_that_were_asked(rig):
    rig.add([make_request(0, sequence_id=1, observers=("faulty", "recorder"))])
    rig.add([make_request(1, sequence_id=2)])
    rig.sampler.end([1, 2, 1])
    assert Recorder.calls == [("end", 1)]


@pytest.mark.parametrize("fault", ["is_active", "consume", "too few", "not JSON", "too big"])
def test_a_faulty_observer_fails_only_the_rows_that_asked(rig, fault, monkeypatch, caplog):
    monkeypatch.setattr(Faulty, "fault", fault)
    asked = [("recorder", "faulty"), ("recorder",), ()]
    logprobs = LogprobOptions(top=1)
    rig.add(
        [make_request(5 + i, observers=names, logprobs=logprobs) for i, names in enumerate(asked)]
    )
    collected = rig.draw([5, 6, 7], peaks(rig, 10, 11, 12)).collect()
    assert list(collected.failures) == [5]
    assert collected.failures[5].status == 500
    assert "'faulty'" in collected.failures[5].message
    assert [record.fields for record in caplog.records] == [{"recovery": "internal_error"}]
    assert collected.counts.tolist() == [0, 1, 1]
    assert collected.drawn.logprobs.top_ids.tolist() == [[11], [12]]
    assert collected.drawn.observations == {"recorder": [11, None]}


def test_an_inactive_or_skipping_observer_gives_nulls(rig, monkeypatch):
    monkeypatch.setattr(Faulty, "fault", "inactive")
    rig.add([make_request(0, observers=("faulty", "skipper"))])
    observed = rig.draw([0], peaks(rig, 3)).collect().drawn.observations
    assert observed == {"faulty": [None], "skipper": [None]}


def test_other_ranks_know_the_names_and_call_nothing():
    rig = Rig("torch", rows=1, reports=False, observer=paths("Recorder"))
    Recorder.calls.clear()
    rig.add([make_request(0, observers=("recorder",))])
    assert rig.draw([0], peaks(rig, 3)).collect().drawn.token_ids.tolist() == [3]
    assert rig.sampler.observers == ("entropy", "masked_mass", "recorder")
    assert Recorder.calls == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Missing", "can't be loaded"),
        ("torch.Tensor", "must subclass Observer"),
        ("Impostor", "'entropy', which is taken"),
        ("Unfinished", "NotImplementedError"),
        ("Vandal", "changes the logits"),
    ],
)
def test_a_bad_observer_stops_the_start(name, cause):
    with pytest.raises(StartError, match=cause):
        Rig("torch", rows=1, observer=paths(name))


def test_installed_observers_are_loaded(tmp_path, monkeypatch):
    (info := tmp_path / "plug-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[stretto.observers]\nr = sample_observers:Recorder\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert isinstance(runner.load(())["recorder"], Recorder)
