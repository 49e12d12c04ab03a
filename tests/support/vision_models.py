"""Tiny random vision models with their processors, and transformers as the judge of both."""

import base64
import io
from typing import NamedTuple
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from architectures import CASES, write_checkpoint
from checkpoints import Checkpoint
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

SPECIAL = ["<pad>", "<bos>", "<end>", "<image>", "<open>", "<close>", "<video>", "<audio>"]
SPECIAL += ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<row_1_col_1>"]
IMAGE, OPEN, CLOSE, VIDEO, AUDIO = range(3, 8)
VOCAB, CONTEXT = len(SPECIAL) + 257, 1024
TEMPLATE = (
    "<bos>{% for m in messages %}{{ m.role }}:\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{% if p.type == 'image' %}PLACEHOLDER"
    "{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

_TOWER = {"hidden_size": 48, "intermediate_size": 40, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 24}
_QWEN_TOWER = _TOWER | {"depth": 3, "num_heads": 2, "num_position_embeddings": 25}
_QWEN = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": OPEN,
    "vision_end_token_id": CLOSE,
    "vision_config": _QWEN_TOWER | {"out_hidden_size": 64, "deepstack_visual_indexes": [0, 2]},
}
_GEMMA4 = {"image_token_id": IMAGE, "boi_token_id": OPEN, "eoi_token_id": CLOSE}
_GEMMA4 |= {"video_token_id": VIDEO, "audio_token_id": AUDIO}
_GEMMA4_TOWER = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 24}
_GEMMA4_TOWER |= {"num_key_value_heads": 2, "position_embedding_size": 256}
_BIDIRECTIONAL = {"use_bidirectional_attention": "vision"}


def _mrope(*section, **more):
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": section, **more}
    return {"rope_parameters": rope}


# By name: the case of `architectures.CASES`, further fields of its decoder, and those beside it.
VISION_CASES = {
    "idefics3": (
        "Idefics3ForConditionalGeneration",
        {},
        {"image_token_id": IMAGE, "scale_factor": 2, "vision_config": _SIGLIP},
    ),
    "qwen3-vl": ("Qwen3VLForConditionalGeneration", _mrope(8, 4, 4), _QWEN),
    "qwen3-vl-moe": ("Qwen3VLMoeForConditionalGeneration", _mrope(4, 2, 2), _QWEN),
    "qwen3.5": (
        "Qwen3_5ForConditionalGeneration",
        _mrope(2, 1, 1, partial_rotary_factor=0.25),
        _QWEN,
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {},
        {"image_token_index": IMAGE, "boi_token_index": OPEN, "eoi_token_index": CLOSE}
        | {"mm_tokens_per_image": 9, "vision_config": _SIGLIP},
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration-experts",
        _BIDIRECTIONAL,
        _GEMMA4 | {"vision_config": _GEMMA4_TOWER | {"standardize": True}},
    ),
    "gemma4-small": (
        "Gemma4ForConditionalGeneration-experts",
        {"enable_moe_block": False, "hidden_size_per_layer_input": 8},
        _GEMMA4 | {"vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True}},
    ),
    "gemma4-unified": (
        "Gemma4UnifiedForConditionalGeneration",
        _BIDIRECTIONAL | {"sliding_window": 72},
        _GEMMA4 | {"vision_config": {"patch_size": 4, "mm_embed_dim": 40, "output_proj_dims": 40}},
    ),
}


def picture(seed, size=(50, 37)):
    """Smooth, so that JPEG keeps it well."""
    cells = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


def as_file(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image, media_type="image/png"):
    data = image if isinstance(image, bytes) else as_file(image)
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def chat(*parts, role="user"):
    """One message of texts and pictures, as OpenAI's clients send it."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return [{"role": role, "content": content}]


def _tokenizer():
    """A token for each byte, and one for two line breaks, which merge across an image's edge."""
    pieces = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("Ċ", "Ċ")])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    named = {"image_token": "<image>", "boi_token": "<open>", "eoi_token": "<close>"}
    named |= {"video_token": "<video>"}
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<pad>", extra_special_tokens=named
    )


