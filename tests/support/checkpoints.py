"""A random checkpoint, with transformers' model of it as the judge of a `LocalEngine`'s outputs."""

import functools

import torch
from architectures import write_checkpoint
from reference import load_reference

OUTPUT = 20


class Checkpoint:
    def __init__(self, folder, architecture, fields):
        self.folder, self.reference = folder, write_checkpoint(folder, architecture, **fields)
        self.forward = functools.cache(self._forward)

    @classmethod
    def of(cls, folder):
        """For a checkpoint that is already written."""
        reference = load_reference(folder)
        reference.set_experts_implementation("eager")
        return cls.judged_by(reference, folder)

    @classmethod
    def judged_by(cls, reference, folder):
        self = cls.__new__(cls)
        self.folder, self.reference = folder, reference
        self.forward = functools.cache(self._forward)
        return self

    @torch.no_grad()
    def _forward(self, token_ids, dtype=torch.float32):
        model = self.reference
        for parameter in model.parameters():  # rotary frequencies are buffers, and stay exact
            parameter.data = parameter.data.to(dtype)
        ids = torch.tensor([token_ids], device=model.device)
        return model(ids).logits[0].float().log_softmax(-1).cpu()

    def logprobs(self, output, dtype=torch.float32):
        """transformers' logprobs of our alternatives for each output token, and of all tokens."""
        tokens, first = (*output.prompt, *output.token_ids), len(output.prompt)
        # With LongRoPE, a token's logits depend on the length that the sequence had.
        switch = getattr(self.reference.config, "original_max_position_embeddings", 0)
        rows = [
            self.forward(tokens[: switch if length <= switch else -1], dtype)[length - 1]
            for length in range(first, len(tokens))
        ]
        return torch.stack(rows).gather(1, torch.tensor(output.top_ids)), torch.stack(rows)

    def check(self, outputs):
        for output in outputs:
            expected, whole = self.logprobs(output)
            assert len(output.token_ids) == OUTPUT
            torch.testing.assert_close(torch.tensor(output.top), expected, atol=2e-4, rtol=0)
            torch.testing.assert_close(expected[:, 0], whole.amax(1), atol=2e-4, rtol=0)

    def check_against_bfloat16(self, outputs, judges=None):
        """`judges`: one for each output, if they differ."""
        pairs = [*zip(judges or [self] * len(outputs), outputs, strict=True)]
        exact, theirs = (
            torch.cat([judge.logprobs(output, *dtype)[0] for judge, output in pairs])
            for dtype in ((), (torch.bfloat16,))
        )
        ours = torch.cat([torch.tensor(output.top) for output in outputs])
        ours, theirs = (ours - exact).abs(), (theirs - exact).abs()
        print(
            f"error, median and mean: ours {ours.median():.4f} {ours.mean():.4f}, "
            f"transformers {theirs.median():.4f} {theirs.mean():.4f}"
        )
        assert ours.median() < 1.25 * theirs.median()
        assert ours.mean() < 2 * theirs.mean()  # the few tokens whose experts change weigh heavily
