"""Distil an EAGLE-3 head for a chat model from that model's own output.

    python bench/distill_eagle3.py MODEL FOLDER [--minutes 5] [--chats FILE]
    stretto serve MODEL --speculative-algorithm eagle3 --draft-model FOLDER

It needs no dataset: a server of the model writes the questions as well as the replies. With
`--chats`, a JSONL file with `messages` in each line, it answers those instead. The head is then
trained to predict the model's distributions from its own earlier outputs, as it must when it
drafts. It is saved in the layout of SpecForge and the EAGLE repository.
"""

import argparse
import itertools
import json
import random
import time
from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn import functional

from stretto.client import StrettoError
from stretto.deploy import launch

# Half of the made-up prompts start with one of these, so that they cover more kinds of task.
OPENINGS = ["Write", "Write a short", "Write a Python function", "Explain", "Describe", "Tell me"]
OPENINGS += ["Give me", "List", "Summarize", "Compare", "Suggest", "Create", "Imagine", "Help me"]
OPENINGS += ["Rewrite", "What", "What is", "What are", "Why", "How", "How do I", "Who", "When"]
OPENINGS += ["Where", "Which", "Can you", "I need", "I am", "My", "If", "Is it", "Please"]
MAX_PROMPT_TOKENS = 64
REPLY_TEMPERATURES = (0.0, 0.0, 0.7, 1.0)  # rows take turns
GENERATING_SHARE = 0.25  # of the time
STEPS_PER_TEACHER_PASS = 4  # a small model's pass is bound by its launches, so it does several
KEPT_SHARE = 1 / 3  # of a GPU's memory, up to which the model's hidden states are kept
DEPTH_DISCOUNT = 0.8  # of the loss, for each further draft token


