"""Runs a draft head: beside each forward pass to fill its KV, and on its own to draft."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch

from ...protocol.errors import StartError
from ...protocol.model import ModelInfo
from ...protocol.settings import EngineConfig
from ..attention.tree import TreeAttention, TreeMask
from ..forward_batch import ForwardBatch
from ..layers.builder import ModelParts
from ..layers.draft_heads import DraftHead, Eagle3Head
from ..loading.safetensors import list_tensors
from ..model_runner import ModelRunner, weight_loader
from ..models.eagle3 import TORCH_WEIGHTS, Eagle3Config
from .head_cache import HeadCache


class HeadRunner:
    """A head has one layer, so its KV needs no attention, and a prompt costs it two GEMMs.

    It is sharded over the ranks as its target is.
    """

    def __init__(
        self, config: EngineConfig, info: ModelInfo, target: ModelRunner, folder: str | None
    ) -> None:
        """Loads the weights too. Without a folder they are random."""
        self._logits, tables = target.logits, target.tables
        with _as_safetensors(folder) as readable:
            self._build(config, info, target, readable)
            self.weights.load(readable) if readable else self.weights.load_dummy()
        self.tapped_layers = self.head.tapped_layers
        self.kv_cache.lay_out(frees_windows=False)
        self.kv_cache.allocate(0)
        self._attention = TreeAttention(self.kv_cache.specs[0], tables)
        windows = [spec.window for spec in target.kv_cache.specs if spec.window]
        if config.tree_rows and windows and min(windows) <= config.draft_depth:
            raise StartError("--speculative-num-steps must be below the model's sliding window")

        self.logit_count = self._logits.shape[1]
        if (vocabulary := self.head.vocabulary) is not None:
            # The last columns stand for the tokens that the head's vocabulary lacks.
            self.logit_count = count = len(vocabulary)
            rows = max(config.max_num_seqs, config.tree_rows * config.speculative_eagle_topk)
            self._reduced = self._logits.new_full((rows, (count // 64 + 1) * 64), -torch.inf)
            self._columns = vocabulary.new_full(self._logits.shape[1:], count)
            self._columns[vocabulary] = torch.arange(count, device=tables.device)

    def warm_up(self, tokens: int) -> None:
        """Nothing: its part in a forward pass is warmed up with the target's."""

    def capture(self) -> None:
        """Nothing: the speculators have the graphs in which it drafts."""

    def extend(self, batch: ForwardBatch, hidden: torch.Tensor) -> None:
        """Cache the KV of tokens that the target has run. `hidden` is what the head reads of it."""
        batch = self._own(batch.rows, batch.token_ids, batch.positions, batch.slots)
        self.head.cache_kv(self.kv_cache.shift(self.head.features(hidden, batch), batch), batch)

    def draft(
        self, mask: TreeMask, token_ids: torch.Tensor, previous: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Run the last entries of each tail. Returns the LM head's input, and their features.

        `previous` are their parents' features, or None if they are the roots.
        """
        width = mask.ancestors.shape[1]
        rows = mask.rows[:, None].expand(-1, width).flatten()
        slots = mask.tail_slots[0][:, -width:].flatten().contiguous()
        batch = self._own(rows.contiguous(), token_ids, mask.positions, [slots])
        # Position 0 has no position before it, so the head was never trained to see it.
        batch.attention = [self._attention.plan(mask._replace(first=1))]
        previous = self.kv_cache.previous(batch) if previous is None else previous
        return self.head.finish(*self.head.cache_kv(previous, batch), batch)

    def own_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Over the head's vocabulary."""
        buffer = self._logits if self.head.vocabulary is None else self._reduced
        return self.head.lm_head(hidden, buffer[:, : self.logit_count])

    def fill_logits(self, hidden: torch.Tensor) -> None:
        """Over the target's vocabulary, in the sampler's buffer."""
        count = len(self.own_logits(hidden))
        if self.head.vocabulary is not None:
            columns = self._columns.expand(count, -1)
            torch.gather(self._reduced[:count], 1, columns, out=self._logits[:count])

    def _build(
        self, config: EngineConfig, info: ModelInfo, target: ModelRunner, folder: str | None
    ) -> None:
        build, model = target.builder, target.model
        eagle = Eagle3Config.parse(info.draft.config) if info.draft else None
        names, head_config = (Eagle3Head, eagle) if eagle else (model, model.config)
        scheme = eagle.scheme if eagle else build.quantization and build.quantization.scheme
        self.weights, quantization = weight_loader(
            names.ignorable_weights,
            names.weight_renames,
            scheme,
            folder,
            config,
            build.tables.device,
        )
        # The root is run, and so are the drafts that are expanded at each depth but the last.
        self.max_tail = 1 + config.speculative_eagle_topk * (config.draft_depth - 1)
        scratch = max(config.max_num_seqs * config.draft_depth, config.tree_rows * self.max_tail)
        self.kv_cache = HeadCache(
            build.tables, build.dtype, head_config.hidden_size, config.speculative_tokens, scratch
        )
        parts = ModelParts(self.weights, self.kv_cache)
        build = replace(build, config=head_config, parts=parts, quantization=quantization)
        if eagle:
            stored = list_tensors(Path(folder), names.weight_renames) if folder else None
            self.head: DraftHead = Eagle3Head(
                build, eagle.tapped_layers(model.config), model, stored
            )
        else:
            self.head = model.build_mtp_head(build)
        (self._rotary,) = parts.rotaries.values()

    def _own(
        self,
        rows: torch.Tensor,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        slots: Sequence[torch.Tensor],
    ) -> ForwardBatch:
        batch = ForwardBatch.without_attention(rows, token_ids, positions, slots)
        batch.rotations[self._rotary] = self._rotary.look_up(batch)
        return batch


@contextlib.contextmanager
def _as_safetensors(folder: str | None) -> Iterator[str | None]:
    """A head that is published in torch's format is converted. Only its tensors are read."""
    if not folder or any(Path(folder).glob("*.safetensors")):
        yield folder
        return
    with tempfile.TemporaryDirectory() as converted:
        try:
            stored = torch.load(Path(folder, TORCH_WEIGHTS), "cpu", weights_only=True)
            tensors = {name: each.contiguous().clone() for name, each in stored.items()}
            safetensors.torch.save_file(tensors, Path(converted, "model.safetensors"))
        except Exception as error:  # torch's errors have no common base
            cause = str(error).partition("\n")[0]
            raise StartError(
                f"{folder} has no safetensors, and {TORCH_WEIGHTS} can't be read: {cause}"
            ) from None
        yield converted
