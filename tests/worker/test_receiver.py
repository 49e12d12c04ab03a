"""How a receiver cuts broadcasts into tensors, and writes them."""

import os
import pickle

import pytest
import safetensors.torch
import torch

from stretto.protocol.transfers import Packing, SentTensor
from stretto.worker.receiver.files import TensorFiles
from stretto.worker.receiver.groups import pickled_nccl_id
from stretto.worker.receiver.packing import plan_broadcasts

TENSORS = {
    "odd": torch.arange(3, dtype=torch.uint8),
    "long": torch.randn(5, 7),
    "scalar": torch.tensor(2.5),
    "half": torch.randn(9, dtype=torch.bfloat16),
}
SENT = [
    SentTensor(name, str(each.dtype).removeprefix("torch."), tuple(each.shape))
    for name, each in TENSORS.items()
]


@pytest.mark.parametrize(
    ("packing", "sizes"),
    [
        (Packing(), [3, 140, 4, 18]),
        (Packing("whole", 143), [147, 18]),
        (Packing("stream", 90), [80, 76, 34]),  # the second would end in 4 bytes of padding
    ],
)
def test_the_files_hold_the_tensors_of_each_packing(tmp_path, packing, sizes):
    flat = [each.reshape(-1).view(torch.uint8) for each in TENSORS.values()]
    if packing.kind == "stream":
        stream = torch.cat([torch.nn.functional.pad(each, (0, -len(each) % 16)) for each in flat])
        broadcasts = stream.split(80)
    else:
        broadcasts = torch.cat(flat).split(sizes)
    plan = [*plan_broadcasts(SENT, packing)]
    assert [size for size, _ in plan] == sizes
    with TensorFiles(SENT, {f"{tmp_path}/a": (0, 3)}) as files:
        for data, (_, pieces) in zip(broadcasts, plan, strict=True):
            for piece in pieces:
                files.write(piece.tensor, piece.start, data[piece.at : piece.at + piece.size])
    stored = safetensors.torch.load_file(tmp_path / "a")
    assert files.problem is None and stored.keys() == {"odd", "long", "scalar"}
    assert all(tensor.equal(TENSORS[name]) for name, tensor in stored.items())


def test_a_file_that_cannot_be_written_names_the_flag(tmp_path):
    with TensorFiles(SENT, {f"{tmp_path}/gone/a": (0, 1)}) as files:
        files.write(0, 0, TENSORS["odd"])
    assert "--weight-transfer-dir: No such file" in files.problem


def test_the_id_is_read_from_a_pickle_that_is_never_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    nccl_id = bytes(range(128))
    pickled = pickle.dumps([MakesFolder(), nccl_id])
    assert pickled_nccl_id(pickled) == nccl_id and not (tmp_path / "ran").exists()
    with pytest.raises(ValueError, match="no NCCL id"):
        pickled_nccl_id(pickle.dumps(b"short"))
