"""The one layout that every stored format is read into, and that kernels are packed from."""

from typing import Literal, NamedTuple

import torch

from .schemes import Format

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
FP8_BLOCK = 128  # of the blocks that our own kernels take
_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_MIDDLE = 8  # the zero point of symmetric 4-bit integers
_DUMMY_SCALES = {"fp8": 2e-4, "int4": 4e-3, "fp4": 2.0**-7}  # for weights of about 0.02


class QuantizedMatrix(NamedTuple):
    """A weight is (its code's value - its zero point) * its scale * `global_scale`."""

    kind: Literal["fp8", "int4", "fp4"]
    codes: torch.Tensor  # uint8 [outputs, inputs]: E4M3 bits, or one nibble a byte
    scales: torch.Tensor  # float32 [outputs, groups]
    groups: torch.Tensor  # int64 [inputs]: each input's group
    zeros: torch.Tensor | None = None  # uint8 [outputs, groups]
    global_scale: float = 1.0

    def dequantize(self) -> torch.Tensor:
        if self.kind == "fp8":
            values = self.codes.view(FP8).float()
        elif self.kind == "fp4":
            table = self.scales.new_tensor(_E2M1 + [-value for value in _E2M1])
            values = table[self.codes.int()]
        else:
            values = self.codes.float()
            values -= _MIDDLE if self.zeros is None else self.zeros[:, self.groups]
        return values.mul_((self.scales * self.global_scale)[:, self.groups])


def concatenate(parts: list[QuantizedMatrix]) -> QuantizedMatrix:
    """One below the other. They must have the same groups."""
    largest = max(part.global_scale for part in parts) or 1.0
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return parts[0]._replace(
        codes=torch.cat([part.codes for part in parts]),
        scales=torch.cat([part.scales * (part.global_scale / largest) for part in parts]),
        zeros=torch.cat(zeros) if zeros else None,
        global_scale=largest,
    )


def quantize_to_fp8(rows: torch.Tensor, columns: slice) -> QuantizedMatrix:
    """A scale for each output. It is taken over whole `rows`, so any rank count gives the same."""
    rows = rows.float()
    scales = rows.abs().amax(1, keepdim=True).clamp_(min=1e-30) / FP8_MAX
    scales = scales.bfloat16().float()  # as the kernel will have them
    codes = (rows[:, columns] / scales).clamp_(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)
    return QuantizedMatrix("fp8", codes, scales, codes.new_zeros(codes.shape[1], dtype=torch.long))


def random_matrix(
    stored: Format, shape: tuple[int, int], part: tuple[slice, slice], generator: torch.Generator
) -> QuantizedMatrix:
    """For `--load-format dummy`: this `part` of a random matrix."""
    device = generator.device
    if stored.kind == "fp8":
        values = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
        codes = values[part].clamp(-4, 4).mul_(100).to(FP8).view(torch.uint8)
    else:
        codes = torch.randint(16, shape, generator=generator, device=device, dtype=torch.uint8)[
            part
        ]
    outputs, inputs = codes.shape
    group = stored.group or inputs
    scales = torch.full((outputs, -(-inputs // group)), _DUMMY_SCALES[stored.kind], device=device)
    zeros = torch.full_like(scales, _MIDDLE, dtype=torch.uint8) if stored.has_zeros else None
    groups = torch.arange(inputs, device=device) // group
    return QuantizedMatrix(stored.kind, codes, scales, groups, zeros)