class ChatWriter:
    """Has a server of the model write chats of at most `length` tokens."""

    def __init__(self, client, tokenizer, length, chats_file):
        self.client, self.tokenizer, self.length, self.given = client, tokenizer, length, None
        if chats_file:
            lines = filter(str.strip, Path(chats_file).read_text("utf-8-sig").splitlines())
            self.given = itertools.cycle([json.loads(line)["messages"] for line in lines])

    def render(self, messages):
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )

    def complete(self, requests):
        for result in self.client.batch(requests, progress=False):
            if isinstance(result, StrettoError):
                raise result
            yield result

    def encode(self, texts):
        return self.tokenizer(texts, add_special_tokens=False).input_ids

    def questions(self, count):
        """The model goes on from the start of a user's turn."""
        start = self.render([{"role": "user", "content": "@@@"}]).partition("@@@")[0]
        openings = random.choices(OPENINGS + [""] * len(OPENINGS), k=count)
        options = {"max_tokens": min(MAX_PROMPT_TOKENS, self.length // 4), "temperature": 1.0}
        prompts = self.encode([start + opening for opening in openings])
        results = self.complete({"prompt": prompt} | options for prompt in prompts)
        pairs = zip(openings, results, strict=True)
        return [[{"role": "user", "content": opening + result.text}] for opening, result in pairs]

    def write(self, count):
        """Returns token ids, [chats, length], and which of them are replies."""
        chats = itertools.islice(self.given, count) if self.given else self.questions(count)
        prompts = [p for p in self.encode([*map(self.render, chats)]) if len(p) < self.length]
        replies = self.complete(
            {"prompt": prompt, "max_tokens": self.length - len(prompt), "temperature": temperature}
            for prompt, temperature in zip(prompts, itertools.cycle(REPLY_TEMPERATURES))
        )
        ids = torch.zeros(len(prompts), self.length, dtype=torch.int64)
        is_reply = torch.zeros_like(ids, dtype=torch.bool)
        for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
            end = len(prompt) + len(reply.token_ids)
            ids[row, :end] = torch.tensor([*prompt, *reply.token_ids])
            is_reply[row, len(prompt) : end] = True
        return ids, is_reply


class Head(nn.Module):
    """Its modules have the names under which they are saved."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        size, inner, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim

        def linears(**shapes):
            return nn.ModuleDict({k: nn.Linear(*v, bias=False) for k, v in shapes.items()})

        def norm():
            return nn.RMSNorm(size, config["rms_norm_eps"])

        self.fc, self.norm = nn.Linear(3 * size, size, bias=False), norm()
        attention = {"q_proj": (2 * size, queries), "o_proj": (queries, size)}
        self.midlayer = nn.ModuleDict(
            {
                "input_layernorm": norm(),
                "hidden_norm": norm(),
                "post_attention_layernorm": norm(),
                "self_attn": linears(k_proj=(2 * size, keys), v_proj=(2 * size, keys), **attention),
                "mlp": linears(
                    gate_proj=(size, inner), up_proj=(size, inner), down_proj=(inner, size)
                ),
            }
        )

    def forward(self, hidden_states, embeddings, depth):
        """Yields each draft position's normed output, [rows, length, size].

        At depth d, index i stands for token i + 1 + d, drafted from the model's states up to i. It
        attends to the entries of depth 0 up to i, and to its own index at the depths between.
        """
        layer, attention, mlp = self.midlayer, self.midlayer.self_attn, self.midlayer.mlp
        x, dim, length = self.fc(hidden_states).float(), self.config["head_dim"], len(embeddings[0])
        index, pairs = (torch.arange(n, device=x.device) for n in (length + depth, dim // 2))
        angles = index[:, None] / self.config["rope_theta"] ** (2 * pairs / dim)
        turns = torch.stack([angles.cos(), angles.sin()]).to(hidden_states.dtype)
        embedded, keys, values = layer.input_layernorm(embeddings.float()), [], []
        causal, own = index[:length, None] >= index[:length], index[:length, None] == index[:length]
        for d in range(depth):
            both = torch.cat([embedded.roll(-1 - d, 1), layer.hidden_norm(x)], -1)
            q, k, v = (
                attention[f"{name}_proj"](both).unflatten(2, (-1, dim)).transpose(1, 2)
                for name in "qkv"
            )
            q, k = (rotate(each, *turns[:, d : d + length]) for each in (q, k))
            keys.append(k.repeat_interleave(q.shape[1] // k.shape[1], 1))
            values.append(v.repeat_interleave(q.shape[1] // k.shape[1], 1))
            mixed = functional.scaled_dot_product_attention(
                q, torch.cat(keys, 2), torch.cat(values, 2), torch.cat([causal, *[own] * d], 1)
            )
            x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            normed = layer.post_attention_layernorm(x)
            x = x + mlp.down_proj(functional.silu(mlp.gate_proj(normed)) * mlp.up_proj(normed))
            yield self.norm(x)


def rotate(x, cos, sin):
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


class Distiller:
    """The head's LM head is the model's, cut down to the commonest tokens, and is not trained."""

    def __init__(self, model, ids, is_reply, vocab_size):
        self.model, self.ids, self.is_reply = model, ids, is_reply
        target = model.config.get_text_config()
        counts = ids[is_reply].bincount(minlength=target.vocab_size)
        self.vocabulary = counts.argsort(descending=True, stable=True)[:vocab_size].sort().values
        self.lm_head = model.get_output_embeddings().weight[self.vocabulary]
        layers, heads = target.num_hidden_layers, target.num_attention_heads
        self.taps = 2, layers // 2, layers - 3  # the inputs of these layers
        self.config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "vocab_size": target.vocab_size,
            "draft_vocab_size": len(self.vocabulary),
            "hidden_size": target.hidden_size,
            "intermediate_size": getattr(target, "intermediate_size", 3 * target.hidden_size),
            "num_attention_heads": heads,
            "num_key_value_heads": target.num_key_value_heads,
            "head_dim": getattr(target, "head_dim", None) or target.hidden_size // heads,
            "max_position_embeddings": target.max_position_embeddings,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "rope_theta": 100_000.0,
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
        }
        self.head = Head(self.config).to(model.device)
        states, final = self.teach(ids[:32])
        # A few of the model's dimensions are huge. Training sees each at unit size.
        self.input_scales = 1 / states[is_reply[:32]].float().square().mean(0).add(1e-6).sqrt()
        with torch.no_grad():
            self.head.norm.weight.fill_(final[is_reply[:32]].float().square().mean().sqrt())

    @torch.no_grad()
    def teach(self, ids):
        """The tapped hidden states side by side, and the final ones."""
        out = self.model.base_model(ids, output_hidden_states=True, use_cache=False)
        return torch.cat([out.hidden_states[i] for i in self.taps], -1), out.last_hidden_state

    def batches(self, rows):
        """The model's pass may cost more than training, so a GPU keeps its results for reuse."""
        order = torch.randperm(len(self.ids), device=self.ids.device)
        groups, kept = order.split(rows * STEPS_PER_TEACHER_PASS), {}
        room = KEPT_SHARE * torch.cuda.mem_get_info()[1] if order.is_cuda else 0
        while True:
            for index in torch.randperm(len(groups)).tolist():
                ids, is_reply = self.ids[groups[index]], self.is_reply[groups[index]]
                columns = kept.get(index) or (ids, is_reply, *self.teach(ids))
                if room and torch.cuda.memory_allocated() < room:
                    kept[index] = columns
                yield from zip(*(column.split(rows) for column in columns), strict=True)

    def losses(self, ids, is_reply, states, final, depth):
        """A loss with the gradient of the cross-entropy, and by depth, the share of top-1 hits."""
        wanted = functional.linear(final, self.lm_head).softmax(-1, dtype=final.dtype)
        embeddings, best = self.model.get_input_embeddings()(ids), wanted.argmax(-1)
        states, losses, agreements = (states * self.input_scales).to(states.dtype), [], []
        for d, normed in enumerate(self.head(states, embeddings, depth)):
            logits = functional.linear(normed[:, : -2 - d].detach(), self.lm_head)
            counted, later = is_reply[:, 2 + d :], slice(1 + d, -1)
            weights = counted / counted.sum().clamp(min=1)
            # The gradient of a cross-entropy is p - q. Stating it saves passes over the logits.
            with torch.no_grad():
                errors = logits.softmax(-1, dtype=logits.dtype).sub_(wanted[:, later])
                gradient = (errors @ self.lm_head) * weights[..., None]
                agreements.append(((logits.argmax(-1) == best[:, later]) * weights).sum())
            losses.append((normed[:, : -2 - d] * gradient).sum() * DEPTH_DISCOUNT**d)
        return sum(losses), torch.stack(agreements)

    def train(self, seconds, rows, depth, rate):
        matrices = [each for each in self.head.parameters() if each.ndim == 2]
        gains = [each for each in self.head.parameters() if each.ndim == 1]
        optimizers = [
            torch.optim.Muon(matrices, rate, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(gains, rate, (0.9, 0.95), weight_decay=0),
        ]
        device, started = self.model.device.type, time.monotonic()
        for step, batch in enumerate(self.batches(rows), 1):
            if (left := 1 - (time.monotonic() - started) / seconds) <= 0:
                return
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss, agreements = self.losses(*batch, depth)
            loss.backward()
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = rate * min(step / 30, left / 0.7, 1)
                optimizer.step()
                optimizer.zero_grad()
            if step % 200 == 0:
                by_depth = " ".join(f"{each:.2f}" for each in agreements.tolist())
                print(f"Step {step}, {left * seconds:.0f} s left: agrees at {by_depth}", flush=True)

    def save(self, folder):
        weights = self.head.state_dict() | {"lm_head.weight": self.lm_head}
        weights["fc.weight"] = weights["fc.weight"] * self.input_scales
        weights = {name: each.bfloat16().cpu() for name, each in weights.items()}
        ids = self.vocabulary.cpu()
        weights["d2t"] = ids - torch.arange(len(ids))
        weights["t2d"] = torch.isin(torch.arange(self.config["vocab_size"]), ids)
        folder.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(weights, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=5, help="of generating and training")
    parser.add_argument("--chats", help="JSONL file of chats to continue")
    parser.add_argument("--length", type=int, default=256, help="tokens of a chat")
    parser.add_argument("--vocab-size", type=int, default=16384, help="of the head")
    parser.add_argument("--depth", type=int, default=3, help="draft tokens that are trained")
    parser.add_argument("--batch-size", type=int, default=48, help="chats in a training step")
    parser.add_argument("--learning-rate", type=float, default=4e-3)
    parser.add_argument("--kv-cache-tokens", type=int, help="of the server that writes the chats")
    args = parser.parse_args(arguments)

    tokenizer, seconds = transformers.AutoTokenizer.from_pretrained(args.model), 60 * args.minutes
    settings = {"max_model_len": args.length, "kv_cache_tokens": args.kv_cache_tokens}
    with launch(args.model, grammar_backend="none", spare_processes=False, **settings) as client:
        writer, written = ChatWriter(client, tokenizer, args.length, args.chats), []
        count = 8 * client.server_info()["settings"]["max_num_seqs"]
        deadline = time.monotonic() + GENERATING_SHARE * seconds
        while not written or time.monotonic() < deadline:
            written.append(writer.write(count))
    device, dtype = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
    ids, is_reply = (torch.cat(each).to(device) for each in zip(*written, strict=True))
    if not len(ids):
        raise SystemExit(f"The chats leave no room for replies in --length {args.length} tokens.")
    print(f"Wrote {len(ids):,} chats, with {is_reply.sum():,} tokens of replies", flush=True)

    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile for every length
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    distiller = Distiller(model.to(device).requires_grad_(False), ids, is_reply, args.vocab_size)
    training = (1 - GENERATING_SHARE) * seconds
    distiller.train(training, args.batch_size, args.depth, args.learning_rate)
    distiller.save(args.folder)


if __name__ == "__main__":
    main()
