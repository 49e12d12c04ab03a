"""From files to logprobs, every vision model gives what transformers' processor and model do."""

import numpy as np
import pytest
import safetensors.torch
from architectures import write_checkpoint
from checkpoints import OUTPUT
from draft_heads import write_eagle3
from local_engine import LocalEngine
from msgspec.structs import replace
from vision_models import CONTEXT, IMAGE, VISION_CASES, VOCAB, VisionCheckpoint, data_url, picture

from stretto.protocol.control import EngineInfo
from stretto.protocol.options import FEATURES, pack_bias
from stretto.scheduler.request import Request
from stretto.tokenizer_proc.front.images.decoding import decode
from stretto.tokenizer_proc.front.images.jobs import from_base64
from stretto.tokenizer_proc.front.images.processors import ImageProcessor
from stretto.tokenizer_proc.front.prepare.preparer import RequestPreparer
from stretto.tokenizer_proc.front.prepare.prompts import PromptEncoder
from stretto.tokenizer_proc.front.request import (
    Conversation,
    ConversationMessage,
    FieldNames,
    GenerationRequest,
    ImageLayout,
    ImagePart,
    ImagesNeeded,
    SamplingOptions,
)

WIDE, TALL, OTHER = picture(0, (60, 23)), picture(1, (31, 70)), picture(2, (60, 23))
MESSAGES = [
    ("Look closely, please:\n", WIDE, "\nWhat is it?"),
    (TALL, WIDE, "or", TALL),
    ("Only text.",),
    ("Look closely, please:\n", OTHER, "\nWhat is it?"),  # the first one's very tokens
]


@pytest.fixture(scope="module", params=VISION_CASES)
def checkpoint(request, tmp_path_factory):
    return VisionCheckpoint(tmp_path_factory.mktemp("model"), request.param)


def prepared(engine, parts):
    """The sequence that a front would make of one message. The engine gets the pixels."""
    settings = replace(engine.config, skip_tokenizer_init=False)
    encoder = PromptEncoder(settings, engine.model)
    preparer = RequestPreparer(EngineInfo(settings, FEATURES, ()), engine.model, encoder, list)
    parts = [part if isinstance(part, str) else ImagePart(data_url(part)) for part in parts]
    request = GenerationRequest(
        request_id="",
        model=None,
        input=Conversation(messages=[ConversationMessage("user", parts)]),
        field_names=FieldNames(),
        sampling=SamplingOptions(max_tokens=1),
    )
    layouts, processor = {}, ImageProcessor(engine.model.vision)
    try:
        preparer.prepare([request])
    except ImagesNeeded as needed:
        for source in needed.sources:
            pixels = processor(decode(from_base64(source.url.partition(",")[2].encode())), "")
            engine.pixels[pixels.digest] = pixels
            layouts[source.key] = ImageLayout(pixels.digest, pixels.tokens, pixels.grid)
    return preparer.with_images(layouts).prepare([request]).sequences[0]


def generate(checkpoint, engine, messages=MESSAGES, **options):
    sequences = [prepared(engine, parts) for parts in messages]
    prompts, images = zip(*((s.prompt_ids.tolist(), s.images) for s in sequences), strict=True)
    outputs = engine.generate(prompts, OUTPUT, images=images, **options)
    for output, parts in zip(outputs, messages, strict=True):
        output.inputs = checkpoint.inputs(*parts)
    return outputs


def cramped(checkpoint):
    """Chunks end inside images, except where an image's tokens must be prefilled together."""
    whole = checkpoint.name in ("gemma4", "gemma4-unified")
    return {"block_size": 4, "max_num_batched_tokens": 72 if whole else 13}


def test_in_chunks_with_late_masks_and_then_cached(checkpoint):
    engine = LocalEngine(checkpoint.folder, late_masks=True, **cramped(checkpoint))
    checkpoint.check(first := generate(checkpoint, engine))
    assert not [line for line in engine.said if "not loaded" in line and ".head." not in line]
    assert first[0].prompt == first[3].prompt and first[0].top != first[3].top
    assert first[3].cached_tokens <= prepared(engine, MESSAGES[3]).images[0].start
    assert len(engine.fetched) == 3

    question = (*MESSAGES[0][:2], "\nWhat is it? " + "Say more. " * 8)
    checkpoint.check(generate(checkpoint, engine, [question]))
    checkpoint.check(again := generate(checkpoint, engine, [(*question[:2], question[2] + "Why?")]))
    assert again[0].cached_tokens >= prepared(engine, question).images[0].end
    assert len(engine.fetched) == 3


def test_preempted_on_two_ranks_with_drafts_and_a_small_encoder_cache(checkpoint):
    roomy = LocalEngine(checkpoint.folder, block_size=4)
    checkpoint.check(plain := generate(checkpoint, roomy))
    engine = LocalEngine(
        checkpoint.folder,
        drafts_from=[output.prompt + output.token_ids for output in plain],
        tensor_parallel_size=2,
        block_size=4,
        max_num_encoder_tokens=50,
        encoder_cache_tokens=roomy.model.vision.max_tokens,
        max_num_batched_tokens=80,
    )
    engine.preempts = 0.6
    checkpoint.check(generate(checkpoint, engine))
    totals = engine.totals()
    assert engine.scheduler.preemptions > 2 and totals.accepted > 0


