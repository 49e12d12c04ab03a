"""Agent libraries, unmodified, against a model that was trained to call tools.

Their tests are in clients/, and run in the environment that `make test-trained` makes for them.
"""

import os
import subprocess
from pathlib import Path

import pytest
from servers import serving

pytestmark = [pytest.mark.trained, pytest.mark.timeout(1800)]

FOLDER = Path(__file__).parent / "clients"
PYTHON = os.environ.get(
    "STRETTO_TEST_CLIENTS_PYTHON", FOLDER.parents[2] / ".venv/clients/bin/python"
)
# The libraries are to talk to the server alone: no traces, and no lists fetched at import.
LISTS = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS")
QUIET = {f"LITELLM_LOCAL_{name}": "True" for name in (*LISTS, "POLICY_TEMPLATES")}
QUIET |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "OTEL_SDK_DISABLED": "true", "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def environment():
    flags = "--device=cpu --served-model-name=granite --api-key=sk-test --log-level=warning"
    flags += " --show-response-schema"
    with serving("ibm-granite/granite-4.0-350m", *flags.split()) as server:
        yield QUIET | {"STRETTO_URL": server.url, "STRETTO_API_KEY": "sk-test"}


@pytest.mark.parametrize("file", sorted(path.name for path in FOLDER.glob("*_loops.py")))
def test_a_librarys_loops(environment, file):
    options = "-q --tb=short --noconftest -p no:cacheprovider --rootdir=. -c"
    command = [PYTHON, "-m", "pytest", *options.split(), os.devnull, file]
    assert subprocess.run(command, cwd=FOLDER, env=environment).returncode == 0
