"""Images through a real server: each API, the caches, URLs and files, refusals and crashes."""

import base64
import http.server as plain_http
import json
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import openai
import pytest
import torch
from http_calls import CHAT, post, refusal, wait_until
from servers import serving
from vision_models import IMAGE, VisionCheckpoint, as_file, chat, data_url, picture

from stretto.client import BadRequestError, Client
from stretto.deploy.config.checkpoint import read_checkpoint
from stretto.protocol.errors import StartError
from stretto.protocol.settings import Settings

FIRST, SECOND = picture(0), picture(1, (40, 64))
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}


class Files(plain_http.BaseHTTPRequestHandler):
    """/N.png is a picture, and /to/URL redirects."""

    def do_GET(self):
        self.server.asked.append(self.path)
        redirects = self.path.startswith(("/to/", "/loop"))
        self.send_response(302 if redirects else 404 if self.path == "/none" else 200)
        self.send_header("Location", self.path.removeprefix("/to/"))
        self.end_headers()
        if self.path == "/large":
            self.wfile.write(bytes(33 << 20))
        elif self.path.endswith(".png") and not redirects:
            self.wfile.write(as_file(self.server.picture))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """Two servers on this machine. Only the first is allowed."""
    servers = [plain_http.ThreadingHTTPServer(("127.0.0.1", 0), Files) for _ in range(2)]
    for each in servers:
        each.asked, each.picture, each.name = [], FIRST, f"127.0.0.1:{each.server_port}"
        each.handle_error = lambda *_: None
        threading.Thread(target=each.serve_forever, args=[0.01], daemon=True).start()
    yield servers
    for each in servers:
        each.shutdown()
        each.server_close()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return VisionCheckpoint(tmp_path_factory.mktemp("model"), "qwen3-vl")


@pytest.fixture(scope="module")
def server(checkpoint, hosts, tmp_path_factory):
    media = tmp_path_factory.mktemp("media")
    flags = ["--device=cpu", "--served-model-name=m", "--zmq-endpoint=tcp://127.0.0.1:*"]
    flags += [f"--allowed-local-media-path={media}", "--allowed-media-domains", hosts[0].name]
    flags += ['--limit-mm-per-prompt={"image": 12}', "--api-server-count=1", "--image-processes=1"]
    flags += [f"--allow-weight-updates={checkpoint.folder}"]
    with serving(checkpoint.folder, *flags, "--max-num-batched-tokens=64") as server:
        server.media = media
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.info()["zmq_endpoint"]) as client:
        yield client


def ask(server, messages, **options):
    reply = post(server.url, CHAT, messages=messages, return_token_ids=True, **GREEDY | options)
    return reply["prompt_token_ids"], reply["choices"][0]["token_ids"]


