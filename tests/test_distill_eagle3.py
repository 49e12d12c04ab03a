"""The script that distils an EAGLE-3 head, on tiny models."""

import json
import re

import safetensors.torch
import torch
import transformers
from architectures import VOCAB, write_checkpoint
from distill_eagle3 import ChatWriter, Distiller
from draft_heads import Eagle3Reference
from reference import load_reference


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


def test_chats_follow_the_template_and_only_replies_are_learned(tiny_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    writer = ChatWriter(load_reference(tiny_model), tokenizer, 60, None)
    writer.eos_ids = torch.arange(10_000, 25_000)  # so that a random model ends its turns
    ids, is_reply = writer.write(2)
    for row, replies in zip(ids, is_reply, strict=True):
        turns = re.findall(r"<\|im_start\|>(\w+)\n(.*?<\|im_end\|>)", tokenizer.decode(row), re.S)
        assert [role for role, _ in turns[:4]] == ["system", "user", "assistant", "user"]
        assert tokenizer.decode(row[replies]).startswith(turns[2][1])
