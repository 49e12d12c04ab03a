"""The front's entry point: it starts both servers, and reads the engine's messages."""

import asyncio
import gc
import logging
import os
import socket
import time
from typing import Any

import uvloop
import zmq
import zmq.asyncio
from aiohttp import web

from ...protocol.control import Directory, Listening, ProcessConfig, Shutdown
from ...protocol.credentials import Keys, curve_secret
from ...protocol.errors import Failure
from ...protocol.grammars import GrammarChecked
from ...protocol.logs import log
from ...protocol.mailbox import ProcessMailbox
from ...protocol.metrics import Poll, Scraped
from ...protocol.sequences import AbortRequests, Answer, Deltas, FetchImage, Load, Scheduled
from ...protocol.transfers import WeightsReceived
from ...protocol.weights import WeightsUpdated
from .api.routes import ROUTES
from .api.sdk import SdkApi
from .engine.client import EngineClient
from .prepare.prompts import PromptEncoder
from .service import Service
from .transport import http_server, zmq_server

Answers = Answer | Load | GrammarChecked | Scraped | WeightsUpdated | WeightsReceived
Inbound = Deltas | Scheduled | FetchImage | AbortRequests | Answers | Directory | Poll | Shutdown

# How long the inbox is drained before clients get a turn. Draining a backlog lets several deltas
# share one write.
READ_SECONDS = 0.02


def run(process_config: ProcessConfig) -> None:
    # Each call tokenizes a single text, so the library's thread pool would only spin.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    logging.getLogger("aiohttp.server").addFilter(_redact_exception)
    settings = process_config.settings
    encoder, keys = PromptEncoder(settings, process_config.model), Keys(settings)
    if process_config.rank == 0 and encoder.formats.template_thinking and not encoder.formats.think:
        log.info(
            "The chat template has markers for thinking, which will stay in the replies' content. "
            "Pass --reasoning-parser auto to have it split off."
        )
    sdk_socket = None
    if settings.zmq_endpoint and process_config.rank == 0:
        sdk_socket = zmq_server.bind(settings.zmq_endpoint, curve_secret(settings))
    mailbox: ProcessMailbox[Inbound] = ProcessMailbox(process_config, Inbound)
    try:
        bound = None if sdk_socket is None else sdk_socket.getsockopt_string(zmq.LAST_ENDPOINT)
        mailbox.say_hello(zmq_endpoint=bound)
        directory, _ = mailbox.await_directory()  # earlier messages were for a previous front
        gc.freeze()  # later garbage collections skip everything loaded so far
        uvloop.run(serve(mailbox, directory, encoder, keys, sdk_socket))
    finally:
        mailbox.close()


def _redact_exception(record: logging.LogRecord) -> bool:
    """Log only the exception's type. aiohttp quotes bad input, which may hold a key or a prompt."""
    if record.exc_info and (kind := record.exc_info[0]):
        record.fields, record.exc_info = {"cause": kind.__name__}, None
    return True


async def serve(
    mailbox: ProcessMailbox[Inbound],
    directory: Directory,
    encoder: PromptEncoder,
    keys: Keys,
    sdk_socket: zmq.asyncio.Socket | None,
) -> None:
    engine = EngineClient(mailbox, directory)
    service = Service(engine, mailbox.process_config.model, encoder, keys)
    stopping: asyncio.Future[None] = engine.loop.create_future()
    inbox: Any = mailbox.inbox.get(zmq.FD)
    engine.loop.add_reader(inbox, _read_inbox, mailbox, engine, stopping)
    _read_inbox(mailbox, engine, stopping)  # ZeroMQ's descriptor is edge-triggered

    runner = web.AppRunner(
        http_server.application(ROUTES, service),
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=0.5,
        auto_decompress=False,  # aiohttp would do it on the event loop, even for a refused body
    )
    await runner.setup()
    listener = socket.socket(fileno=mailbox.process_config.http_fd)
    await web.SockSite(runner, listener, backlog=8192).start()
    sdk = None
    if sdk_socket is not None:
        sdk = zmq_server.ZmqServer(sdk_socket, service, SdkApi(service).handle)
    mailbox.tell_supervisor(Listening())
    sweeper = asyncio.create_task(service.response_store.sweep_forever())

    await stopping
    sweeper.cancel()
    engine.loop.remove_reader(inbox)
    await asyncio.gather(runner.cleanup(), *([sdk.close()] if sdk else []))
    await service.close()


def _read_inbox(
    mailbox: ProcessMailbox[Inbound], engine: EngineClient, stopping: asyncio.Future[None]
) -> None:
    deadline = time.monotonic() + READ_SECONDS
    try:
        for message in mailbox.drain():
            match message:
                case Deltas():
                    engine.on_deltas(message.deltas)
                case Answer():
                    engine.rpc.receive(message)
                case Scheduled():
                    engine.on_scheduled(message.sequence_ids)
                case FetchImage():
                    engine.on_fetch_image(message)
                case AbortRequests():
                    engine.abort_unsent(message.prefix)
                case Poll():
                    engine.on_poll(message.number)
                case Directory():
                    engine.update_directory(message)
                case Shutdown(reason, drain=True):
                    engine.shutdown_failure = Failure(503, reason)
                    engine.when_idle(lambda: None if stopping.done() else stopping.set_result(None))
                case Shutdown() if not stopping.done():
                    engine.close(message.reason)
                    stopping.set_result(None)
            if time.monotonic() > deadline and not stopping.done():
                engine.loop.call_soon(_read_inbox, mailbox, engine, stopping)
                return
    except Exception as error:  # exit, since the event loop would log it and let requests hang
        stopping.set_exception(error)
