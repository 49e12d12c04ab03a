"""Embeddings, scores and classes over HTTP, the SDK and `stretto batch`."""

import json
import re

import numpy as np
import openai
import pytest
import tokenizers
import torch
import transformers
from http_calls import HELLO, http
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny_models import write_tiny_model

from stretto.client import BadRequestError
from stretto.deploy import launch
from stretto.deploy.cli import execute

TEXTS = ["Paris is in France.", "  Snow ☃ falls\n", "word " * 70, "a"]
QUERY = "Where is Paris?"
SMALL = {"device": "cpu", "max_num_batched_tokens": 32, "max_model_len": 256}
SMALL |= {"served_model_name": "m", "grammar_backend": "none"}


def with_special_tokens(folder):
    """A tokenizer that ends each text with a token, as Qwen3-Embedding's does, and no template."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A <|endoftext|>",
        pair="$A <|im_start|> $B <|endoftext|>",
        special_tokens=[("<|endoftext|>", 0), ("<|im_start|>", 1)],
    )
    wrapped = transformers.TokenizersBackend(tokenizer_object=tokenizer, pad_token="<|im_end|>")
    (folder / "special_tokens_map.json").unlink()
    wrapped.save_pretrained(folder)
    return folder


class Served:
    def __init__(self, client, judge):
        self.client, self.judge, self.url = client, judge, client.server_info()["url"]

    def post(self, path, status=200, **body):
        response = http.post(self.url + path, json=body)
        assert response.status_code == status, response.text
        return response.json()


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    base = with_special_tokens(write_tiny_model(tmp_path_factory.mktemp("base"), "qwen3"))
    stack = [modules.Transformer(str(base)), modules.Pooling(64, "lasttoken")]
    judge = SentenceTransformer(
        modules=[*stack, modules.Dense(64, 24), modules.Normalize()],
        prompts={"query": "Find: "},
        default_prompt_name="query",
        device="cpu",
    )
    judge.save(folder := str(tmp_path_factory.mktemp("embedder")))
    with launch(folder, **SMALL) as client:
        yield Served(client, judge)


def test_the_openai_package_gets_sentence_transformers_embeddings(embedder):
    create = openai.OpenAI(base_url=embedder.url + "/v1", api_key="none").embeddings.create
    expected = embedder.judge.encode(TEXTS)
    token_ids = [embedder.judge.tokenizer("Find: " + text).input_ids for text in TEXTS]
    for options in ({"input": TEXTS}, {"input": token_ids, "encoding_format": "float"}):
        reply = create(model="m", **options)
        np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-4)
        assert reply.usage.prompt_tokens == sum(map(len, token_ids))
    (short,) = create(model="m", input=TEXTS[0], dimensions=8).data
    judged = embedder.judge.encode(TEXTS[0], truncate_dim=8)
    np.testing.assert_allclose(short.embedding, judged / np.linalg.norm(judged), atol=1e-4)


def test_an_earlier_name_of_use_activation(embedder):
    (found,) = embedder.post("/v1/embeddings", input=QUERY, normalize=False)["data"]
    raw = embedder.client.embed(QUERY, use_activation=False).embedding
    assert found["embedding"] == pytest.approx(raw, abs=1e-5)
    assert np.linalg.norm(raw) != pytest.approx(1, abs=0.01)


def test_truncation_keeps_the_token_that_is_pooled(embedder):
    result = embedder.client.embed("word " * 9000, truncate_prompt_tokens=20)
    judge, limit = embedder.judge, embedder.judge.max_seq_length
    judge.max_seq_length = 20
    expected, judge.max_seq_length = judge.encode("word " * 9000), limit
    assert result.prompt_tokens == 20
    np.testing.assert_allclose(result.embedding, expected, atol=1e-4)


def test_an_embedding_model_scores_by_cosine(embedder):
    expected = embedder.judge.encode(TEXTS) @ embedder.judge.encode(QUERY)
    reply = embedder.post("/score", text_1=QUERY, text_2=TEXTS)
    assert [each["score"] for each in reply["data"]] == pytest.approx(expected, abs=1e-4)
    paired = embedder.client.score(TEXTS, TEXTS)
    assert [each.score for each in paired] == pytest.approx([1] * 4, abs=1e-5)


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/v1/embeddings", {"input": []}, "must not be empty"),
        ("/v1/embeddings", {"input": [[5], []]}, "index 1"),
        ("/v1/embeddings", {"input": ["a", "word " * 300]}, "index 1.*context"),
        ("/v1/embeddings", {"input": [10**6]}, "Token ids"),
        ("/v1/embeddings", {"input": "a", "dimensions": 25}, "at most 24"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "no room"),
        ("/v1/embeddings", {}, "exactly one"),
        ("/classify", {"input": "a"}, "can't classify"),
        ("/score", {"queries": ["a", "b"], "documents": TEXTS}, "as many"),
        ("/rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, "single text"),
        ("/v1/embeddings", {"input": "a", "instruction": "c"}, "single text"),
        ("/v1/embeddings", {"input": [5], "chat_template_kwargs": {"a": 1}}, "token ids get"),
        ("/v1/embeddings", {"messages": HELLO, "instruction": "c"}, "system message"),
        ("/v1/embeddings", {"input": "a", "add_generation_prompt": True}, "only with `messages`"),
        ("/v1/embeddings", {"input": "a", "normalize": True, "softmax": False}, "one option"),
        ("/v1/completions", {"prompt": "a"}, "generates no text"),
    ],
)
def test_refusals(embedder, path, body, reason):
    assert re.search(reason, embedder.post(path, 400, **body)["error"]["message"])


def test_a_model_that_generates_says_what_to_do(tiny_server):
    with pytest.raises(BadRequestError, match="--runner pooling"):
        tiny_server.embed("a")


def test_batches(embedder, tmp_path):
    bodies = {"/v1/embeddings": {"input": TEXTS[0]}, "/rerank": {"query": "a", "documents": TEXTS}}
    lines = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    assert not execute(
        ["batch", str(tmp_path / "in"), str(tmp_path / "out"), "--url", embedder.url]
    )
    records = map(json.loads, (tmp_path / "out").read_text().splitlines())
    replies = {record["custom_id"]: record["response"]["body"] for record in records}
    embedded, ranked = embedder.client.batch(bodies.values())
    assert embedded.embedding == pytest.approx(
        replies["/v1/embeddings"]["data"][0]["embedding"], abs=1e-5
    )
    assert [r.index for r in ranked] == [r["index"] for r in replies["/rerank"]["results"]]
    assert http.get(embedder.url + "/health_generate").status_code == 200


def test_a_reranker_made_of_an_lm(tiny_model, tmp_path):
    judge = CrossEncoder(str(tiny_model), device="cpu")
    judge.save(str(tmp_path))
    pairs = [(QUERY, text) for text in TEXTS]
    with launch(str(tmp_path), **SMALL) as client:
        expected, served = judge.predict(pairs), Served(client, judge)
        results = served.post("/v1/rerank", query=QUERY, documents=TEXTS, top_n=3)["results"]
        assert [each["index"] for each in results] == [*np.argsort(-expected)[:3]]
        for each in results:
            assert each["relevance_score"] == pytest.approx(expected[each["index"]], abs=1e-4)
            assert each["document"]["text"] == TEXTS[each["index"]]

        expected = judge.predict(pairs, prompt="Be fair.", activation_fn=torch.nn.Identity())
        found = client.score(QUERY, TEXTS, instruction="Be fair.", use_activation=False)
        assert [each.score for each in found] == pytest.approx(expected, abs=2e-4)
        assert found[-1].cached_tokens > 0

        cut = client.score(QUERY, "word " * 900, truncate_prompt_tokens=60)
        whole = client.score(QUERY, "word")
        same = "word" + " word" * (60 - whole.prompt_tokens)
        assert cut.score == pytest.approx(judge.predict([(QUERY, same)])[0], abs=1e-4)


def test_a_reward_model(tmp_path):
    folder = with_special_tokens(write_tiny_model(tmp_path, pad_token_id=2))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    torch.nn.init.normal_(model.score.weight, std=0.2)
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def reward(encoded):
        return model(torch.tensor([encoded.input_ids])).logits[0].detach()

    chat = [{"role": "user", "content": QUERY}, {"role": "assistant", "content": TEXTS[0]}]
    with launch(str(folder), **SMALL) as client:
        data = Served(client, model).post("/classify", input=TEXTS)["data"]
        for each, text in zip(data, TEXTS, strict=True):
            assert each["probs"] == pytest.approx(reward(tokenizer(text)).sigmoid(), abs=1e-4)
            assert (each["label"], each["num_classes"]) == ("LABEL_0", 1)
        # The template ends in the padding token, which transformers looks past.
        expected = reward(tokenizer.apply_chat_template(chat))
        assert client.classify(chat, use_activation=False).probs == pytest.approx(
            expected, abs=2e-4
        )
        expected = reward(tokenizer(QUERY, TEXTS[0])).sigmoid().item()
        assert client.score(QUERY, TEXTS[0]).score == pytest.approx(expected, abs=1e-4)
        with pytest.raises(BadRequestError, match="no --chat-template"):
            client.score(QUERY, TEXTS[0], instruction="Be fair.")