def about(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def assert_greedy(checkpoint, parts, token_ids):
    assert (
        checkpoint.logprobs_after(checkpoint.inputs(*parts), token_ids).argmax(1).tolist()
        == token_ids
    )


def test_chat_with_logprobs(server, checkpoint):
    parts = ("Compare", FIRST, SECOND, "please.")
    api = openai.OpenAI(base_url=server.url + "/v1", api_key="none")
    extra = {"return_token_ids": True, "ignore_eos": True}
    reply = api.chat.completions.create(
        model="m",
        messages=chat(*parts),
        temperature=0,
        max_tokens=6,
        logprobs=True,
        extra_body=extra,
    )
    inputs, choice = checkpoint.inputs(*parts), reply.choices[0]
    assert reply.prompt_token_ids == inputs.input_ids[0].tolist()
    assert reply.usage.prompt_tokens == len(reply.prompt_token_ids)
    expected = checkpoint.logprobs_after(inputs, choice.token_ids).amax(1).tolist()
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(expected, abs=2e-4)
    counted = post(server.url, "/tokenize", messages=chat(*parts))
    assert counted["tokens"] == reply.prompt_token_ids


def test_every_api_gives_the_same_reply(server, checkpoint, client):
    parts, url, data = (FIRST, "What?"), data_url(FIRST), as_file(FIRST)
    prompt, token_ids = ask(server, chat(*parts))
    assert_greedy(checkpoint, parts, token_ids)
    text = post(server.url, CHAT, messages=chat(*parts), **GREEDY)["choices"][0]["message"][
        "content"
    ]

    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
    reply = post(
        server.url, "/v1/responses", input=[{"role": "user", "content": content}], **GREEDY
    )
    assert reply["output"][0]["content"][0]["text"] == text

    source = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(data).decode()}
    content = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    api = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    asked = {"model": "m", "messages": [{"role": "user", "content": content}]}
    assert api.create(**asked, max_tokens=6, extra_body=GREEDY).content[0].text == text
    assert api.count_tokens(**asked).input_tokens == len(prompt)

    params = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
    written = checkpoint.text_of(*parts)
    once = checkpoint.processor.tokenizer(written).input_ids
    for given, image in (
        (("text", written), url),
        (("input_ids", once), [source["data"]]),
        (("input_ids", prompt), {"url": url}),
    ):
        reply = post(
            server.url, "/generate", **dict([given]), image_data=image, sampling_params=params
        )
        assert reply["output_ids"] == token_ids
    batch = {"text": [written, "Hello", written], "image_data": [data_url(SECOND), None, [url]]}
    replies = post(server.url, "/generate", **batch, sampling_params=params)
    assert replies[2]["output_ids"] == token_ids
    assert_greedy(checkpoint, (SECOND, "What?"), replies[0]["output_ids"])

    for part in (
        {"type": "image", "image": FIRST},
        {"type": "image_url", "image_url": {"url": data}},
    ):
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
        assert client.chat(messages, **GREEDY).token_ids == token_ids
    assert client.generate(written, image_data=FIRST, **GREEDY).token_ids == token_ids


def test_screenshots_in_tool_results_and_in_stored_responses(server):
    tokens = ask(server, chat(FIRST))[0].count(IMAGE) + 2
    call = {"type": "function_call", "call_id": "1", "name": "look"}
    shot = {"type": "input_image", "image_url": data_url(FIRST)}
    counts = []
    text = {"type": "input_text", "text": "Seen:"}
    for output in ([text], [text, shot]):
        items = [{"role": "user", "content": "Look."}, call]
        items.append({"type": "function_call_output", "call_id": "1", "output": output})
        reply = post(server.url, "/v1/responses", input=items, store=True, **GREEDY)
        counts.append(reply["usage"]["input_tokens"])
    assert counts[1] - counts[0] == tokens
    again = post(
        server.url, "/v1/responses", input="And?", previous_response_id=reply["id"], **GREEDY
    )
    assert again["usage"]["input_tokens_details"]["cached_tokens"] > counts[1] - 32

    shot = {"type": "image", "source": {"type": "url", "url": data_url(FIRST)}}
    counts = []
    text = {"type": "text", "text": "Seen:"}
    for content in ([text], [text, shot]):
        messages = [
            {"role": "user", "content": "Look."},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look"}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": content}],
            },
        ]
        counts.append(
            post(server.url, "/v1/messages/count_tokens", messages=messages)["input_tokens"]
        )
    assert counts[1] - counts[0] == tokens


def test_a_picture_is_decoded_and_encoded_once(server, client):
    def totals():
        return server.metric("images_total"), server.metric("encoded_images_total")

    image, other = picture(5), picture(6)
    (cached, processed, refused), (encoded,) = totals()
    first = client.chat(chat(image, "Describe it in some detail.", image), n=4, **GREEDY)[0]
    again = client.chat(chat(image, "Describe it in some other way."), **GREEDY)
    assert first.cached_tokens == 0 and again.cached_tokens > 32
    assert totals() == ([cached + 1, processed + 1, refused], [encoded + 1])
    assert client.chat(chat(other, "Describe it in some detail."), **GREEDY).cached_tokens == 0
    assert client.chat(chat(image, "Describe it."), cache_salt="a", **GREEDY).cached_tokens == 0
    post(server.url, "/reset_prefix_cache")
    client.chat(chat(image, "Describe it."), **GREEDY)
    assert totals()[1] == [encoded + 4]


