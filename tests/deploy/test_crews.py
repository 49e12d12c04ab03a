"""When a restart counts as hung, on a clock that the test turns."""

from types import SimpleNamespace

import pytest

from stretto.deploy import crews
from stretto.deploy.crews import Child, Crew


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(crews, "time", clock)
    return clock


@pytest.fixture
def crew(clock):
    """A replica whose first start took 100 s, and whose first restart has just begun."""

    def start():
        process = SimpleNamespace(started_at=clock.now, stop=lambda grace: None)
        return [Child(SimpleNamespace(id=number), process) for number in range(2)]

    crew = Crew(start, replica=0)
    crew.start_if_due()
    clock.now += 100
    for child in crew.children:
        crew.greet(child.assignment)
    crew.restart("killed")
    crew.start_if_due()
    return crew


def test_the_allowance_is_beyond_the_last_start_and_doubles(crew, clock):
    for limit in (110, 120, 140):
        clock.now += limit - 1
        assert crew.straggler(10) is None
        clock.now += 2
        assert crew.straggler(10) is crew.children[1]
        crew.restart("late")
        clock.now = crew.start_at
        crew.start_if_due()


def test_only_a_process_that_is_not_ready_is_late(crew, clock):
    clock.now += 1000
    crew.greet(crew.children[1].assignment)
    assert crew.straggler(10) is crew.children[0]
    crew.greet(crew.children[0].assignment)
    clock.now += 1e6
    assert crew.straggler(10) is None


def test_a_wait_for_room_does_not_count(crew, clock):
    crew.children[0].process.started_at = None
    clock.now += 1e6
    assert crew.straggler(10) is None