def _processors(name, tower):
    """transformers' image processor, and the class and arguments of its whole processor."""
    patch, side = tower.get("patch_size"), tower.get("image_size")
    if name == "idefics3":
        sizes = {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}
        return Idefics3ImageProcessorPil(**sizes), "Idefics3", {"image_seq_len": 9}
    if name == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": side, "width": side})
        return images, "Gemma3", {"image_seq_length": 9}
    if name.startswith("gemma4"):
        images = transformers.Gemma4ImageProcessorPil(patch_size=patch, max_soft_tokens=70)
        return images, "Gemma4", {}
    size = {"shortest_edge": 16 * patch**2, "longest_edge": 400 * patch**2}
    return transformers.Qwen2VLImageProcessorPil(size=size, patch_size=patch), "Qwen3VL", {}


class _Gemma4Processor(NamedTuple):
    """What transformers' does with images. That one can't be imported without torchvision."""

    image_processor: object
    tokenizer: object

    def __call__(self, text, images, return_tensors):
        found = self.image_processor(images[0], return_tensors="pt") if images else {}
        first, *others = text[0].split("<image>")
        for count, after in zip(found.pop("num_soft_tokens_per_image", ()), others, strict=True):
            first += f"<open>{'<image>' * int(count)}<close>{after}"
        token_ids = self.tokenizer([first], return_tensors="pt").input_ids
        return {**found, "input_ids": token_ids, "mm_token_type_ids": (token_ids == IMAGE).long()}


class VisionCheckpoint(Checkpoint):
    def __init__(self, folder, name, text=None, outer=None, **options):
        case, own, usual = VISION_CASES[name]
        architecture, fields = CASES[case]
        fields = fields | own | {"vocab_size": VOCAB, "max_position_embeddings": CONTEXT}
        if "vocab_size_per_layer_input" in fields:
            fields["vocab_size_per_layer_input"] = VOCAB
        outer = usual | (outer or {})
        self.folder, self.name = folder, name
        self.reference = write_checkpoint(
            folder, architecture, outer=outer, **options, **fields | (text or {})
        )
        images, family, arguments = _processors(name, outer["vision_config"])
        tokenizer = _tokenizer()
        placeholder = {"Qwen3VL": "<open><image><close>", "Gemma3": "<open>"}.get(family, "<image>")
        tokenizer.chat_template = TEMPLATE.replace("PLACEHOLDER", placeholder)
        tokenizer.save_pretrained(folder)
        images.save_pretrained(folder)
        if name == "gemma4-unified":  # its own processor needs torchvision, and gives the same
            images.patch_size, images.pooling_kernel_size = 3 * images.patch_size, 1
        if family == "Gemma4":
            self.processor = _Gemma4Processor(images, tokenizer)
            return
        with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
            self.processor = getattr(transformers, f"{family}Processor")(
                image_processor=images, tokenizer=tokenizer, **arguments
            )

    def text_of(self, *parts):
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        return self.processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )

    def inputs(self, *parts):
        """What transformers makes of one message of texts and pictures."""
        pictures = [part for part in parts if not isinstance(part, str)]
        return self.processor(
            text=[self.text_of(*parts)],
            images=[pictures] if pictures else None,
            return_tensors="pt",
        )

    @torch.no_grad()
    def logprobs_after(self, inputs, token_ids, dtype=torch.float32):
        """[len(token_ids), vocabulary]: the distribution that each of them came from."""
        model, more = self.reference, torch.tensor([token_ids[:-1]], dtype=torch.long)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        given = {name: value for name, value in inputs.items() if name != "attention_mask"}
        for name in given.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            given[name] = torch.cat([given[name], more * (name == "input_ids")], 1)
        given = {name: value.to(model.device) for name, value in given.items()}
        if "pixel_values" in given:
            given["pixel_values"] = given["pixel_values"].to(dtype)
        model.model.rope_deltas = None
        logits = model(**given, use_cache=False).logits[0, -len(token_ids) :]
        return logits.float().log_softmax(-1).cpu()

    def logprobs(self, output, dtype=torch.float32):
        assert output.prompt == output.inputs["input_ids"][0].tolist()
        whole = self.logprobs_after(output.inputs, output.token_ids, dtype)
        return whole.gather(1, torch.tensor(output.top_ids)), whole
