"""The benchmarks' clients, and the check that decides whether their replies count."""

import asyncio
import json

import pytest
from compare import throughput
from load import check_options_honoured, records_format


def check(text):
    reply = json.dumps({"choices": [{"text": text}]}).encode()
    check_options_honoured({"response_format": records_format()}, reply)


@pytest.mark.parametrize("repeated_prompt", ["", "rain \ufffd", "sn\ufffdw and rain\ufffd"])
def test_only_the_text_after_a_repeated_prompt_must_follow_the_schema(repeated_prompt):
    check(repeated_prompt + '[ {"name": "Ada", "note": "\ufffd!')
    for wrong in ("Once upon a time", '[{"age": 3', 'Sure: [{"name": "Ada"'):
        with pytest.raises(RuntimeError, match="ignores its schema"):
            check(repeated_prompt + wrong)


def test_the_comparison_runs_against_a_server(tiny_url):
    assert asyncio.run(throughput(tiny_url, "single", "seed", 1)) > 0