def test_new_weights_encode_a_picture_again(server, checkpoint, client):
    ask(server, chat(FIRST))
    (encoded,) = server.metric("encoded_images_total")
    client.update_weights_from_disk(str(checkpoint.folder))
    assert client.chat(chat(FIRST), **GREEDY).cached_tokens == 0
    assert server.metric("encoded_images_total") == [encoded + 1]


def test_a_placeholder_in_the_text_stands_for_no_image(server, checkpoint):
    plain, _ = ask(server, chat("a", FIRST, "b"))
    prompt, _ = ask(server, chat("a<image>", FIRST, "b"))
    place = plain.index(IMAGE) - 1
    assert prompt == [*plain[:place], IMAGE, *plain[place:]]


def test_a_schema_and_beams(server, checkpoint):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    schema["additionalProperties"] = False
    body = {"messages": chat(FIRST, "How many?"), "max_tokens": 200, "temperature": 0}
    reply = post(server.url, CHAT, **body, structured_outputs={"json": schema})
    jsonschema.validate(json.loads(reply["choices"][0]["message"]["content"]), schema)
    body |= {"max_tokens": 4, "use_beam_search": True, "n": 3, "logprobs": True}
    for choice in post(server.url, CHAT, **body, return_token_ids=True)["choices"]:
        ids = choice["token_ids"]
        expected = checkpoint.logprobs_after(checkpoint.inputs(FIRST, "How many?"), ids)
        found = [each["logprob"] for each in choice["logprobs"]["content"]]
        assert found == pytest.approx(expected[torch.arange(len(ids)), ids].tolist(), abs=2e-4)


def test_truncation_drops_whole_images(server):
    messages = chat(FIRST, "and", SECOND, "then")
    prompt, _ = ask(server, messages)
    last = len(prompt) - prompt[::-1].index(IMAGE)
    keep = len(prompt) - last + ask(server, chat(SECOND))[0].count(IMAGE) + 1
    _, token_ids = ask(server, messages, truncate_prompt_tokens=keep)
    params = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
    same = {"input_ids": prompt[-keep:], "image_data": data_url(SECOND), "sampling_params": params}
    assert post(server.url, "/generate", **same)["output_ids"] == token_ids
    error = refusal(server.url, CHAT, messages=messages, truncate_prompt_tokens=keep - 2)
    assert "would cut an image" in error["message"]


def test_urls_are_fetched_only_from_allowed_hosts(server, hosts):
    allowed, other = hosts
    expected = ask(server, chat(FIRST))
    assert ask(server, about(f"http://{allowed.name}/a.png")) == expected
    assert ask(server, about(f"http://{allowed.name}/to/http://{allowed.name}/a.png")) == expected
    allowed.picture = SECOND
    assert ask(server, about(f"http://{allowed.name}/a.png")) == ask(server, chat(SECOND))
    for url, reason in (
        (f"http://{other.name}/a.png", "--allowed-media-domains"),
        (f"http://{allowed.name}@{other.name}/a.png", "--allowed-media-domains"),
        (f"http://{allowed.name}/to/http://{other.name}/a.png", "--allowed-media-domains"),
        (f"http://{allowed.name}/to/file://{server.media}/a.png", "has a file URL"),
        (f"http://{allowed.name}/loop", "redirected more than 5"),
        (f"http://{allowed.name}/none", "status 404"),
        (f"http://{allowed.name}/large", "over the limit"),
        ("a.png", "must be a URL"),
    ):
        assert reason in refusal(server.url, CHAT, messages=about(url))["message"], url
    assert other.asked == []


