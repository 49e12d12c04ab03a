"""The manual's links lead somewhere, its tables are the code's, and its examples run."""

import json
import os
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import flag_tables
import jsonschema
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from stretto.deploy.cli import parse
from stretto.deploy.config.flags import (
    ALWAYS_ON,
    FLAGS,
    NOT_TAKEN,
    settings_from,
    settings_from_flags,
)
from stretto.protocol.errors import StartError
from stretto.protocol.settings import Settings
from stretto.worker.models.registry import ARCHITECTURES

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    return [code for language, code in FENCED.findall(page.read_text()) if language in languages]


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def curl(page, url):
    """The request and the reply of the page's first curl."""
    command = next(code for code in blocks(page, "bash", "sh") if code.startswith("curl"))
    words = shlex.split(command.replace("localhost:8000", url))
    reply = subprocess.check_output(
        [*words, "--silent", "--fail"], env={"PATH": os.environ["PATH"]}
    )
    return json.loads(words[-1]), json.loads(reply)


def serve_settings(*words):
    return settings_from_flags(parse(["serve", *words])[0])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", README.read_text(), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


@pytest.mark.parametrize("page", flag_tables.PAGES, ids=lambda page: page.name)
def test_the_tables_of_flags_are_current(page):
    assert page.read_text() == flag_tables.renewed(page), "run `make docs`"


def test_the_table_of_architectures_is_the_registry_and_the_example_is_a_real_file():
    page = DOCS / "models.md"
    table = prose(page).partition("## Architectures")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", table, re.MULTILINE) == sorted(ARCHITECTURES)
    assert blocks(page, "python") == [(ROOT / "worker/models/qwen3.py").read_text()]


def test_every_command_parses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (config,) = blocks(DOCS / "configuration.md", "yaml")
    Path("server.yaml").write_text(config)
    code = "".join(block for page in PAGES for block in blocks(page, "bash", "sh"))
    commands = re.findall(r"^(?:\w+=\S+ )?stretto (.*)", code.replace("\\\n", ""), re.MULTILINE)
    commands += [f"serve {words}" for words in re.findall(r"make serve ARGS='(.*)'", code)]
    assert len(commands) > 20
    for command in commands:
        arguments, _ = parse(shlex.split(command, comments=True))
        if command.startswith("serve"):
            settings_from_flags(arguments)


@pytest.mark.parametrize("page", [README, DOCS / "structured-output.md"], ids=lambda p: p.name)
def test_the_first_request_gets_a_structured_reply(page, tiny_url):
    request, reply = curl(page, tiny_url)
    schema = request["response_format"]["json_schema"]["schema"]
    jsonschema.validate(json.loads(reply["choices"][0]["message"]["content"]), schema)


def test_the_other_requests_are_answered(tiny_url):
    assert curl(DOCS / "api.md", tiny_url)[1]["usage"]["completion_tokens"] > 0
    assert curl(DOCS / "admission.md", tiny_url)[1]["accepted"] == [True, False]
    request, reply = curl(DOCS / "speculation.md", tiny_url)
    assert len({choice["text"] for choice in reply["choices"]}) == request["n"]


def test_the_readmes_python_runs(tiny_url):
    (code,) = blocks(README, "python")
    names = {"__name__": "readme"}
    exec(code.replace("http://localhost:8000", tiny_url), names)
    assert isinstance(names["reply"].choices[0].message.parsed, names["Answer"])


def test_each_row_of_the_migration_table_is_taken_in_both_spellings():
    table = prose(DOCS / "migration.md").partition("## Flags")[2].partition("Any other")[0]
    setting_of = {spelling: flag.setting for flag in FLAGS for spelling in flag.spellings()}
    for switch in ("--no-enable-prefix-caching", "--disable-radix-cache"):
        setting_of[switch] = "enable_prefix_caching"
    rows = re.findall(r"^\|(.*?)\|(.*?)\|", table, re.MULTILINE)
    assert len(rows) > 20
    for row in rows:
        vllm, sglang = (set(re.findall(r"`(-[\w-]+)`", cell)) - {"--config"} for cell in row)
        settings = {setting_of[spelling] for spelling in vllm | sglang}
        assert len(settings) == 1 or not (vllm and sglang) or "speculative_config" in settings


def test_a_peers_other_flags_change_nothing_or_say_what_to_do(capsys):
    assert serve_settings(*(f"--{name}" for name in ALWAYS_ON)) == Settings()
    assert settings_from(dict.fromkeys(ALWAYS_ON, True)) == Settings()
    with pytest.raises(StartError, match="can only be on"):
        settings_from({"enable-chunked-prefill": False})
    for names, instead in NOT_TAKEN.items():
        for name in names.split():
            with pytest.raises(SystemExit):
                serve_settings("model", f"--{name}", "secret")
            assert capsys.readouterr().err.endswith(f"unknown flag --{name}. {instead}\n")
            with pytest.raises(StartError, match=re.escape(instead)):
                settings_from({name: "x"})


def test_every_requirement_has_a_pin_that_satisfies_it():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = dict(re.findall(r"^([\w.-]+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.M))
    for group in [project["dependencies"], *project["optional-dependencies"].values()]:
        for required in map(Requirement, group):
            assert pins[canonicalize_name(required.name)] in required.specifier, required
