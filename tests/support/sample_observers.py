"""Observers and providers that tests load by their path."""

import torch

from stretto.worker.observers import Observer, PerToken
from stretto.worker.sampling import Provider


class Recorder(Observer):
    """Gives each token's id back, and notes every call on the host."""

    name = "recorder"
    calls = []

    def is_active(self, batch):
        self.calls.append("is_active")
        return True

    def before_grammar(self, logits, batch):
        return ()

    def after_sample(self, state, token_ids):
        return Recorded(token_ids)

    def on_end(self, sequence_id):
        self.calls.append(("end", sequence_id))


class Recorded(PerToken):
    def copy_to_host(self, copy):
        return type(self)(copy(self.values))

    def consume(self, commits):
        Recorder.calls.append(commits)
        return super().consume(commits)


class Faulty(Recorder):
    """Goes wrong where `fault` says. Until that is set, `consume` raises."""

    name = "faulty"
    fault = "consume"

    def is_active(self, batch):
        if self.fault == "is_active":
            raise RuntimeError("no luck")
        return self.fault != "inactive"

    def after_sample(self, state, token_ids):
        return FaultyOutput(token_ids)

    def on_end(self, sequence_id):
        raise RuntimeError("no luck")


class FaultyOutput(Recorded):
    def consume(self, commits):
        if Faulty.fault == "consume":
            raise RuntimeError("no luck")
        value = {"too few": [], "not JSON": [object()], "too big": [2**80]}[Faulty.fault]
        return [value] * len(commits)


class Skipper(Recorder):
    name = "skipper"

    def before_grammar(self, logits, batch):
        return None


class Vandal(Recorder):
    name = "vandal"

    def before_grammar(self, logits, batch):
        return logits.mul_(2)


class Unfinished(Recorder):
    name = "unfinished"

    def after_sample(self, state, token_ids):
        raise NotImplementedError


class Impostor(Recorder):
    name = "entropy"


class Contrarian(Provider):
    """The least that a provider needs: it takes the unlikeliest token."""

    features = frozenset()

    def draw(self, logits, batch, out):
        out.copy_(torch.argmin(logits, 1))