def test_the_least_cache_has_room_for_a_whole_image_beside_the_window(tmp_path):
    checkpoint = VisionCheckpoint(tmp_path, "gemma4")
    sizes = {"block_size": 4, "max_model_len": 400}
    least = LocalEngine(tmp_path, **sizes).runner.spec.cache_tokens_for(400, 4)
    engine = LocalEngine(tmp_path, kv_cache_tokens=least, **sizes)
    checkpoint.check(generate(checkpoint, engine, [("word " * 30, *MESSAGES[1]), MESSAGES[0]]))


def test_a_hit_that_ends_inside_an_image(tmp_path, monkeypatch):
    """Its first pages may outlive the others. The rest then sees what is cached, and itself."""
    checkpoint = VisionCheckpoint(tmp_path, "gemma3", {"sliding_window": 100})
    engine, message = LocalEngine(checkpoint.folder, block_size=4), ("Look", WIDE, "here.")
    (span,) = prepared(engine, message).images
    generate(checkpoint, engine, [message])
    monkeypatch.setattr(Request, "reusable_tokens", span.start + 4)
    checkpoint.check(outputs := generate(checkpoint, engine, [message]))
    assert span.start < outputs[0].cached_tokens < span.end


def test_experts_that_are_stored_transposed_as_the_published_ones_are(tmp_path):
    checkpoint = VisionCheckpoint(tmp_path, "qwen3-vl-moe")
    stored = safetensors.torch.load((path := tmp_path / "model.safetensors").read_bytes())
    stored |= {name: each.mT.contiguous() for name, each in stored.items() if "experts" in name}
    safetensors.torch.save_file(stored, path)
    engine = LocalEngine(tmp_path, tensor_parallel_size=2)
    checkpoint.check(generate(checkpoint, engine, MESSAGES[:1]))


@pytest.mark.parametrize("trees", [{}, {"speculative_eagle_topk": 3, "speculative_num_steps": 2}])
def test_drafts_of_a_head_under_m_rope(tmp_path, trees):
    checkpoint = VisionCheckpoint(tmp_path, "qwen3-vl", {"num_hidden_layers": 7})
    sizes = {"vocab_size": VOCAB, "num_hidden_layers": 7, "max_position_embeddings": CONTEXT}
    write_eagle3(
        tmp_path / "head", write_checkpoint(tmp_path / "alike", "LlamaForCausalLM", **sizes)
    )
    flags = {"speculative_algorithm": "eagle3", "draft_model": str(tmp_path / "head")}
    engine = LocalEngine(tmp_path, speculative_tokens=5, **flags | trees)
    hot = {"temperature": 6.0, "seed": 3, "logit_bias": pack_bias({IMAGE: -1e9})}
    checkpoint.check(generate(checkpoint, engine, MESSAGES[:2], sampling=hot))
    assert engine.totals().accepted > 5


def test_prompt_logprobs(tmp_path):
    checkpoint = VisionCheckpoint(tmp_path, "qwen3-vl")
    engine = LocalEngine(checkpoint.folder, **cramped(checkpoint))
    (output,) = generate(checkpoint, engine, MESSAGES[1:2], score_prompts=True)
    logprobs = checkpoint.reference(**output.inputs).logits[0, :-1].log_softmax(-1).detach()
    expected = logprobs[np.arange(len(logprobs)), output.prompt[1:]]
    assert output.prompt_logprobs == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.gpu
def test_from_cuda_graphs_it_is_as_exact_as_transformers_in_bfloat16(checkpoint):
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 72, "sampling_backend": "torch"}
    engine = LocalEngine(checkpoint.folder, device="cuda", dtype="bfloat16", **sizes)
    checkpoint.check_against_bfloat16(generate(checkpoint, engine))


_WIDE_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
# Qwen3-VL-8B and Gemma 4 31B, each with few layers.
REAL_WIDTHS = {
    "qwen3-vl": (
        {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}
        | {"num_key_value_heads": 8, "head_dim": 128, "num_hidden_layers": 4}
        | {"rope_parameters": {"rope_theta": 5e6, "mrope_section": [24, 20, 20]}},
        _WIDE_TOWER
        | {"depth": 6, "num_heads": 16, "out_hidden_size": 4096}
        | {"deepstack_visual_indexes": [1, 3, 5]},
    ),
    "gemma4": (
        {"hidden_size": 5376, "intermediate_size": 21504, "enable_moe_block": False}
        | {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4}
        | {"head_dim": 256, "global_head_dim": 512, "sliding_window": 100}
        | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
        _WIDE_TOWER
        | {"num_hidden_layers": 6, "num_attention_heads": 16, "num_key_value_heads": 16}
        | {"head_dim": 72, "standardize": True},
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL_WIDTHS)
def test_at_real_width(tmp_path, name):
    text, tower = REAL_WIDTHS[name]
    checkpoint = VisionCheckpoint(tmp_path, name, text, {"vision_config": tower}, device="cuda")
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 128, "sampling_backend": "torch"}
    engine = LocalEngine(checkpoint.folder, device="cuda", dtype="bfloat16", **sizes)
    large = picture(3, (400, 250)), picture(4, (200, 330))
    messages = [("What is", large[0], "?"), (*large, "Compare them.")]
    checkpoint.check_against_bfloat16(generate(checkpoint, engine, messages))
