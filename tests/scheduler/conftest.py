"""Fixtures for the tests that simulate a worker."""

import pytest

pytest.register_assert_rewrite("simulation")


@pytest.fixture
def small_margin(monkeypatch):
    """So that these short sequences leave pages behind their windows."""
    for module in ("protocol.model", "scheduler.cache.kinds"):
        monkeypatch.setattr(f"stretto.{module}.WINDOW_MARGIN", 2)
    monkeypatch.setattr("stretto.scheduler.prefill.SHORT_PROMPT", 5)
    for name, tokens in (("END_MARGIN", 3), ("MIN_GAIN", 4), ("DECODING_INTERVAL", 8)):
        monkeypatch.setattr(f"stretto.scheduler.cache.recurrent.{name}", tokens)
