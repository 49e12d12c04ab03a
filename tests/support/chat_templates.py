"""A short chat template for each format, and a stand-in for a server that has one of them."""

import itertools
import json

from stretto.protocol.options import TextOptions
from stretto.protocol.sequences import Delta, Finish
from stretto.protocol.settings import Settings
from stretto.tokenizer_proc.formats.parser import OutputParser
from stretto.tokenizer_proc.front.engine.generation import extend
from stretto.tokenizer_proc.front.prepare.chat_formats import ChatFormats
from stretto.tokenizer_proc.front.prepare.templates import ChatTemplate, template_message
from stretto.tokenizer_proc.front.request import Conversation, ConversationMessage


def chat(calls, thinking="", opening=""):
    """`calls` writes the functions `cs`. `opening` is what the prompt has of the reply."""
    return (
        "{{ tools | tojson }}{% for m in messages %}({{ m.role }})"
        "{% set cs = m.tool_calls | map(attribute='function') | list %}"
        "{% if m.role == 'assistant' %}" + thinking + "{% endif %}{{ m.content }}"
        "{% if cs %}" + calls + "{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}(assistant)" + opening + "{% endif %}"
    ).replace("\n", "{{ '\\n' }}")


def each_call(call, between=""):
    between = "{% if not loop.last %}" + between + "{% endif %}"
    return "{% for c in cs %}" + call + between + "{% endfor %}"


def each_argument(argument):
    return "{% for k, v in c.arguments.items() %}" + argument + "{% endfor %}"


VALUE = "{{ v if v is string else v | tojson }}"
AFTER_TEXT = "{% if m.content %}\n{% endif %}"
GLM_ARGUMENT = "<arg_key>{{ k }}</arg_key>\n<arg_value>" + VALUE + "</arg_value>\n"
GLM_CALL = "\n<tool_call>{{ c.name }}\n" + each_argument(GLM_ARGUMENT) + "</tool_call>"
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k in v %}{{ k }}:{{ value(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
HARMONY = (
    "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
    "{% endif %}{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}"
    "<|channel|>commentary to=functions.{{ c.name }} <|constrain|>json<|message|>"
    "{{ c.arguments | tojson }}<|call|>"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
TEMPLATES = {
    "hermes": chat(
        AFTER_TEXT + each_call("<tool_call>\n{{ c | tojson }}\n</tool_call>", "\n"),
        "{% if m.reasoning %}<think>{{ m.reasoning }}</think>\n\n{% endif %}",
    ),
    "llama3": chat(each_call('{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}')),
    "mistral": chat("[TOOL_CALLS]{{ cs | tojson }}"),
    "mistral_args": chat(
        each_call("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}")
    ).replace(
        "{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}"
        "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}",
    ),
    "granite": "{{ 'Write <|tool_call|> and a JSON list.' if tools }}" + chat(""),
    "qwen3_xml": chat(
        AFTER_TEXT * 2
        + each_call(
            "<tool_call>\n<function={{ c.name }}>\n"
            + each_argument(
                "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}"
                "\n</parameter>\n"
            )
            + "</function>\n</tool_call>",
            "\n",
        ),
        "<think>\n{{ m.reasoning | trim }}\n</think>\n\n",
        "<think>\n",
    ),
    "glm45": chat(each_call(GLM_CALL), "\n<think>{{ m.reasoning }}</think>" + AFTER_TEXT),
    "glm47": chat(
        each_call(GLM_CALL.replace("\n", "")), "<think>{{ m.reasoning }}</think>", "<think>"
    ),
    "minimax_m2": chat(
        "\n<minimax:tool_call>\n"
        + each_call(
            '<invoke name="{{ c.name }}">\n'
            + each_argument('<parameter name="{{ k }}">' + VALUE + "</parameter>\n")
            + "</invoke>\n"
        )
        + "</minimax:tool_call>",
        "<think>\n{{ m.reasoning }}\n</think>\n\n",
        "<think>\n",
    ),
    "gemma4": GEMMA_VALUE
    + chat(
        each_call("<|tool_call>call:{{ c.name }}{{ value(c.arguments) }}<tool_call|>"),
        "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}",
    ),
    "harmony": HARMONY,
}

# The tokens that the real tokenizers of these formats have, or may have, as special ones.
SPECIAL_TOKENS = [
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<|tool_call|>", "<|python_tag|>"),
]
HI = ConversationMessage("user", ["Hi"])


class Chat:
    """One request to a server with this template: its prompt, its constraint and its parser."""

    def __init__(self, template, messages=(HI,), constraint=None, settings=None, **conversation):
        template = ChatTemplate("/nowhere", template)
        template.special_tokens = {"bos_token": "<s>", "eos_token": "</s>"}
        self.formats = ChatFormats(Settings(**settings or {"reasoning_parser": "auto"}), template)
        conversation = Conversation(messages=list(messages), **conversation)
        continued = conversation.continue_final_message
        plan = self.formats.plan(list(map(template_message, messages)), conversation, constraint)
        variables = {"add_generation_prompt": not continued, "enable_thinking": True}
        self.prompt = template.render(plan.messages, plan.template_tools, variables, continued)
        self.constraint, self.options = self.formats.reply_options(plan, self.prompt, TextOptions())

    def parse(self, reply, reason="stop"):
        """Return the whole reply as one delta. It must be the same however the text is cut."""
        whole = self.feed([reply], reason)
        for size in (1, 2, 3, 7):
            cut = self.feed([reply[i : i + size] for i in range(0, len(reply), size)], reason)
            assert (cut.text, cut.ordered()) == (whole.text, whole.ordered())
        return whole

    def feed(self, texts, reason="stop"):
        parser, whole = OutputParser(self.options, self.constraint), Delta(0)
        for text in itertools.chain(texts, [None]):
            delta = Delta(0, finish=Finish(reason) if text is None else None)
            parser.feed([text or ""], delta)
            extend(whole, delta)
        return whole


def calls_of(delta):
    return [(call.name, json.loads(call.text)) for call in delta.tool_calls]
