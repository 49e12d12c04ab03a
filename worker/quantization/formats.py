"""Each stored format's tensors: how to recognise them, their shapes, and how to read them."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ...protocol.errors import StartError
from ..loading.loader import FLOATS, Needed
from ..loading.safetensors import StoredTensor, TensorInfo
from .matrix import QuantizedMatrix, quantize_to_fp8
from .schemes import Format, Scheme

# The ends of the names that a weight's other tensors have, in place of "weight".
COMPANIONS = (
    *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"),
    *("weight_packed", "weight_zero_point", "weight_g_idx", "qweight", "qzeros", "scales", "g_idx"),
)
# Inputs are scaled as they come, which is at least as exact as by these calibrated scales.
IGNORABLE = (
    r".*[._](input_scale|input_global_scale|input_zero_point|activation_scale|weight_shape)",
    r".*\.self_attn\.(\w+\.)?([qkv]_scale|[qkv]_zero_point|prob_scale|output_scale|kv_scale)",
)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word's eight columns, in order
_INT32, _BYTES, _E4M3 = ("I32",), ("U8",), ("F8_E4M3",)


class StoredMatrix(NamedTuple):
    """A checkpoint's matrix, by the name that it has in 16 bits, and this rank's rows of it."""

    name: str
    shape: tuple[int, int]
    rows: slice
    expert: tuple[int, int] | None = None  # in a tensor of stacked experts: which, of how many

    def named(self, end: str) -> str:
        """A stacked tensor's name has no "weight", so it is followed by what would follow that."""
        if self.name.endswith(".weight"):
            return self.name.removesuffix("weight") + end
        return self.name + end.removeprefix("weight")


