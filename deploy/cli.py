"""The `stretto` command."""

import argparse
import importlib
import io
import json
import os
import shlex
import sys
from collections.abc import Callable

from ..protocol import VERSION, logs
from ..protocol.control import Directory
from ..protocol.credentials import api_key
from ..protocol.errors import StartError
from ..protocol.sdk import API_KEY_VARIABLE
from .commands import CommandError, CommandParser
from .commands.inputs import printable
from .config.flags import add_flags, advice, settings_from_flags
from .serving import serve
from .supervision.restart_groups import ProcessDied

COMMANDS = {
    "serve": "Serve a model.",
    "top": "Watch a server's queues, throughput and latency.",
    "chat": "Talk to a server.",
    "batch": "Answer a file of requests in OpenAI's batch format.",
    "bench": "Measure the throughput and latency of an OpenAI-compatible server.",
    "grammar": "Check that a server enforces a grammar, and try samples against it.",
    "doctor": "Check that this host can serve on a GPU, and print what a bug report needs.",
}

Run = Callable[[argparse.Namespace], int]


def _serve(arguments: argparse.Namespace) -> int:
    settings = settings_from_flags(arguments)
    logs.configure(settings)
    serve(settings, lambda directory: _print_welcome(directory, bool(api_key(settings))))
    return 0


def _print_welcome(directory: Directory, needs_key: bool) -> None:
    settings = directory.engine.settings
    route, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    request = {"prompt": [1, 2, 3]} if settings.skip_tokenizer_init else body
    route = "completions" if settings.skip_tokenizer_init else route
    payload = json.dumps({"model": settings.served_model_name, **request, "max_tokens": 64})
    sdk = f" (SDK: {settings.zmq_endpoint})" if settings.zmq_endpoint else ""
    key = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if needs_key else ""
    print(
        f"\nServing {settings.served_model_name} at {directory.url}{sdk}. Try:\n\n"
        f"  curl {directory.url}/v1/{route} -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(payload)}\n",
        flush=True,
    )


def _command(words: list[str]) -> str:
    listing = "".join(f"\n  {name:9}{text}" for name, text in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "stretto",
        description=f"An LLM serving engine.\n\ncommands:{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=VERSION)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="Each has its --help.")
    return str(parser.parse_args(words[:1] or ["--help"]).command)


def command_parser(name: str) -> tuple[CommandParser, Run]:
    """Build a command's parser. Only that command is imported, so that each starts quickly."""
    parser = CommandParser(
        f"stretto {name}",
        description=COMMANDS[name],
        allow_abbrev=False,
        conflict_handler="resolve",  # `batch` gets --api-key both as a client and from `serve`
    )
    if name == "serve":
        parser.usage = "%(prog)s [MODEL] [flags]"  # listing every flag would bury an error
        add_flags(parser)
        return parser, _serve
    tool = importlib.import_module(f".commands.{name}", __package__)
    tool.add_arguments(parser)
    return parser, tool.run


def parse(words: list[str]) -> tuple[argparse.Namespace, Run]:
    parser, run = command_parser(_command(words))
    end = words.index("--") if "--" in words else len(words)
    dashed = [*map(_dashed, words[1:end]), *words[end:]]
    arguments, unknown = parser.parse_known_intermixed_args(dashed)
    if flag := next((word.partition("=")[0] for word in unknown if word.startswith("-")), None):
        known = [each.lstrip("-") for each in parser.flags]
        parser.error(f"unknown flag {flag}{advice(flag.lstrip('-'), known)}")
    if unknown:
        parser.error(f"unexpected argument {unknown[0]}")
    return arguments, run


def _dashed(argument: str) -> str:
    """Replace underscores in a flag's name, since vLLM also accepts --max_model_len."""
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII locale must not end a server
    sys.exit(execute(sys.argv[1:]))


def execute(words: list[str]) -> int:
    arguments, run = parse(words)
    try:
        return run(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 141
    except (StartError, ProcessDied, CommandError, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        reason = f"{named}: {error.args[-1]}" if named else str(error)
        print(f"stretto: {printable(reason)}", file=sys.stderr)
        return 1 if run is _serve else 2
