"""A real detokenizer process. The test plays the supervisor, the scheduler and the front."""

import subprocess
import sys
import tempfile

import numpy as np
import pytest
from fake_engine import engine_config
from tiny_models import EOS, VOCAB, smollm2_folder

from stretto.protocol.control import Directory, EngineInfo, Hello, Peer, ProcessConfig
from stretto.protocol.mailbox import Mailbox, encode
from stretto.protocol.model import ModelInfo
from stretto.protocol.options import Sampling, TextOptions
from stretto.protocol.sequences import (
    Committed,
    Deltas,
    Drop,
    Ending,
    Opening,
    SamplerOutput,
    Sequence,
)
from stretto.protocol.settings import Settings

MAIN = """
import sys, msgspec
from stretto.protocol.control import ProcessConfig
from stretto.tokenizer_proc.detokenizer.process import run
assert not {"torch", "transformers"} & set(sys.modules)
run(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=ProcessConfig))
"""
A, B, C = 81, 82, 83  # "a" to "c"


class FakePeers:
    def __init__(self, folder):
        self.supervisor, self.scheduler, self.front, self.next_front = self.mailboxes = [
            Mailbox(f"ipc://{folder}/box{i}", Hello | Drop | Deltas) for i in range(4)
        ]

    def receive(self, mailbox):
        assert mailbox.wait(60)
        return mailbox.receive()

    def announce(self, front):
        peers = [("front", None, front.address), ("scheduler", 0, self.scheduler.address)]
        peers = tuple(
            Peer(role, replica, 0, "host", 1, at, id=int(role == "front"))
            for role, replica, at in peers
        )
        self.scheduler.send(
            self.address, Directory(peers, EngineInfo(engine_config(), frozenset(), ()), "")
        )

    def commit(self, tokens, opened=(), ended=()):
        fields = {"request_id": "r", "front": 0, "prompt_ids": np.array([A], np.int32)}
        fields |= {
            "sampling": Sampling(max_tokens=9),
            "text": TextOptions(stream=True, stop=("b",)),
        }
        openings = [Opening(Sequence(id=i, **fields), 0) for i in opened]
        sampled = SamplerOutput(np.array(list(tokens.values()), np.int32))
        endings = [Ending(i, "length") for i in ended]
        self.scheduler.send(
            self.address, Committed(openings, [], np.array([*tokens]), sampled, endings)
        )

    def deltas(self, front):
        deltas = self.receive(front).deltas
        return {d.sequence_id: (d.text, d.finish and d.finish.reason) for d in deltas}


@pytest.fixture
def peers():
    model = ModelInfo(
        folder=str(smollm2_folder()),
        tokenizer_folder=str(smollm2_folder()),
        architecture="",
        model_type="",
        stored_dtype="",
        context=64,
        vocab_size=VOCAB,
        tokenizer_vocab_size=VOCAB,
        eos_ids=(EOS,),
        generation_defaults={},
    )
    with tempfile.TemporaryDirectory() as folder:
        peers = FakePeers(folder)
        process_config = ProcessConfig(
            role="detokenizer",
            replica=None,
            rank=0,
            settings=Settings(),
            model=model,
            supervisor=peers.supervisor.address,
            folder=folder,
        )
        with subprocess.Popen([sys.executable, "-c", MAIN], stdin=subprocess.PIPE) as process:
            try:
                process.stdin.write(encode(process_config))
                process.stdin.close()
                peers.address = peers.receive(peers.supervisor).peer.address
                yield peers
            finally:
                process.kill()
                for mailbox in peers.mailboxes:
                    mailbox.close()


def test_a_stop_string_and_a_fault_each_end_one_sequence(peers):
    peers.commit({1: A, 2: B, 3: VOCAB}, opened=[1, 2, 3])
    peers.announce(peers.front)
    assert peers.deltas(peers.front) == {1: ("a", None), 2: ("", "stop"), 3: ("", "error")}
    assert peers.receive(peers.scheduler) == Drop([2, 3])

    peers.announce(peers.next_front)
    peers.commit({1: C, 2: C, 3: C, 4: C}, ended=[1, 2, 3, 4])
    assert peers.deltas(peers.next_front) == {1: ("c", "length")}
