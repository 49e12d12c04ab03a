"""The worker process: its message loop, around `StepExecutor`."""

import contextlib
import gc
import importlib

import torch

from ..protocol.adapters import WriteAdapter
from ..protocol.control import Directory, EngineInfo, Message, ProcessConfig, Progress
from ..protocol.mailbox import ProcessMailbox, inbox_address
from ..protocol.metrics import Poll, Samples
from ..protocol.pauses import MemorySet, SetMemory
from ..protocol.steps import Checksum, Step, StepReport
from ..protocol.transfers import CheckTensors
from ..protocol.weights import CheckWeights, LoadProgress, LoadWeights
from .grammar.constraints import Constraints, grammar_engines
from .host_tokens import HostTokenTable
from .memory import DeviceMemory
from .models import registry
from .startup import build, build_drafter
from .step import StepExecutor
from .weight_updates import RankWeights

_IDLE_SECONDS = 0.2  # without a message, after which graphs that a restart left out are captured

Administration = CheckWeights | CheckTensors | LoadWeights | SetMemory
Incoming = Directory | Step | WriteAdapter | Administration | Poll


def prepare(process_config: ProcessConfig) -> None:
    """In a spare process: the slow parts of a start that need no GPU memory."""
    registry.model_class(process_config.model.architecture)
    if process_config.settings.device == "cuda":
        importlib.import_module(".kernels.ops", __package__)
        with contextlib.suppress(ImportError):  # not every model needs it
            importlib.import_module("flashinfer")
    if process_config.settings.grammar_backend != "none":
        grammar_engines(process_config)


@torch.inference_mode()
def run(process_config: ProcessConfig) -> None:
    mailbox = ProcessMailbox[Incoming](process_config, Incoming)

    def say(text: str) -> None:
        if process_config.rank == 0:
            mailbox.tell_supervisor(Progress(text))

    def tell_scheduler(message: Message) -> None:
        mailbox.send(scheduler, message)

    memory = DeviceMemory()
    settings, runners, sampler = build(process_config, say, memory)
    runner = runners[0]
    host_tokens, constraints = (
        HostTokenTable(settings.logit_rows, runner.tables.tokens.shape[1]),
        None,
    )
    if settings.grammar_backend != "none":
        address = inbox_address(
            process_config.network, process_config.folder, f"{process_config.id}-admission"
        )
        constraints = Constraints(process_config, settings, host_tokens, address, tell_scheduler)
    drafter = build_drafter(
        settings, process_config.model, runners, sampler, host_tokens, constraints
    )
    gc.freeze()
    engine = EngineInfo(settings, sampler.features, sampler.observers, runner.spec)
    mailbox.say_hello(engine, admission=constraints.store.address if constraints else "")
    directory, early = mailbox.await_directory()
    scheduler = directory.find("scheduler", process_config.replica)[0].address

    def report(message: StepReport) -> None:
        rank = process_config.rank
        mailbox.send(scheduler, Checksum(rank, message.checksum) if rank else message)

    executor = StepExecutor(runner, sampler, host_tokens, constraints, drafter, report)
    rank_weights = RankWeights(process_config, runner.weights, tell_scheduler)
    mailbox.spin_through_brief_waits(settings)
    host, deferred = runner.host_pages, runner.graphs.deferred

    def wait_for_message() -> None:
        while host and host.is_busy:
            host.report(tell_scheduler)
            if mailbox.wait(0):
                return
        patience = _IDLE_SECONDS
        while deferred and not memory.released and not mailbox.wait(patience):
            deferred.pop()()
            patience = 0
        mailbox.wait(None)

    until_awake: list[Incoming] = []
    while True:
        if not early:
            wait_for_message()
        match early.pop(0) if early else mailbox.receive():
            case (Step() | WriteAdapter()) as message if memory.released:
                until_awake.append(message)
            case Step() as step:
                executor.step(step)
            case WriteAdapter() as part:
                assert runner.lora
                runner.lora.write(part)
            case Poll(number):
                mailbox.send(scheduler, Samples(process_config.id, number, []))
            case CheckWeights(weights):
                rank_weights.check(weights)
            case CheckTensors() as check:
                rank_weights.check_tensors(check)
            case SetMemory(released):
                tell_scheduler(LoadProgress(process_config.id, memory.size("weights")))
                tell_scheduler(MemorySet(process_config.id, memory.set_released(released)))
                early, until_awake = until_awake + early, []
            case LoadWeights(weights):
                rank_weights.load(weights)
