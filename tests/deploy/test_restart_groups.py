"""When a restart counts as hung, on a fake clock."""

from types import SimpleNamespace

import pytest

from stretto.deploy.supervision import restart_groups
from stretto.deploy.supervision.restart_groups import Child, RestartGroup


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(restart_groups, "time", clock)
    return clock


@pytest.fixture
def group(clock):
    """A replica whose first start took 100 s, and whose first restart has just begun."""

    def start():
        process = SimpleNamespace(started_at=clock.now, stop=lambda grace: None)
        return [Child(SimpleNamespace(id=number), process) for number in range(2)]

    group = RestartGroup(start, replica=0)
    group.start_if_due()
    clock.now += 100
    for child in group.children:
        group.mark_ready(child.process_config)
    group.restart("killed")
    group.start_if_due()
    return group


def test_the_allowance_is_beyond_the_last_start_and_doubles(group, clock):
    for limit in (110, 120, 140):
        clock.now += limit - 1
        assert group.late_child(10) is None
        clock.now += 2
        assert group.late_child(10) is group.children[1]
        group.restart("late")
        clock.now = group.start_at
        group.start_if_due()


def test_only_a_process_that_is_not_ready_is_late(group, clock):
    clock.now += 1000
    group.mark_ready(group.children[1].process_config)
    assert group.late_child(10) is group.children[0]
    group.mark_ready(group.children[0].process_config)
    clock.now += 1e6
    assert group.late_child(10) is None


def test_a_wait_for_room_does_not_count(group, clock):
    group.children[0].process.started_at = None
    clock.now += 1e6
    assert group.late_child(10) is None
