"""The script that distils an EAGLE-3 head, on tiny models."""

import json
import re

import pytest
import safetensors.torch
import torch
import transformers
from architectures import VOCAB, write_checkpoint
from distill_eagle3 import ChatWriter, Distiller
from draft_heads import Eagle3Reference


def test_the_saved_head_drafts_what_it_was_trained_to(tmp_path):
    model = write_checkpoint(tmp_path, "LlamaForCausalLM", num_hidden_layers=7).requires_grad_(
        False
    )
    ids = torch.randint(VOCAB, (2, 20))
    distiller = Distiller(model, ids, torch.ones_like(ids, dtype=torch.bool), vocab_size=100)
    batch, optimizer = (
        next(distiller.batches(2)),
        torch.optim.Adam(distiller.head.parameters(), 3e-3),
    )
    for _ in range(60):
        optimizer.zero_grad()
        loss, hits = distiller.losses(*batch, depth=3)
        loss.backward()
        optimizer.step()
    assert hits.min() > 0.5

    distiller.save(folder := tmp_path / "head")
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    weights = {k: v.float() if v.is_floating_point() else v for k, v in stored.items()}
    config = json.loads((folder / "config.json").read_text())
    reference = Eagle3Reference(model, weights, config, (2, 3, 4))
    states = distiller.teach(ids)[0] * distiller.input_scales
    for depth, normed in enumerate(distiller.head(states, model.get_input_embeddings()(ids), 3)):
        expected = reference.logits(ids[0, :12].tolist(), ids[0, 12 : 12 + depth].tolist())
        ours = normed[0, 10].detach() @ distiller.lm_head.T
        torch.testing.assert_close(
            ours, expected[stored["d2t"] + torch.arange(100)], atol=0.05, rtol=0
        )


@pytest.mark.parametrize("is_given", [False, True])
def test_chats_follow_the_template_and_only_replies_are_learned(
    tiny_model, tiny_server, tmp_path, is_given
):
    tokenizer, given = transformers.AutoTokenizer.from_pretrained(tiny_model), tmp_path / "chats"
    given.write_text(json.dumps({"messages": [{"role": "user", "content": "Why?"}]}) + "\n\n")
    ids, is_reply = ChatWriter(tiny_server, tokenizer, 60, is_given and given).write(3)
    assert ids.shape == (3, 60)
    for row, replies in zip(ids, is_reply, strict=True):
        prompt = tokenizer.decode(row[: replies.int().argmax()])
        assert re.findall(r"<\|im_start\|>(\w+)\n", prompt) == ["system", "user", "assistant"]
        assert prompt.endswith("Why?" * is_given + "<|im_end|>\n<|im_start|>assistant\n")
        assert replies[-1]
