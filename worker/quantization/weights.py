"""Registers a layer's quantised matrices with the loader, and chooses how they are held."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch

from ...protocol.errors import StartError
from ..loading.loader import DUMMY_MATRIX, ComputedSource, WeightLoader
from ..loading.safetensors import StoredTensor, TensorInfo
from . import formats
from .formats import MatrixReader, StoredMatrix
from .matrix import FP8, FP8_BLOCK, QuantizedMatrix, concatenate, random_matrix
from .schemes import Format, Scheme

if TYPE_CHECKING:
    from .gemm import QuantizedGemm

Tensors = Mapping[str, StoredTensor] | None  # None for dummy weights


class Quantization(NamedTuple):
    """What layers need to know of a quantised model."""

    scheme: Scheme
    stored: Mapping[str, TensorInfo] | None  # None for dummy weights
    loader: WeightLoader
    dtype: torch.dtype
    device: torch.device
    invariant: bool

    def format_of(self, matrix: StoredMatrix, is_sensitive: bool) -> Format | None:
        """A sensitive matrix, such as a router's, is quantised only if it is stored so."""
        if self.stored is not None and self.scheme.default.name != "to-fp8":
            return formats.detect(matrix, self.scheme, self.stored)
        module = matrix.name.removesuffix(".weight")
        return None if is_sensitive or self.scheme.ignores(module) else self.scheme.default


class QuantizedWeights:
    """One GEMM's matrices: for each expert, or just once, the parts that lie below each other."""

    def __init__(
        self,
        quantization: Quantization,
        matrices: list[list[StoredMatrix]],
        columns: slice,  # this rank's
        is_sensitive: bool = False,
    ) -> None:
        self._quantization, self._columns = quantization, columns
        self._matrices = [
            [(part, quantization.format_of(part, is_sensitive)) for part in parts]
            for parts in matrices
        ]
        self._parts = [pair for parts in self._matrices for pair in parts]
        self.formats = {stored for _, stored in self._parts}
        outputs = sum(part.rows.stop - part.rows.start for part in matrices[0])
        self.shape = len(matrices), outputs, columns.stop - columns.start
        # A CPU has no kernels for them, and parts of several formats fit no one kernel.
        on_gpu = quantization.device.type == "cuda"
        self.stays_quantized = (
            on_gpu and len(self.formats) == 1 and None not in self.formats and not is_sensitive
        )
        for part, stored in self._parts:
            self._check_groups(part, stored)

    def dequantize_into(self, target: torch.Tensor) -> None:
        """`target` has `shape`."""

        def fill(tensors: Tensors) -> None:
            for matrix, parts in zip(target, self._read(tensors), strict=True):
                dense = [p.dequantize() if isinstance(p, QuantizedMatrix) else p for p in parts]
                for rows, part in zip(matrix.split([*map(len, dense)]), dense, strict=True):
                    rows.copy_(part)

        self._register(fill)

    @property
    def suits_fp8_kernels(self) -> bool:
        """Whether it is whole FP8 blocks on Hopper, which our own kernels take."""
        if not self.stays_quantized or torch.cuda.get_device_capability() != (9, 0):
            return False
        ((_, stored), *_), columns = self._parts, self._columns
        assert stored
        return (
            (stored.kind, stored.group, stored.block_rows) == ("fp8", FP8_BLOCK, FP8_BLOCK)
            and self._quantization.scheme.fp8_inputs
            and not any(
                edge % FP8_BLOCK for edge in [*self._row_edges, columns.start, columns.stop]
            )
        )

    @property
    def _row_edges(self) -> list[int]:
        return [edge for part, _ in self._parts for edge in (part.rows.start, part.rows.stop)]

    def as_fp8_blocks(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The codes, which have `shape`, and their scales as `kernels.fp8` lays them out."""
        (count, outputs, inputs), device = self.shape, self._quantization.device
        groups = inputs // FP8_BLOCK
        codes = torch.empty(self.shape, dtype=torch.uint8, device=device)
        scales = torch.zeros(count, outputs // FP8_BLOCK, -(-groups // 4) * 4, device=device)

        def fill(tensors: Tensors) -> None:
            for i, read in enumerate(self._read(tensors)):
                matrix = concatenate([part for part in read if isinstance(part, QuantizedMatrix)])
                codes[i] = matrix.codes
                scales[i, :, :groups] = matrix.scales[::FP8_BLOCK] * matrix.global_scale

        self._register(fill)
        return codes.view(FP8), scales

    def as_gemm(self, are_experts: bool) -> "QuantizedGemm":
        from .gemm import QuantizedGemm  # only a GPU has its kernels

        (stored,), (name, _, _, _) = self.formats, self._parts[0][0]
        assert stored
        if stored.group and any(edge % stored.block_rows for edge in self._row_edges):
            stored = stored._replace(block_rows=1)  # each output then keeps its block's scale

        def fused(tensors: Tensors) -> Iterator[QuantizedMatrix]:
            for read in self._read(tensors):
                parts = [part for part in read if isinstance(part, QuantizedMatrix)]
                if stored.reordered and not all(p.groups.equal(parts[0].groups) for p in parts):
                    raise StartError(f"{name} and the matrices fused with it differ in `g_idx`")
                yield concatenate(parts)

        gemm = QuantizedGemm(name, stored, self.shape, are_experts, self._quantization)
        self._register(lambda tensors: gemm.load(fused(tensors)))
        return gemm

    def _register(self, fill: Callable[[Tensors], None]) -> None:
        needed = {n.name: n for pair in self._parts for n in formats.needed_tensors(*pair)}
        size = self.shape[0] * self.shape[1] * self.shape[2]
        self._quantization.loader.add_computed(ComputedSource([*needed.values()], size, fill))

    def _read(self, tensors: Tensors) -> Iterator[list[QuantizedMatrix | torch.Tensor]]:
        for parts in self._matrices:
            yield [self._read_part(tensors, *pair) for pair in parts]

    def _read_part(
        self, tensors: Tensors, part: StoredMatrix, stored: Format | None
    ) -> QuantizedMatrix | torch.Tensor:
        device, index = self._quantization.device, (part.rows, self._columns)
        if tensors is not None:
            reader = MatrixReader(tensors, part, self._columns, device)
            return (
                reader.quantized(stored, self._quantization.scheme)
                if stored
                else reader.unquantized()
            )
        generator = torch.Generator(device).manual_seed(
            zlib.crc32(f"{part.name}{part.expert}".encode())
        )
        if stored:
            return random_matrix(stored, part.shape, index, generator)
        return torch.randn(part.shape, generator=generator, device=device)[index] * DUMMY_MATRIX.std

    def _check_groups(self, part: StoredMatrix, stored: Format | None) -> None:
        inputs, columns = part.shape[1], self._columns
        edges = {columns.start, columns.stop} - {0, inputs}
        if (
            stored
            and stored.group
            and any(stored.reordered or edge % stored.group for edge in edges)
        ):
            groups = "`desc_act` groups" if stored.reordered else f"groups of {stored.group} inputs"
            remedy = ", or --enable-expert-parallel" if ".experts." in part.name else ""
            raise StartError(
                f"--tensor-parallel-size would cut the {groups} that share a scale in {part.name}, "
                f"which has {inputs} inputs. Use fewer ranks{remedy}."
            )