def detect(matrix: StoredMatrix, scheme: Scheme, stored: Mapping[str, TensorInfo]) -> Format | None:
    """The format of the matrix's tensors, or None for 16 bits."""
    (outputs, inputs), default = matrix.shape, scheme.default

    def find(end: str) -> TensorInfo | None:
        return stored.get(matrix.named(end))

    def group_of(scales: TensorInfo | None, axis: int) -> int:
        count = scales.shape[axis] if scales and len(scales.shape) > 1 else -1
        if count == 1:
            return 0
        return (
            default.group
            if count < 1 or count == -(-inputs // (default.group or inputs))
            else inputs // count
        )

    weight, scales = find("weight"), find("weight_scale")
    if default.name == "to-fp8":
        return default
    if default.name in ("awq", "gptq"):
        return default._replace(group=group_of(find("scales"), -2)) if find("qweight") else None
    if (packed := find("weight_packed")) and packed.dtype == "I32":
        has_zeros = default.has_zeros or bool(find("weight_zero_point"))
        reordered = default.reordered or bool(find("weight_g_idx"))
        return Format("int4", group_of(scales, -1), 1, has_zeros, reordered)
    if packed:
        return Format("mxfp4", 32) if scales and scales.dtype == "U8" else Format("nvfp4", 16)
    if weight and weight.dtype == "U8":
        return Format("modelopt-nvfp4", 16)
    if not weight or weight.dtype != "F8_E4M3":
        return None
    suffix = (
        "_scale" if scales else "_scale_inv" if find("weight_scale_inv") else default.scale_suffix
    )
    scales = find(f"weight{suffix}")
    shape = scales.shape[bool(matrix.expert) :] if scales else ()
    if shape in ((), (1,), (1, 1)) and not (default.kind == "fp8" and default.group):
        return Format("fp8", block_rows=0, scale_suffix=suffix)
    if shape in ((outputs,), (outputs, 1)):
        return Format("fp8", scale_suffix=suffix)
    return Format("fp8", scheme.block[1], scheme.block[0], scale_suffix=suffix)


def needed_tensors(matrix: StoredMatrix, stored: Format | None) -> list[Needed]:
    (n, k), lead = matrix.shape, matrix.expert[1:] if matrix.expert else ()

    def need(end: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> Needed:
        return Needed(matrix.named(end), tuple((*lead, *shape) for shape in shapes), dtypes)

    if stored is None or stored.name == "to-fp8":
        return [need("weight", FLOATS, (n, k))]
    groups, words, scalar = -(-k // (stored.group or k)), -(-n // 8), [(), (1,), (1, 1)]
    match stored.name:
        case "fp8":
            shapes: list[tuple[int, ...]] = [(-(-n // (stored.block_rows or n)), groups)]
            if not stored.group:
                shapes += [(n,)] if stored.block_rows else scalar
            return [
                need("weight", _E4M3, (n, k)),
                need(f"weight{stored.scale_suffix}", FLOATS, *shapes),
            ]
        case "awq" | "gptq":
            return [
                need("qweight", _INT32, (k, words) if stored.name == "awq" else (-(-k // 8), n)),
                need("qzeros", _INT32, (groups, words)),
                need("scales", FLOATS, (groups, n)),
                *[need("g_idx", _INT32, (k,))._replace(optional=not stored.reordered)]
                * (stored.name == "gptq"),
            ]
        case "int4":
            return [
                need("weight_packed", _INT32, (n, -(-k // 8))),
                need("weight_scale", FLOATS, (n, groups)),
                *[need("weight_zero_point", _INT32, (words, groups))] * stored.has_zeros,
                *[need("weight_g_idx", ("I32", "I64"), (k,))] * stored.reordered,
            ]
    codes, global_scale = _FP4_TENSORS[stored.name]
    return [
        need(codes, _BYTES, (n, k // 2)),
        need("weight_scale", _E4M3 if global_scale else _BYTES, (n, groups)),
        *([need(global_scale, FLOATS, *scalar)] if global_scale else []),
    ]


_FP4_TENSORS = {
    "mxfp4": ("weight_packed", ""),
    "nvfp4": ("weight_packed", "weight_global_scale"),
    "modelopt-nvfp4": ("weight", "weight_scale_2"),
}


class MatrixReader:
    """Reads a rank's part of one matrix to the device. `needed_tensors` has been checked."""

    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        matrix: StoredMatrix,
        columns: slice,
        device: torch.device,
    ) -> None:
        self._tensors, self._matrix, self._device = tensors, matrix, device
        self._rows, self._columns = matrix.rows, columns

    def unquantized(self) -> torch.Tensor:
        return self._read("weight", self._rows, self._columns)

    def quantized(self, stored: Format, scheme: Scheme) -> QuantizedMatrix:
        rows, columns, (n, k) = self._rows, self._columns, self._matrix.shape
        if stored.name == "to-fp8":
            return quantize_to_fp8(self._read("weight", rows), columns)
        groups = torch.arange(k, device=self._device) // (stored.group or k)
        zeros, global_scale = None, 1.0
        if stored.name == "fp8":
            codes = self._read("weight", rows, columns).view(torch.uint8)
            scales = self._read(f"weight{stored.scale_suffix}").reshape(
                -1, -(-k // (stored.group or k))
            )
            scales = scales[torch.arange(n, device=self._device)[rows] // (stored.block_rows or n)]
            if not stored.block_rows:
                scales, global_scale = torch.ones_like(scales), scales[0].item()
        elif stored.name in ("awq", "gptq"):
            order = _AWQ_NIBBLES if stored.name == "awq" else None
            if stored.name == "awq":
                codes = self._nibbles("qweight", 1, columns, rows, order).T
            else:
                codes = self._nibbles("qweight", 0, columns, rows).T
                groups = self._groups("g_idx", stored, groups)
            scales = self._read("scales", slice(None), rows).T
            zeros = (
                self._nibbles("qzeros", 1, slice(None), rows, order).T + scheme.zero_offset
            ) & 15
            if not stored.has_zeros and (zeros != 8).any():
                raise StartError(f"{self._matrix.named('qzeros')} is not symmetric, as `sym` says")
            zeros = zeros if stored.has_zeros else None
        elif stored.name == "int4":
            codes = self._nibbles("weight_packed", 1, rows, columns)
            scales, groups = (
                self._read("weight_scale", rows),
                self._groups("weight_g_idx", stored, groups),
            )
            if stored.has_zeros:
                zeros = self._nibbles("weight_zero_point", 0, rows, slice(None))
        else:
            codes_name, global_name = _FP4_TENSORS[stored.name]
            codes, scales = (
                self._nibbles(codes_name, 1, rows, columns),
                self._read("weight_scale", rows),
            )
            if global_name:
                global_scale = self._read(global_name).item() ** (
                    -1 if stored.name == "nvfp4" else 1
                )
            else:
                scales = (scales.float() - 127).exp2()
        first = columns.start // (stored.group or k)
        used = slice(first, -(-columns.stop // (stored.group or k)))
        zeros = None if zeros is None else zeros[:, used]
        scales = scales[:, used].float()
        return QuantizedMatrix(
            stored.kind, codes, scales, groups[columns] - first, zeros, global_scale
        )

    def _read(self, end: str, *index: slice) -> torch.Tensor:
        tensor = self._tensors[self._matrix.named(end)]
        if expert := self._matrix.expert:
            values = tensor[(slice(expert[0], expert[0] + 1), *index)][0]
        else:
            values = tensor[index or ...]
        return values.to(self._device)

    def _nibbles(
        self, end: str, axis: int, rows: slice, columns: slice, order: list[int] | None = None
    ) -> torch.Tensor:
        """A part of a tensor that is packed along `axis`, with the lowest nibble first."""
        count = 8 if self._tensors[self._matrix.named(end)].get_dtype() == "I32" else 2
        index = [rows, columns]
        wanted, index[axis] = (
            index[axis],
            slice(index[axis].start // count, -(-index[axis].stop // count)),
        )
        packed = self._read(end, *index).movedim(axis, 1).contiguous().view(torch.uint8)
        nibbles = torch.stack([packed & 15, packed >> 4], 2).view(len(packed), -1, count)
        nibbles = (nibbles[..., order] if order else nibbles).flatten(1)
        return nibbles.narrow(1, wanted.start % count, wanted.stop - wanted.start).movedim(1, axis)

    def _groups(self, end: str, stored: Format, in_order: torch.Tensor) -> torch.Tensor:
        if (name := self._matrix.named(end)) not in self._tensors:
            return in_order
        groups = self._read(end).long()
        if not torch.equal(groups.sort().values if stored.reordered else groups, in_order):
            kind = "of equal size" if stored.reordered else "in order, as the config says they are"
            raise StartError(f"the groups of {name} are not {kind}")
        return groups
