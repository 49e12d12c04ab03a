"""Adapters take turns in the slots, under random arrivals, aborts, loads and isolations."""

import itertools
import random

import pytest
from fake_engine import make_sequence

from stretto.protocol.metrics import Meter
from stretto.scheduler.adapters import AdapterSlots
from stretto.scheduler.request import Request, WaitingQueue


class Replica:
    def __init__(self, count):
        self.waiting = WaitingQueue()
        self.adapters = AdapterSlots(count, self.waiting, Meter(0))
        self.contents, self.running, self.numbers = {}, [], itertools.count()

    def add(self, serial, priority=0):
        number = next(self.numbers)
        sequence = make_sequence(number, [1], 1, adapter_serial=serial, priority=priority)
        self.adapters.hold(request := Request(sequence, number))
        return request

    def load(self):
        if self.adapters.to_fetch:
            serial = self.adapters.to_fetch.pop(0)
            self.contents[self.adapters.slots[serial]] = serial
            self.adapters.loaded(serial)

    def step(self):
        self.adapters.assign()
        while request := self.waiting.first():
            self.waiting.pop()
            self.running.append(request)
        for serial in (request.sequence.adapter_serial for request in self.running):
            assert self.contents[self.adapters.slots[serial]] == serial

    def end(self, request):
        request.ended = True
        self.adapters.release(request)
        if request in self.running:
            self.running.remove(request)

    def suspend(self):
        while self.running:
            self.waiting.push(self.running.pop())
        self.adapters.suspend()


@pytest.mark.parametrize("seed", range(20))
def test_every_request_runs_on_its_own_adapter_and_ends(seed):
    rng, replica, requests = random.Random(seed), Replica(1 + seed % 3), []
    for _ in range(400):
        match rng.choices(["add", "load", "end", "suspend", "resume"], [8, 5, 6, 0.3, 1])[0]:
            case "add":
                requests.append(replica.add(rng.randint(1, 6), rng.choice([0, 0, 1])))
            case "load":
                replica.load()
            case "end" if live := [request for request in requests if not request.ended]:
                replica.end(rng.choice(rng.choice([live, replica.running or live])))
            case "suspend":
                replica.suspend()
            case "resume":
                replica.adapters.resume()
        replica.step()
    replica.adapters.resume()
    for _ in requests:
        replica.load()
        replica.step()
        while replica.running:
            replica.end(replica.running[0])
    assert all(request.ended for request in requests)
    assert replica.adapters.num_waiting == len(replica.waiting) == 0


def test_steady_traffic_on_all_slots_starves_no_adapter_and_stops_only_one():
    replica = Replica(2)
    for serial in (1, 2):
        replica.add(serial)
        replica.step()
        replica.load()
    replica.step()
    first, _ = replica.running
    third = replica.add(3)
    later = [replica.add(1), replica.add(2)]
    replica.step()
    assert [request in replica.running for request in (third, *later)] == [False, False, True]
    replica.end(first)
    replica.step()
    replica.load()
    replica.step()
    assert third in replica.running


def test_a_lost_adapter_gives_back_its_slot_and_its_requests():
    replica = Replica(1)
    doomed, other = replica.add(1), replica.add(2)
    replica.step()
    assert replica.adapters.lost(replica.adapters.to_fetch.pop()) == [doomed]
    replica.step()
    replica.load()
    replica.step()
    assert replica.running == [other]
