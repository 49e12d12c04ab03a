"""Random MTP and EAGLE-3 heads in their published layouts, each with a plain torch reference.

A reference follows the papers: entry i has the model's hidden state i and token i + 1, at rotary
position i, and nothing is cached.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from architectures import CASES, TINY, write_checkpoint
from torch.nn import functional


def rms_norm(x, gain, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * gain


class Reference:
    @torch.inference_mode()
    def logits(self, token_ids, drafts):
        """The head's logits after a sequence and these draft tokens."""
        ids = torch.tensor([*token_ids, *drafts])
        features = self.features(ids[None, : len(token_ids) - 1])
        for _ in range(len(drafts) + 1):
            logits, outputs = self.run(ids[1 : len(features) + 1], features)
            features = torch.cat([features, outputs[-1:]])
        return logits


@dataclass
class Eagle3Reference(Reference):
    target: Any
    weights: dict
    config: dict
    tapped: tuple

    def norm(self, name, x):
        return rms_norm(x, self.weights[f"{name}.weight"], self.config["rms_norm_eps"])

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T

    def features(self, ids):
        states = self.target(ids, output_hidden_states=True).hidden_states
        tapped = torch.cat([states[index][0] for index in self.tapped], 1)
        if self.config.get("norm_before_fc"):
            tapped = self.norm("input_norm", tapped)
        if self.config.get("fc_norm"):
            parts = enumerate(tapped.chunk(3, 1))
            tapped = torch.cat([self.norm(f"fc_norm.{i}", each) for i, each in parts], 1)
        return self.linear("fc", tapped)

    def run(self, ids, x):
        config, weights, layer = self.config, self.weights, "midlayer"
        table = weights.get("embed_tokens.weight", self.target.get_input_embeddings().weight)
        normed = self.norm(f"{layer}.hidden_norm", x)
        both = torch.cat([self.norm(f"{layer}.input_layernorm", table[ids]), normed], 1)
        x, dim = normed if config.get("norm_before_residual") else x, config["head_dim"]
        q, k, v = (
            self.linear(f"{layer}.self_attn.{name}_proj", both)
            .view(len(x), -1, dim)
            .transpose(0, 1)
            for name in "qkv"
        )
        angles = torch.arange(len(x))[:, None] / config["rope_theta"] ** (
            torch.arange(0, dim, 2) / dim
        )
        q, k = (torch.complex(*each.chunk(2, -1)) * (1j * angles).exp() for each in (q, k))
        q, k = (torch.cat([each.real, each.imag], -1) for each in (q, k))
        seen = (
            torch.ones(len(x), len(x)).tril().triu(1 - config.get("sliding_window", len(x))).bool()
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        x = x + self.linear(f"{layer}.self_attn.o_proj", mixed.transpose(0, 1).flatten(1))
        normed = self.norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (self.linear(f"{layer}.mlp.{name}_proj", normed) for name in ("gate", "up"))
        x = x + self.linear(f"{layer}.mlp.down_proj", functional.silu(gate) * up)
        normed = self.norm("norm", x)
        logits = torch.full((config["vocab_size"],), -torch.inf)
        logits[weights["t2d"]] = self.linear("lm_head", normed[-1])
        return logits, normed if config.get("norm_output") else x


def write_eagle3(folder, target, layout="specforge", **fields):
    """`layout` is "specforge", "eagle" (a .bin file) or "speculators"."""
    of_target, generator = target.config.get_text_config(), torch.Generator().manual_seed(1)
    size, vocab, count = of_target.hidden_size, of_target.vocab_size, of_target.num_hidden_layers
    layer = {"model_type": "llama", "vocab_size": vocab, "hidden_size": size, "head_dim": 32}
    layer |= {"intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2}
    layer |= {"num_hidden_layers": 1, "max_position_embeddings": 32}
    layer |= {"rope_theta": 300.0, "rms_norm_eps": 1e-5}
    own = {"draft_vocab_size": vocab - vocab // 10} | fields
    shapes = {"self_attn.q_proj": (128, 2 * size), "self_attn.o_proj": (size, 128)}
    shapes |= {f"self_attn.{name}_proj": (64, 2 * size) for name in "kv"}
    shapes |= {"mlp.gate_proj": (80, size), "mlp.up_proj": (80, size), "mlp.down_proj": (size, 80)}
    norms = "input_layernorm", "hidden_norm", "post_attention_layernorm"
    shapes = {f"midlayer.{k}": v for k, v in (shapes | dict.fromkeys(norms, (size,))).items()}
    shapes |= {"fc": (size, 3 * size), "norm": (size,), "lm_head": (own["draft_vocab_size"], size)}
    if fields.get("fc_norm"):
        shapes |= {f"fc_norm.{index}": (size,) for index in range(3)}
    if fields.get("norm_before_fc"):
        shapes["input_norm"] = (3 * size,)
    if layout == "speculators":
        shapes["embed_tokens"] = vocab, size
    weights = {f"{name}.weight": random_weight(shape, generator) for name, shape in shapes.items()}
    ids = torch.randperm(vocab, generator=generator)[: own["draft_vocab_size"]].sort().values
    weights |= {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(vocab), ids)}

    (folder := Path(folder)).mkdir(exist_ok=True)
    stored, config = weights, {"architectures": ["LlamaForCausalLMEagle3"]} | layer | own
    if layout == "speculators":
        stored = {name.replace("midlayer", "layers.0"): each for name, each in weights.items()}
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer} | own
        own = {"norm_before_residual": True} | own
    if layout == "eagle":
        config["architectures"] = ["LlamaForCausalLM"]
        torch.save(stored, folder / "pytorch_model.bin")
    else:
        safetensors.torch.save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    tapped = fields.get("eagle_aux_hidden_state_layer_ids", (2, count // 2, count - 3))
    return Eagle3Reference(target, weights, layer | own, tapped)


def random_weight(shape, generator, neutral=1.0):
    values = torch.randn(shape, generator=generator)
    values = values / shape[1] ** 0.5 if len(shape) > 1 else neutral + values / 5
    return values.bfloat16().float()  # so that a GPU gets the very same weights


@dataclass
class MtpReference(Reference):
    target: Any
    decoder: Any  # transformers' model, with only the head's layer and final norm
    gains: list  # of the embedding's norm and the hidden state's
    projection: torch.Tensor

    def features(self, ids):
        return self.target.model(ids).last_hidden_state[0]

    def run(self, ids, x):
        parts = zip((self.target.get_input_embeddings()(ids), x), self.gains, strict=True)
        both = torch.cat([rms_norm(*part, self.decoder.config.rms_norm_eps) for part in parts], 1)
        out = self.decoder(inputs_embeds=(both @ self.projection.T)[None]).last_hidden_state[0]
        return self.target.lm_head(out[-1]), out


def write_with_mtp(folder, case, **overrides):
    """One of `architectures.CASES`, and as its head the layer of a second, one-layer model."""
    folder, (architecture, fields) = Path(folder), CASES[case]
    fields, is_glm = TINY | fields | overrides, architecture.startswith("Glm")
    count, size = fields["num_hidden_layers"], fields["hidden_size"]
    one_layer = {"first_k_dense_replace": 0} if is_glm else {"layer_types": ["full_attention"]}
    source = write_checkpoint(folder, architecture, **fields | one_layer | {"num_hidden_layers": 1})
    of_source = safetensors.torch.load((path := folder / "model.safetensors").read_bytes())
    declared = {"num_nextn_predict_layers" if is_glm else "mtp_num_hidden_layers": 1}
    target = write_checkpoint(folder, architecture, **fields | declared)

    own = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]
    prefix, layer = "mtp.", "mtp.layers.0."
    if is_glm:
        own = ["enorm", "hnorm", "eh_proj", "shared_head.norm"]
        prefix = layer = f"model.layers.{count}."
    decoder, generator = getattr(source.model, "language_model", source.model), torch.Generator()
    norms = [random_weight((size,), generator, neutral=float(is_glm)) for _ in range(2)]
    projection = random_weight((size, 2 * size), generator)
    head = zip(own, (*norms, projection, decoder.norm.weight.data), strict=True)
    stored = safetensors.torch.load(path.read_bytes())
    stored |= {f"{prefix}{name}.weight": each for name, each in head}
    for name, each in of_source.items():
        if "visual" not in name and (rest := name.partition(".layers.0.")[2]):
            stored[layer + rest] = each
    if is_glm:
        stored[f"{prefix}embed_tokens.weight"] = stored["model.embed_tokens.weight"].clone()
        stored[f"{prefix}shared_head.head.weight"] = stored["lm_head.weight"].clone()
    safetensors.torch.save_file(stored, path)
    return MtpReference(target, decoder, [each + (not is_glm) for each in norms], projection)
