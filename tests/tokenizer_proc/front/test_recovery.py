"""The engine client against simulated replicas, which die over some requests or at random."""

import asyncio
import itertools
import random
from types import SimpleNamespace

import pytest
from fake_engine import engine_config, make_sequence
from http_calls import http, wait_until
from msgspec.structs import replace

from stretto.protocol.control import Directory, EngineInfo, Peer, ReplicaHealthy, Weights
from stretto.protocol.errors import RequestError
from stretto.protocol.grammars import CheckGrammar
from stretto.protocol.quarantine import EndIsolation, Isolate
from stretto.protocol.sequences import Answer, Delta, Drop, Finish, Submit
from stretto.protocol.sharing import with_repeats
from stretto.protocol.weights import Drained
from stretto.tokenizer_proc.front.engine import client
from stretto.tokenizer_proc.front.engine.client import EngineClient

ROWS = 4
# A request's `cache_salt` says when it kills: on arrival, when it gets a row, after one token of
# each run, or in the detokenizer.
POISONS = ["arrival", "row", "decode", "detokenizer"]


class Engine:
    """Also the client's mailbox. A sequence's token n is n."""

    address, process_config = "front", SimpleNamespace(id=0, rank=0, supervisor="supervisor")

    def __init__(self, replicas=1):
        self.gone, self.peers, self.inbox, self.told = set(), (), [], []
        self.ids, self.crashes, self.trials = itertools.count(1), 0, 0
        self.weights, self.next_weights = Weights("", "old"), None
        self.held, self.frozen = {}, {}  # by scheduler: each sequence's length, by its id
        self.sequences = {}
        self.up = [
            self.peer("detokenizer", None),
            *(self.peer("scheduler", r) for r in range(replicas)),
        ]
        self.info = EngineInfo(engine_config(data_parallel_size=replicas), frozenset(), ())
        self.client = EngineClient(self, self.directory())

    def peer(self, role, replica):
        peer = Peer(role, replica, 0, "", 0, str(number := next(self.ids)), number)
        self.held[peer.address] = {}
        return peer

    def directory(self):
        state = "draining" if self.next_weights else "serving"
        return Directory(tuple(self.up), self.info, "", self.weights, state, self.next_weights)

    def follow(self, directory):
        gone, self.peers = set(self.peers) - set(directory.peers), directory.peers
        self.gone |= {peer.address for peer in gone}
        return gone

    def send(self, address, message):
        self.inbox.append((address, message))

    def tell_supervisor(self, message):
        self.told.append(message)

    def crash(self, address):
        (peer,) = [each for each in self.up if each.address == address]
        self.crashes += 1
        self.up.remove(peer)
        self.client.update_directory(self.directory())
        self.up.append(self.peer(peer.role, peer.replica))
        self.client.update_directory(self.directory())

    def find(self, role):
        return [peer.address for peer in self.up if peer.role == role]

    def receive(self, address, message):
        match message:
            case Submit():
                for each in with_repeats(message.sequences):
                    if each.cache_salt == "arrival":
                        return self.crash(address)
                    self.sequences[each.id] = each
                    self.held[address][each.id] = len(each.resumed.token_ids) if each.resumed else 0
            case Drop():
                for sequence_id in message.sequence_ids:
                    self.held[address].pop(sequence_id, None)
            case Isolate():
                self.trials += 1
                self.frozen[address] = set(self.held[address])
                self.client.rpc.receive(Answer(call_id=message.call_id))
            case EndIsolation():
                del self.frozen[address]
            case CheckGrammar():
                self.crash(address)

    def step(self, address):
        held = self.held[address]
        running = [i for i in held if i not in self.frozen.get(address, ())][:ROWS]
        self.client.on_scheduled(running)
        poisons = {self.sequences[i].cache_salt for i in running}
        if "row" in poisons or "detokenizer" in poisons:
            return self.crash(address if "row" in poisons else self.find("detokenizer")[0])
        for sequence_id in running:
            done = held[sequence_id] + 1 == self.sequences[sequence_id].sampling.max_tokens
            finish, version = Finish("length") if done else None, self.weights.version
            delta = Delta(sequence_id, [held[sequence_id]], version[0], finish=finish)
            delta.weight_version = version
            held[sequence_id] += 1
            if done:
                del held[sequence_id]
            self.client.on_deltas([delta])
        if "decode" in poisons:
            self.crash(address)

    async def run_until(self, condition):
        for _ in range(100_000):
            await asyncio.sleep(0)
            if condition():
                return
            inbox, self.inbox = self.inbox, []
            for address, message in inbox:
                if address not in self.gone:
                    self.receive(address, message)
            for address in self.find("scheduler"):
                self.step(address)
        raise AssertionError("it never happened")

    def submit(self, tokens, n=1, poison=""):
        sequence = make_sequence(0, [1], tokens, cache_salt=poison)
        return self.client.submit([[sequence] * n], {})

    async def finish(self, generations):
        await self.run_until(lambda: all(g.failure or not g.running for g in generations))


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(client, "_WATCH_SECONDS", 0)


