"""Beam search.

Each live beam is a request that computes the top logprobs of one position, and is then idle. Once
all are idle, the best continuations become the next beams, forked from their parents' pages.
"""

from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from msgspec.structs import replace

from ..protocol.errors import Failure
from ..protocol.options import MAX_LOGPROBS_AT_ONCE, LogprobOptions
from ..protocol.sequences import Ending, Logprobs, SamplerOutput
from ..protocol.stopping import StopRule
from .request import Request, WaitingQueue
from .running import RunningBatch


@dataclass(frozen=True, slots=True)
class Hypothesis:
    """An output, as its last token and the hypothesis before it."""

    parent: "Hypothesis | None" = None
    options: Logprobs | None = None  # the top logprobs at its last position
    choice: int = 0  # its last token's place among the options
    length: int = 0
    logprob: float = 0.0  # of all its tokens
    stopped: bool = False

    @property
    def token_id(self) -> int:
        assert self.options
        return int(self.options.top_ids[0, self.choice])

    def chain(self) -> list["Hypothesis"]:
        """The hypothesis that ends at each of its tokens, in order."""
        links, link = [], self
        while link.parent:
            links.append(link)
            link = link.parent
        return links[::-1]


class BeamSearch:
    """`members` are the request's choices, best first. The first is also the first beam."""

    def __init__(self, members: list[Request], eos_ids: tuple[int, ...]) -> None:
        self.members = members
        self.lead = lead = members[0]
        sampling, asked = lead.sequence.sampling, lead.sequence.logprobs or LogprobOptions()
        assert lead.sequence.beam
        self._length_penalty = lead.sequence.beam.length_penalty
        self._max_tokens = sampling.max_tokens
        self._stop_rule = StopRule(sampling, eos_ids, bool(lead.sequence.constraint))
        self._finished: list[Hypothesis] = []
        self._candidates: list[tuple[Request, Hypothesis]] = []
        self.live = {lead: Hypothesis()}
        self.idle: set[Request] = set()
        lead.logprobs = replace(asked, top=max(2 * len(members), asked.top or 0))
        for member in members:
            member.search = self

    def add_candidates(self, beam: Request, drawn: SamplerOutput) -> bool:
        """Take the beam's best 2n tokens, so that n go on if some stop. True if all are idle."""
        assert self.lead.logprobs and drawn.logprobs
        record, satisfied = drawn.logprobs, drawn.satisfied is None or bool(drawn.satisfied[0])
        top, picks = self.lead.logprobs.top, len(self.lead.logprobs.token_ids)
        record = Logprobs(
            record.chosen,
            record.ranks,
            record.top_ids[:, :top],
            record.top[:, :top],
            record.picked[:, :picks],
        )
        parent, width = self.live[beam], 2 * len(self.members)
        options = zip(record.top_ids[0, :width].tolist(), record.top[0].tolist(), strict=False)
        for choice, (token_id, logprob) in enumerate(options):
            if logprob > -np.inf:
                stops = self._stop_rule.stops(token_id, parent.length, satisfied)
                total = parent.logprob + logprob
                child = Hypothesis(parent, record, choice, parent.length + 1, total, stops)
                self._candidates.append((beam, child))
        self.idle.add(beam)
        return len(self.idle) == len(self.live)

    def select(self) -> list[tuple[Request, Hypothesis]]:
        """Once all beams are idle: the next ones, each with its parent. Empty at the end."""
        width, order = len(self.members), {beam: i for i, beam in enumerate(self.live)}
        candidates = sorted(self._candidates, key=lambda pair: (-pair[1].logprob, order[pair[0]]))
        self._candidates, self.live, self.idle = [], {}, set()
        going = [(beam, child) for beam, child in candidates if not child.stopped][:width]
        self._finished += [child for _, child in candidates if child.stopped]
        if going and going[0][1].length == self._max_tokens:
            self._finished += [child for _, child in going]
            going = []
        self._finished = sorted(self._finished, key=self._score, reverse=True)[:width]
        if going and len(self._finished) == width:
            best = going[0][1]  # its logprob can only fall
            bound = max(
                best.logprob / n**self._length_penalty for n in (best.length, self._max_tokens)
            )
            if bound < self._score(self._finished[-1]):
                return []
        return going

    def refusal(self) -> Failure | None:
        """Why the finished search's results can't be delivered, if they have too many logprobs."""
        if asked := self.lead.sequence.logprobs:
            each = 1 + (asked.top or 0) + len(asked.token_ids)
            if each * sum(result.length for result in self._finished) > MAX_LOGPROBS_AT_ONCE:
                message = (
                    f"The beams have more than {MAX_LOGPROBS_AT_ONCE} logprobs. Ask for fewer."
                )
                return Failure(400, message, "use_beam_search")
        return None

    def results(self) -> tuple[SamplerOutput, np.ndarray, list[Ending]]:
        """The outputs' tokens, each token's sequence id, and the endings.

        A constraint may allow fewer outputs than there are members. The others are aborted.
        """
        ids, best = [member.sequence.id for member in self.members], self._finished
        links = [link for hypothesis in best for link in hypothesis.chain()]
        # Outputs share most of their links, so each distinct one is read once.
        addresses = np.fromiter(map(id, links), np.int64, len(links))
        _, firsts, index = np.unique(addresses, return_index=True, return_inverse=True)
        distinct = [links[i] for i in firsts.tolist()]
        token_ids = np.array([link.token_id for link in distinct], np.int32)
        asked = self.lead.sequence.logprobs
        logprobs = _records(distinct, asked.top or 0).take(index) if links and asked else None
        drawn = SamplerOutput(token_ids[index], logprobs)
        owners = np.repeat(np.array(ids[: len(best)], np.int64), [each.length for each in best])
        endings = [
            Ending(i, "abort" if each is None else "stop" if each.stopped else "length")
            for i, each in zip_longest(ids, best)
        ]
        return drawn, owners, endings

    def _score(self, hypothesis: Hypothesis) -> float:
        return float(hypothesis.logprob / hypothesis.length**self._length_penalty)


def _records(links: list[Hypothesis], top: int) -> Logprobs:
    """The logprobs that sampling would have reported for each link's last token."""
    options = Logprobs.join([link.options for link in links if link.options])
    chosen = options.top[np.arange(len(links)), [link.choice for link in links]]
    ranks = 1 + (options.top > chosen[:, None]).sum(1, dtype=np.int32)
    return Logprobs(chosen, ranks, options.top_ids[:, :top], options.top[:, :top], options.picked)


def advance_beam(
    beam: Request, drawn: SamplerOutput, running: RunningBatch, waiting: WaitingQueue
) -> None:
    """Take a beam's logprobs. After its search's last, replace all its beams by the next ones."""
    search = beam.search
    assert search and beam.row is not None
    running.table.stop_decoding(beam.row)
    running.blocked_head = None  # an idle beam may give up its row
    if not search.add_candidates(beam, drawn):
        return
    cache = running.cache
    parents = {
        parent: (parent.row, cache.pin(parent.row, len(parent.token_ids)))
        for parent in search.live
        if parent.row is not None
    }
    for parent in parents:
        running.remove(parent)
    for parent, hypothesis in search.select():
        child = parent.child_beam(hypothesis.token_id)
        search.live[child] = hypothesis
        cache.inherit_hashes(child, parent)
        parent_row, prefix = parents.get(parent, (None, None))
        if prefix and not running.table.full and cache.can_fork(prefix):
            running.add(child, prefix, parent_row)
        else:
            waiting.push(child)
    for _, prefix in parents.values():
        cache.unpin(prefix)
