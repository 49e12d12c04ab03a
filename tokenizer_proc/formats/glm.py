"""GLM: `<arg_key>` and `<arg_value>` tags. Only 4.5 and 4.6 put them on lines of their own."""

from msgspec.structs import replace

from .thinking import ThinkFormat
from .xml_calls import XmlCalls

GLM45 = XmlCalls(
    name="glm45",
    marker="<tool_call>",
    lead="\n",
    always_leads=True,
    hints=("<tool_call>", "<arg_key>"),
    thinking="glm45",
    key_start="<arg_key>",
    key_end="</arg_key>",
    value_start="<arg_value>",
    value_end="</arg_value>",
    call_end="</tool_call>",
)
GLM47 = replace(
    GLM45, name="glm47", thinking="glm47", gap="", between_blocks="", lead="", always_leads=False
)
GLM45_THINKING = ThinkFormat(name="glm45", lead="\n", start="<think>", end="</think>", gap="\n")
GLM47_THINKING = ThinkFormat(name="glm47", start="<think>", end="</think>")