def is_whole(generation):
    tokens = [*range(generation.choices[0].sequence.sampling.max_tokens)]
    return not generation.failure and all(each.token_ids == tokens for each in generation.choices)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("poison", POISONS)
def test_only_the_requests_that_crash_a_process_fail(poison, replicas):
    async def scenario(rng):
        engine, innocent, guilty = Engine(replicas), [], []
        for number in range(30):
            if number in (5, 20):
                guilty.append(engine.submit(500, rng.randint(1, 3), poison))
            innocent.append(engine.submit(rng.choice([1, 3, 100]), rng.choice([1, 1, 6])))
            steps = itertools.count(-rng.randrange(3))
            await engine.run_until(lambda steps=steps: next(steps) >= 0)
        await engine.finish(innocent + guilty)
        assert all(map(is_whole, innocent))
        assert [generation.failure.status for generation in guilty] == [500, 500]
        assert engine.crashes <= 20
        if poison != "detokenizer":  # none of them brings the server nearer to giving up
            assert sum(isinstance(each, ReplicaHealthy) for each in engine.told) == engine.crashes

    for seed in range(10):
        asyncio.run(scenario(random.Random(seed)))


def test_a_long_queue_is_cleared_in_few_trials_after_crashes_that_nobody_caused():
    async def scenario():
        engine = Engine()
        generations = [engine.submit(2) for _ in range(1000)]
        for _ in range(2):
            engine.crash(engine.find("scheduler")[0])
        await engine.run_until(lambda: engine.trials == 1)
        await asyncio.sleep(0)
        engine.crash(engine.find("scheduler")[0])  # while one of them is alone
        await engine.finish(generations)
        assert all(map(is_whole, generations)) and engine.trials <= 12

    asyncio.run(scenario())


def test_a_request_that_makes_progress_outlives_any_number_of_crashes():
    async def scenario():
        engine = Engine()
        generation = engine.submit(1000)
        for length in range(70, 1000, 70):
            await engine.run_until(lambda length=length: generation.completion_tokens >= length)
            engine.crash(engine.find("scheduler")[0])
        await engine.finish([generation])
        assert is_whole(generation) and not engine.trials

    asyncio.run(scenario())


def test_a_call_that_crashes_the_replica_is_not_repeated_for_ever():
    async def scenario():
        engine = Engine()
        call = asyncio.create_task(engine.client.ask_any(CheckGrammar, constraint=None))
        await engine.run_until(call.done)
        assert isinstance(call.exception(), RequestError)
        assert engine.told == [ReplicaHealthy(0)] * engine.crashes

    asyncio.run(scenario())


def test_a_request_has_one_version_across_choices_replicas_and_crashes():
    async def scenario():
        engine = Engine(replicas=2)
        started, queued = engine.submit(10, n=20), engine.submit(10, n=2)
        await engine.run_until(lambda: started.completion_tokens)
        engine.next_weights = Weights("", "new", 1)
        engine.client.update_directory(engine.directory())
        late, aborted = engine.submit(10), engine.submit(10)
        aborted.abort()
        for address in engine.find("scheduler"):
            engine.crash(address)
        await engine.run_until(lambda: Drained(0, 1) in engine.told)
        assert not any(engine.held[address] for address in engine.find("scheduler"))
        engine.weights, engine.next_weights = engine.next_weights, None
        engine.client.update_directory(engine.directory())
        await engine.finish([queued, late])
        for generation, version in ((started, "old"), (queued, "new"), (late, "new")):
            assert {delta.text for _, delta in await generation.results()} == {version[0] * 10}
            assert is_whole(generation) and generation.weight_version == version
        assert aborted.choices[0].outcome == "abort"

    asyncio.run(scenario())


def test_health_needs_a_replica_and_a_detokenizer(start_front):
    front = start_front()
    whole = front.directory
    for peers, status in ((whole.peers[:1], 503), (whole.peers, 200), (whole.peers[1:], 503)):
        front.send(replace(whole, peers=peers))
        wait_until(lambda status=status: http.get(front.url + "/health").status_code == status)
