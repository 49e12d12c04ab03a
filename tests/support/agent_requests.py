"""Requests in the shapes that Codex and Claude Code send, with short texts of our own."""

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
# Like Codex's grammar for patches, it has an import, an alias and a terminal that may be empty.
PATCH = r"""start: "BEGIN" LF edit+ "END" LF?
edit: "new " name LF line+ | "drop " name LF
name: /(.+)/
line: "+" /(.*)/ LF -> added
%import common.LF
"""

CODEX_HEADERS = {"originator": "codex_cli_rs"}
CODEX_TOOLS = [
    {
        "type": "function",
        "name": "shell",
        "description": "Run.",
        "strict": False,
        "parameters": PATH,
    },
    {
        "type": "custom",
        "name": "apply_patch",
        "description": "Edit files.",
        "format": {"type": "grammar", "syntax": "lark", "definition": PATCH},
    },
    {
        "type": "namespace",
        "name": "mcp__docs__",
        "description": "Tools of the docs server.",
        "tools": [
            {"type": "function", "name": "read", "strict": False, "parameters": PATH},
            {"type": "function", "name": "purge", "defer_loading": True, "parameters": PATH},
        ],
    },
    {"type": "tool_search", "execution": "client", "description": "Find.", "parameters": PATH},
    {"type": "web_search", "external_web_access": False, "search_content_types": ["text"]},
    {"type": "local_shell"},
    {"type": "image_generation", "output_format": "png"},
]


def _said(role, text, **fields):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}], **fields}


def _text(text, **fields):
    return {"type": "text", "text": text, **fields}


CODEX = {
    "instructions": "You are an agent.",
    "input": [
        _said("developer", "The sandbox is on."),
        _said("user", "The folder is /src."),
        _said("user", "Mend the build."),
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "opaque"},
        _said("assistant", "I will look.", phase="commentary"),
        {"type": "function_call", "name": "shell", "arguments": '{"path": "a"}', "call_id": "c1"},
        {
            "type": "function_call_output",
            "call_id": "c1",
            "output": [
                {"type": "input_text", "text": "Listing of a."},
                {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
            ],
        },
        {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
        {"type": "custom_tool_call", "name": "apply_patch", "input": "BEGIN", "call_id": "c2"},
        {"type": "custom_tool_call_output", "call_id": "c2", "output": "Patch refused."},
        _said("developer", "Approvals have changed."),
        _said("user", "Go on."),
    ],
    "tools": CODEX_TOOLS,
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "stream": True,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "0199",
    "text": {"verbosity": "low"},
    "client_metadata": {"x-codex-installation-id": "1"},
    "service_tier": "default",
}
CODEX_TEXTS = ["You are an agent.", "The sandbox is on.", "The folder is /src.", "Mend the build."]
CODEX_TEXTS += ["Listing of a.", "Patch refused.", "Approvals have changed.", "Go on."]

CLAUDE_CODE_HEADERS = {
    "anthropic-version": "2023-06-01",
    "anthropic-beta": "claude-code-20250219,context-management-2025-06-27",
    "x-claude-code-session-id": "1",
}
CLAUDE_CODE_TEXTS = ["You are an agent.", "Mend the build.", "A first reminder.", "No such file."]
CLAUDE_CODE_TEXTS += ["A second reminder.", "A third reminder."]


def claude_code(checksum="0a1b2"):
    cached = {"cache_control": {"type": "ephemeral"}}
    call = {"type": "tool_use", "id": "toolu_1", "name": "Read", "input": {"path": "a"}}
    thought = {"type": "thinking", "thinking": "Read it first.", "signature": "s"}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [_text("No such file.")]}
    schema = PATH | {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {
        "max_tokens": 32000,
        "stream": True,
        "system": [
            _text(f"x-anthropic-billing-header: cc_version=2.1.154; cch={checksum};"),
            _text("You are an agent.", **cached),
        ],
        "messages": [
            {"role": "user", "content": [_text("Mend the build.")]},
            {"role": "system", "content": "A first reminder."},
            {"role": "assistant", "content": [thought, _text("I will look."), call]},
            {"role": "user", "content": [result | {"is_error": True}, _text("A second reminder.")]},
            {"role": "system", "content": [_text("A third reminder.", **cached)]},
        ],
        "tools": [
            {"name": "Read", "description": "Read.", "input_schema": schema, "strict": True},
            {"name": "ToolSearch", "description": "Find.", "input_schema": schema},
            {"name": "Purge", "input_schema": schema, "defer_loading": True, **cached},
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
        ],
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "metadata": {"user_id": "someone"},
    }
