"""For tests of kernels against float64 torch: on the GPU if there is one, else interpreted."""

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPES = [torch.float16, torch.bfloat16] if ON_GPU else [torch.float16]


def assert_close(ours, expected):
    tolerance = 4 * torch.finfo(ours.dtype).eps
    torch.testing.assert_close(ours.double(), expected, rtol=tolerance, atol=tolerance)


def exact(value):
    """A float64 copy of a tensor, or of the tensors in a named tuple."""
    if isinstance(value, tuple):
        return type(value)(*map(exact, value))
    return (
        value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value
    )
