"""The check that decides whether a benchmark's replies count."""

import json

import pytest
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
