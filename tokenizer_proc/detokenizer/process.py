"""The detokenizer's loop: it receives tokens from the schedulers, and sends deltas to its front."""

import gc
import time
from itertools import chain

from ...protocol.control import Directory, ProcessConfig
from ...protocol.mailbox import ProcessMailbox
from ...protocol.metrics import Poll, Samples
from ...protocol.sequences import Committed, Deltas, Drop
from ..tokenizer import load_tokenizer
from .batch import BatchDetokenizer
from .vocabulary import DecodingVocabulary

Incoming = Committed | Directory | Poll

READ_SECONDS = 0.02  # how long queued messages are read before deltas are sent


def run(process_config: ProcessConfig) -> None:
    mailbox: ProcessMailbox[Incoming] = ProcessMailbox(process_config, Incoming)
    model, vocabulary = process_config.model, None
    if not process_config.settings.skip_tokenizer_init:
        vocabulary = DecodingVocabulary(load_tokenizer(model.tokenizer_folder), model.vocab_size)
    detokenizer = BatchDetokenizer(vocabulary, model.eos_ids)
    gc.freeze()  # so that garbage collections skip the vocabulary
    gc.set_threshold(20_000)  # a step makes many objects, and reference counting frees them
    mailbox.say_hello()

    front: str | None = None
    schedulers: list[str] = []
    dead: set[int] = set()
    while True:
        awaited = [] if front and detokenizer.has_work else [mailbox.receive()]
        deadline = time.monotonic() + READ_SECONDS
        for message in chain(awaited, mailbox.drain()):
            match message:
                case Committed() if message.scheduler not in dead:
                    detokenizer.add(message)
                case Poll(number):
                    mailbox.tell_supervisor(Samples(process_config.id, number, []))
                case Directory():
                    dead |= {peer.id for peer in mailbox.follow(message)}
                    detokenizer.abandon(dead)
                    fronts = {peer.rank: peer.address for peer in message.find("front")}
                    front = fronts.get(process_config.rank)
                    schedulers = [peer.address for peer in message.find("scheduler")]
            if time.monotonic() > deadline:
                break
        if front is None:
            continue
        deltas, dropped = detokenizer.collect()
        if dropped:
            for scheduler in schedulers:  # a scheduler ignores ids that it doesn't have
                mailbox.send(scheduler, Drop(dropped))
        if deltas:
            mailbox.send(front, Deltas(deltas))
