"""HuggingFaceTB/SmolVLM-256M-Instruct: a small trained vision model, on drawn pictures."""

import json

import pytest
import torch
import transformers
from http_calls import CHAT, post
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from servers import serving
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from vision_models import chat

pytestmark = [pytest.mark.trained, pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZE = {"size": {"longest_edge": 1024}}  # up to 5 tiles, where the default's 17 take a CPU minutes


def drawn(shape, colour):
    image = Image.new("RGB", (600, 290), "white")
    getattr(ImageDraw.Draw(image), shape)((190, 35, 410, 255), fill=colour)
    return image


CIRCLE, SQUARE = drawn("ellipse", "red"), drawn("rectangle", "blue")


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(MODEL, ignore_patterns=["onnx/*"])


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--device=cpu", "--mm-processor-kwargs", json.dumps(SIZE)) as server:
        yield server


def test_greedy_tokens_are_those_of_transformers(server, folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    images = Idefics3ImageProcessorPil.from_pretrained(folder, **SIZE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.Idefics3Processor(images, tokenizer, 64, tokenizer.chat_template)
    for parts in (
        (CIRCLE, "What is in this picture?"),
        ("Compare", SQUARE, "with", CIRCLE, "now."),
    ):
        options = {"max_tokens": 24, "temperature": 0, "return_token_ids": True}
        reply = post(server.url, CHAT, messages=chat(*parts), **options)
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        messages = [{"role": "user", "content": content}]
        inputs = processor(
            text=processor.apply_chat_template(messages, add_generation_prompt=True),
            images=[part for part in parts if not isinstance(part, str)],
            return_tensors="pt",
        )
        expected = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0].tolist()
        assert reply["prompt_token_ids"] + reply["choices"][0]["token_ids"] == expected


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (CIRCLE, {"colour": "red", "shape": "circle"}),
        (SQUARE, {"colour": "blue", "shape": "square"}),
    ],
)
def test_it_fills_a_schema_from_a_picture(server, image, expected):
    fields = {
        "colour": {"enum": ["red", "green", "blue", "yellow"]},
        "shape": {"enum": ["circle", "square", "triangle"]},
    }
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    schema["additionalProperties"] = False
    messages = chat(image, "Give the colour and the shape of the figure, as JSON.")
    options = {"max_tokens": 60, "temperature": 0, "structured_outputs": {"json": schema}}
    reply = post(server.url, CHAT, messages=messages, **options)
    assert json.loads(reply["choices"][0]["message"]["content"]) == expected
