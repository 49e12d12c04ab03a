import pytest
import torch
from kernel_checks import DEVICE, DTYPES


@pytest.fixture(params=DTYPES, ids=str)
def randn(request):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=DEVICE).to(request.param)
