import argparse

import pytest

from stretto.deploy.config.flags import add_flags, settings_from, settings_from_flags
from stretto.protocol.errors import StartError
from stretto.protocol.settings import Settings


def parse(*arguments):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    return settings_from_flags(parser.parse_args(arguments))


def test_the_flags_of_both_peers_mean_the_same():
    vllm = "m --max-model-len 99 --max-num-seqs 3 --max-num-batched-tokens 64 --block-size 4 "
    vllm += "--gpu-memory-utilization .5 --no-enable-prefix-caching --enforce-eager --seed 7"
    sglang = "--model-path m --context-length 99 --max-running-requests 3 --page-size 4 "
    sglang += "--chunked-prefill-size 64 --mem-fraction-static .5 --disable-radix-cache "
    sglang += "--disable-cuda-graph --random-seed 7"
    expected = Settings(
        model="m",
        max_model_len=99,
        max_num_seqs=3,
        max_num_batched_tokens=64,
        block_size=4,
        gpu_memory_utilization=0.5,
        enable_prefix_caching=False,
        enforce_eager=True,
        seed=7,
    )
    assert parse(*vllm.split()) == parse(*sglang.split()) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_over_the_config_file(tmp_path, encoding):
    lines = ["port: 9000", "context_length: 50", "revision: 1.10", "no-enable-prefix-caching: yes"]
    lines += ["observer: a:B", "seed:", "gpu-memory-utilization: .5"]
    (config := tmp_path / "c.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    assert parse("--config", str(config), "--max-model-len", "70") == Settings(
        port=9000,
        max_model_len=70,
        revision="1.10",
        enable_prefix_caching=False,
        observer=("a:B",),
        gpu_memory_utilization=0.5,
    )


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("max-num-seq: 3", "unknown setting max-num-seq; did you mean max-num-seqs"),
        ("port: 1\nport: 2", "line 2: port is given twice"),
        ("max-model-len: 1\ncontext-length: 2", "max-model-len is given twice"),
        ("port: 70000", "--port can't be '70000'"),
        ("max-num-seqs: 2.5", "--max-num-seqs can't be '2.5'"),
        ("dtype: int4", "expected one of auto"),
        ("- port", "must map flags to values"),
        ("port: [", "can't read"),
    ],
)
def test_a_bad_config_file_is_refused_by_name(tmp_path, content, complaint):
    (config := tmp_path / "c.yaml").write_text(content)
    with pytest.raises(StartError, match=complaint):
        parse("--config", str(config))


def test_a_syntax_error_names_its_line_without_quoting_a_secret(tmp_path):
    (config := tmp_path / "c.yaml").write_text('port: 1\napi-key: "hunter2')
    with pytest.raises(StartError, match="line 2") as refusal:
        parse("--config", str(config))
    assert "hunter2" not in str(refusal.value)


def test_keywords_are_checked_too():
    with pytest.raises(StartError, match="--gpu-memory-utilization can't be nan"):
        settings_from({"gpu_memory_utilization": float("nan")})


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--kv-cache-dtype auto", {}),
        ("--max-model-len 4k", {"max_model_len": 4000}),
        ("--max-model-len 4K", {"max_model_len": 4096}),
        ("--max-num-batched-tokens 32.3k", {"max_num_batched_tokens": 32300}),
        ("--max-model-len -1", {}),
        ("--max-model-len auto", {}),
        ("--served-model-name a b", {"served_model_name": "a", "served_model_alias": ("b",)}),
        (
            "m --served-model-name a org/b",
            {"model": "m", "served_model_name": "a", "served_model_alias": ("org/b",)},
        ),
        ("--served-model-name a org/m", {"model": "org/m", "served_model_name": "a"}),
        ('--default-chat-template-kwargs {"a":1}', {"default_chat_template_kwargs": {"a": 1}}),
        ('--allowed-origins ["*"]', {"allowed_origins": ["*"]}),
    ],
)
def test_vllms_spellings_of_values(words, expected):
    assert parse(*words.split()) == Settings(**expected)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--kv-cache-dtype fp8_e5m2", "expected one of auto"),
        ("--max-model-len -2", "--max-model-len can't be"),
        ("--allowed-origins *", "--allowed-origins takes JSON"),
        ("--default-chat-template-kwargs []", "Expected `object"),
    ],
)
def test_values_that_cannot_be_honoured(words, complaint):
    with pytest.raises(StartError, match=complaint):
        parse(*words.split())


def test_an_automatic_length_overrides_the_config_file(tmp_path):
    (config := tmp_path / "c.yaml").write_text("max-model-len: 2k\nserved-model-name: [a, b]")
    names = {"served_model_name": "a", "served_model_alias": ("b",)}
    assert parse("--config", str(config)) == Settings(max_model_len=2000, **names)
    assert parse("--config", str(config), "--max-model-len", "-1") == Settings(**names)