def test_files_are_read_only_in_the_allowed_folder(server, tmp_path):
    inside, outside = server.media / "a b.png", tmp_path / "a.png"
    for path in (inside, outside):
        FIRST.save(path)
    (server.media / "link.png").symlink_to(outside)
    os.mkfifo(server.media / "pipe")
    assert ask(server, about(inside.as_uri())) == ask(server, chat(FIRST))
    for path, reason in (
        (outside, "outside --allowed-local-media-path"),
        (server.media / "link.png", "outside"),
        (server.media / os.path.relpath(outside, server.media), "outside"),
        (server.media / "pipe", "not a regular file"),
        (server.media / "none.png", "No such file"),
    ):
        assert reason in refusal(server.url, CHAT, messages=about(f"file://{path}"))["message"]


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (chat(FIRST, as_file(FIRST)[:200]), "Image 2 of `messages` is a broken file"),
        (about("data:image/png;base64,A"), "Image 1 of `messages` is not valid base64"),
        (chat(picture(0, (900, 2))), "aspect ratio"),
        (chat(*[FIRST] * 13), "13 images, and a prompt may have 12"),
        (chat(*[picture(0, (90, 90))] * 12), "context length is 1024 .* 1200 for its images"),
        ([*chat("a"), *chat(FIRST, role="assistant")], "assistant's message"),
        ([{"role": "user", "content": [{"type": "video_url", "video_url": {}}]}], "no video"),
        ([{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}], "no audio"),
    ],
    ids=range(8),
)
def test_refusals(server, messages, reason):
    assert re.search(reason, refusal(server.url, CHAT, messages=messages)["message"])


def test_placeholders_must_match(client, tiny_server):
    for prompt, reason in (("Hi", "0 places"), ([9, 9], "0 times"), ("a<image>", "must not end")):
        with pytest.raises(BadRequestError, match=reason):
            client.generate(prompt, image_data=FIRST)
    with pytest.raises(BadRequestError, match="reads only text"):
        tiny_server.generate("a", image_data=FIRST)


def test_a_large_body_is_read_in_a_helper(server):
    padded = as_file(FIRST) + bytes(2**20)
    assert ask(server, chat(padded)) == ask(server, chat(FIRST))


def test_an_image_process_and_then_a_worker_are_killed(server, checkpoint):
    (front,) = server.processes("front")
    (decoder,) = (each for each in front.children() if "images" in each.cmdline()[-1])
    assert not any("torch" in each.path for each in (*decoder.memory_maps(), *front.memory_maps()))
    decoder.kill()
    parts = (picture(7), "What?")
    assert_greedy(checkpoint, parts, ask(server, chat(*parts))[1])
    assert server.recoveries()["helper_restart"] == 1

    (worker,), long = server.processes("worker"), {"max_tokens": 400}
    expected = ask(server, chat(*parts), **long)
    before = sum(server.metric("generation_tokens_total"))
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(ask, server, chat(*parts), **long)
        wait_until(lambda: sum(server.metric("generation_tokens_total")) > before)
        worker.send_signal(signal.SIGKILL)
        assert reply.result() == expected
    assert server.metric("resumed_requests_total") == [1]


def test_flags(checkpoint, tiny_model):
    def read(folder=checkpoint.folder, **flags):
        return read_checkpoint(Settings(model=str(folder), **flags)).vision

    assert (
        read().max_tokens == 100 and read(mm_processor_kwargs={"max_pixels": 640}).max_tokens == 10
    )
    assert read(language_model_only=True) is read(limit_mm_per_prompt={"image": 0}) is None
    for flags, reason in (
        ({"mm_processor_kwargs": {"fps": 2}}, "takes: min_pixels"),
        ({"mm_processor_kwargs": {"max_pixels": "many"}}, "Expected `int`"),
        ({"limit_mm_per_prompt": {"video": 1}}, "no video"),
        ({"allowed_media_domains": ("https://a.example",)}, "HOST or HOST:PORT"),
        ({"encoder_cache_tokens": 99}, "an image of 100 tokens"),
        ({"folder": tiny_model, "allowed_local_media_path": "."}, "served with images"),
    ):
        with pytest.raises(StartError, match=reason):
            read(**flags)
