"""Shows every kind of tool to the model as a function, since that is all that templates know."""

import functools
import re
from collections import defaultdict
from typing import Literal, NamedTuple

from msgspec import Struct

from .....protocol.errors import RequestError
from ...request import Conversation, Function, InputGrammar, NamedTool, Tool
from .body import (
    HOSTED,
    AnyTool,
    ChosenTool,
    ChosenTools,
    CustomTool,
    FunctionTool,
    NamespaceTool,
    SearchTool,
)

SEARCH = "tool_search"

_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


class ToolOrigin(Struct, frozen=True):
    """What the caller knows a function as."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None


class _ListedTool(NamedTuple):
    origin: ToolOrigin
    tool: FunctionTool | CustomTool | SearchTool
    about_namespace: str


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class ToolTable:
    """A request's tools, and those that its history has loaded, by their functions' names."""

    def __init__(self, tools: list[AnyTool]) -> None:
        self.has_hosted_search = False
        self._listed: dict[str, _ListedTool] = {}
        self._loaded: set[str] = set()
        if len(self._add(tools)) > len(self._listed):
            raise RequestError("Two of `tools` have the same name.", "tools")

    @property
    def origins(self) -> dict[str, ToolOrigin]:
        """Those of all but plain functions."""
        origins = ((name, listed.origin) for name, listed in self._listed.items())
        return {name: each for name, each in origins if each != ToolOrigin("function", name)}

    def load(self, tools: list[AnyTool]) -> list[str]:
        """Add tools from the history, and return their functions' names."""
        self._loaded.update(names := self._add(tools))
        return names

    def fill_in(self, conversation: Conversation, choice: str | ChosenTools) -> None:
        """Set the conversation's tools, their grammars, and which of them may be called."""
        match choice:
            case "none" | "auto" | "required":
                conversation.tool_choice = choice
            case ChosenTools(type="allowed_tools"):
                distinct = dict.fromkeys(choice.tools or ())
                served = (each for each in distinct if not self._is_hosted(each))
                conversation.allowed_tools = [name for each in served for name in self._find(each)]
                conversation.tool_choice = choice.mode
            case ChosenTools() if self._is_hosted(choice):
                raise RequestError(
                    f"`tool_choice` forces {choice.type[:64]}, which this server does not have.",
                    "tool_choice",
                )
            case ChosenTools(type="namespace"):
                conversation.allowed_tools, conversation.tool_choice = (
                    self._find(choice),
                    "required",
                )
            case ChosenTools():
                conversation.tool_choice = NamedTool(Function(self._find(choice)[0]))

        search = self._listed.get(SEARCH)
        can_search = search is not None and search.origin.kind == "tool_search"
        conversation.tools, described = [], set()
        for name, (origin, tool, about_namespace) in self._listed.items():
            deferred = not isinstance(tool, SearchTool) and tool.defer_loading
            if deferred and can_search and name not in self._loaded:
                continue
            if isinstance(tool, CustomTool) and (grammar := _grammar(tool)):
                conversation.input_grammars[name] = grammar
            # A namespace's description may be long, so only its first function has it.
            lead = "" if origin.namespace in described else about_namespace
            described.add(origin.namespace)
            conversation.tools.append(Tool(_function(name, tool, lead)))

    def _add(self, tools: list[AnyTool]) -> list[str]:
        entries = []
        for tool in tools:
            if isinstance(tool, NamespaceTool):
                entries += [
                    _ListedTool(_origin(each, tool.name), each, tool.description)
                    for each in tool.tools
                ]
            elif not isinstance(tool, SearchTool):
                entries.append(_ListedTool(_origin(tool, None), tool, ""))
            elif tool.execution == "client":
                entries.append(_ListedTool(ToolOrigin("tool_search", SEARCH), tool, ""))
            else:
                self.has_hosted_search = True
        names = [function_name(each.origin.name, each.origin.namespace) for each in entries]
        for name, entry in zip(names, entries, strict=True):
            if self._listed.get(name, entry).origin != entry.origin:
                raise RequestError(f"Two tools would have the name {name[:128]!r}.", "tools")
            self._listed[name] = entry
        return names

    def _is_hosted(self, chosen: ChosenTool) -> bool:
        if chosen.type == SEARCH:
            return SEARCH not in self._listed
        return re.fullmatch(HOSTED, chosen.type) is not None

    @functools.cached_property
    def _by_type_and_name(self) -> dict[tuple[str, str | None], list[str]]:
        """The functions of each namespace and of each tool's own name, once all are loaded."""
        functions = defaultdict[tuple[str, str | None], list[str]](list)
        for name, (origin, _, _) in self._listed.items():
            functions["namespace", origin.namespace].append(name)
            functions[origin.kind, origin.name].append(name)
        return functions

    def _find(self, chosen: ChosenTool) -> list[str]:
        """Return the functions that a choice names. A namespace's member needs no namespace."""
        name = (
            SEARCH if chosen.type == SEARCH else function_name(chosen.name or "", chosen.namespace)
        )
        found = self._by_type_and_name.get((chosen.type, name), [])
        if name in self._listed and self._listed[name].origin.kind == chosen.type:
            found = [name]
        if not found or (len(found) > 1 and chosen.type != "namespace"):
            raise RequestError(
                f"`tool_choice` names the {chosen.type[:64]} {name[:128]!r}, which is not exactly "
                "one of `tools`.",
                "tool_choice",
            )
        self._loaded.update(found)
        return found


def _origin(tool: FunctionTool | CustomTool, namespace: str | None) -> ToolOrigin:
    return ToolOrigin(
        "custom" if isinstance(tool, CustomTool) else "function", tool.name, namespace
    )


def _grammar(tool: CustomTool) -> InputGrammar | None:
    if tool.format is None or tool.format.type == "text":
        return None
    if not (tool.format.syntax and tool.format.definition):
        raise RequestError(
            f"The grammar of the tool {tool.name[:128]!r} needs `syntax` and `definition`.", "tools"
        )
    return InputGrammar(tool.format.syntax, tool.format.definition)


def _function(name: str, tool: FunctionTool | CustomTool | SearchTool, lead: str) -> Function:
    description = "\n\n".join(filter(None, [lead, tool.description])) or tool.description
    if isinstance(tool, FunctionTool):
        return Function(name, description, tool.parameters, tool.strict)
    if isinstance(tool, SearchTool):
        return Function(name, description or "Find and load more tools.", tool.parameters or _QUERY)
    about = "The tool's whole input, as plain text."
    if grammar := _grammar(tool):
        notation = "Lark grammar" if grammar.syntax == "lark" else "regular expression"
        about += f" It must match this {notation}:\n{grammar.definition}"
    parameters = {
        "type": "object",
        "properties": {"input": {"type": "string", "description": about}},
        "required": ["input"],
        "additionalProperties": False,
    }
    return Function(name, description, parameters, strict=True)
