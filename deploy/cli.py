"""The `stretto` command."""

import argparse
import json
import logging
import shlex
import sys

from ..protocol import VERSION
from ..protocol.control import Directory
from ..protocol.errors import StartError
from .flags import add_flags, settings_from_flags
from .supervisor import ProcessDied, serve


def _serve(arguments: argparse.Namespace) -> int:
    serve(settings_from_flags(arguments), _print_welcome)
    return 0


def _print_welcome(directory: Directory) -> None:
    settings = directory.engine.settings
    route, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    request = {"prompt": [1, 2, 3]} if settings.skip_tokenizer_init else body
    route = "completions" if settings.skip_tokenizer_init else route
    payload = json.dumps({"model": settings.served_model_name, **request, "max_tokens": 64})
    sdk = f" (SDK: {settings.zmq_endpoint})" if settings.zmq_endpoint else ""
    print(
        f"\nServing {settings.served_model_name} at {directory.url}{sdk}. Try:\n\n"
        f"  curl {directory.url}/v1/{route} -H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(payload)}\n",
        flush=True,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("stretto", description="An LLM serving engine.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serving = commands.add_parser("serve", help="Serve a model.", allow_abbrev=False)
    add_flags(serving)
    serving.set_defaults(command=_serve)
    return parser


def _dashed(argument: str) -> str:
    """vLLM also takes --max_model_len."""
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument


def main() -> None:
    arguments = _parser().parse_args([_dashed(argument) for argument in sys.argv[1:]])
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("stretto").setLevel(logging.INFO)
    try:
        sys.exit(arguments.command(arguments))
    except (StartError, ProcessDied) as error:
        sys.exit(f"stretto: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
