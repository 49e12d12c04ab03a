"""The chat template, rendered in a sandbox exactly as transformers renders it."""

import itertools
import json
import os
import secrets
import time
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import msgspec

from ....protocol.errors import RequestError, StartError
from ..request import ConversationMessage, ConversationToolCall, ImagePart
from .cancellation import check_cancelled

MAX_RENDER_SECONDS = 10  # of the thread's own CPU time, so a busy host refuses nothing more

# Appended to a message that the model is to continue. The rendered prompt is cut there.
_CONTINUE_MARKER = "STRETTO_CONTINUES_HERE"
# Stands for an image in a message's text, and in the rendered prompt. No caller can know it.
IMAGE_MARK = f"STRETTO_IMAGE_{secrets.token_hex(8)}"
_PROBED = "Probed text"


class ChatTemplate:
    def __init__(self, folder: str, override: str | None) -> None:
        config = _read_json(Path(folder, "tokenizer_config.json"))
        self.special_tokens = _special_tokens(
            config
            if "added_tokens_decoder" in config  # only older checkpoints need the second file
            else config | _read_json(Path(folder, "special_tokens_map.json"))
        )
        sources = {"default": _read_override(override)} if override else _sources(folder, config)
        sources = {name: self._rewritten(source) for name, source in sources.items()}
        self.source = sources.get("default")
        self.source_with_tools = sources.get("tool_use", self.source)
        self._plain = _compile(self.source)
        self._with_tools = _compile(sources.get("tool_use")) or self._plain
        # Some templates of vision models read only a list of parts, and lose a plain text.
        self._needs_parts = False
        parts = [{"type": "text", "text": _PROBED}]
        self._needs_parts = not self._writes(_PROBED) and self._writes(parts)

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        variables: dict[str, Any],
        continue_final: bool = False,
        field: str = "messages",
    ) -> str:
        """Return the prompt. If the template refuses the messages, the error names `field`."""
        template = self._plain if tools is None else self._with_tools
        if template is None:
            raise RequestError(
                "This model has no chat template. Start the server with --chat-template, or use "
                "/v1/completions.",
                field,
            )
        if continue_final:
            # The space after the marker shows whether the template trims the message.
            messages = [
                *messages[:-1],
                messages[-1] | {"content": f"{messages[-1]['content']}{_CONTINUE_MARKER} "},
            ]
        messages = list(map(self._shaped, messages))
        context = {"documents": None, **self.special_tokens, **variables}
        _deadline.set(time.thread_time() + MAX_RENDER_SECONDS)
        try:
            prompt = template.render(context, messages=messages, tools=tools)
        except TimeoutError:
            raise RequestError(
                f"The chat template takes more than {MAX_RENDER_SECONDS} s over `{field}`.", field
            ) from None
        except Exception as error:  # a template can fail in any way on messages it didn't expect
            raise RequestError(f"The chat template refused: {error!s:.500}", field) from None
        return _cut_at_marker(prompt) if continue_final else prompt

    def _rewritten(self, source: str) -> str:
        return source

    def _shaped(self, message: dict[str, Any]) -> dict[str, Any]:
        if self._needs_parts and isinstance(text := message["content"], str):
            return message | {"content": [{"type": "text", "text": text}]}
        return message

    def _writes(self, content: Any) -> bool:
        try:
            return _PROBED in self.render([{"role": "user", "content": content}], None, {})
        except RequestError:
            return False


def _joined(parts: list[str | ImagePart]) -> str:
    """Adjacent texts are joined by a line break. The template adds any around an image."""
    runs = itertools.groupby(parts, lambda part: isinstance(part, str))
    return "".join(
        "\n".join(map(str, run)) if is_text else IMAGE_MARK * len([*run]) for is_text, run in runs
    )


def template_message(message: ConversationMessage) -> dict[str, Any]:
    """Return the message as the dict that chat templates expect."""
    fields: dict[str, Any] = {
        "role": "system" if message.role == "developer" else message.role,
        "content": _joined(message.parts),
    }
    if message.name:
        fields["name"] = message.name
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        fields["tool_calls"] = list(map(_template_call, message.tool_calls))
    if message.reasoning:  # templates differ in which of the two names they read
        fields["reasoning"] = fields["reasoning_content"] = message.reasoning
    return fields


def _template_call(call: ConversationToolCall) -> dict[str, Any]:
    arguments = call.arguments
    if isinstance(arguments, str):
        # Arguments that are not valid JSON stay text: the call may have hit `max_tokens`.
        with suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(arguments or "{}")
    function = {"name": call.name, "arguments": arguments}
    return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}


def _cut_at_marker(prompt: str) -> str:
    head, marker, tail = prompt.rpartition(_CONTINUE_MARKER)
    if not marker:
        raise RequestError(
            "The chat template drops the final message, so it can't be continued.",
            "continue_final_message",
        )
    return head if tail.startswith(" ") else head.rstrip()


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, TypeError, ValueError) as error:
        raise StartError(f"{path} can't be read: {error}") from None


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    named = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in named.items() if isinstance(token, str)}


def _read_override(override: str) -> str:
    if os.path.isfile(override):  # `Path.is_file` would raise if this is a long template
        return Path(override).read_text("utf-8")
    if "{{" not in override and "{%" not in override:
        raise StartError(f"--chat-template {override!r} is neither a file nor a Jinja template.")
    return override


def _sources(folder: str, config: dict[str, Any]) -> dict[str, str]:
    """Return the model's templates by name. Template files override tokenizer_config.json."""
    paths = {
        "default": Path(folder, "chat_template.jinja"),
        "tool_use": Path(folder, "additional_chat_templates", "tool_use.jinja"),
    }
    if files := {name: path.read_text("utf-8") for name, path in paths.items() if path.is_file()}:
        return files
    # Some checkpoints with a vision tower have only their processor's template.
    stored = config.get("chat_template") or _read_json(Path(folder, "chat_template.json")).get(
        "chat_template", {}
    )
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return {"default": stored} if isinstance(stored, str) else stored


_deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))
_lookups = itertools.count()


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Can be stopped at a lookup, since some templates are quadratic in the number of messages."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        _check_now_and_then()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _check_now_and_then()
        return super().getitem(obj, argument)


def _check_now_and_then() -> None:
    if next(_lookups) % 1024 == 0:
        check_cancelled()
        if time.thread_time() > _deadline.get():
            raise TimeoutError


class _GenerationTag(jinja2.ext.Extension):
    """Accepts `{% generation %}`, which marks text for training and has no effect here."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Replace Jinja's `tojson` filter, which escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _compile(source: str | None) -> jinja2.Template | None:
    if source is None:
        return None
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise StartError(f"The chat template is broken at line {error.lineno}: {error}") from None
