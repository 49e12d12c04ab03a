"""Qwen3-Coder and Qwen3.5: `<function=f>` and `<parameter=k>` tags, each on its own line."""

from .xml_calls import XmlCalls

QWEN_XML = XmlCalls(
    name="qwen3_xml",
    marker="<tool_call>",
    opening="\n",
    closing="\n</tool_call>",
    lead="\n\n",
    hints=("<tool_call>", "<function=", "<parameter="),
    call_start="<function=",
    name_end=">",
    key_start="<parameter=",
    key_end=">",
    pad="\n",
    value_end="</parameter>",
    call_end="</function>",
    python_words=True,
)
