"""MiniMax M2: `<invoke>` and `<parameter>` tags, with all the calls in one block."""

from .thinking import ThinkFormat
from .xml_calls import XmlCalls

MINIMAX = XmlCalls(
    name="minimax_m2",
    marker="<minimax:tool_call>",
    opening="\n",
    separator="\n",
    closing="\n</minimax:tool_call>",
    lead="\n",
    always_leads=True,
    hints=("<minimax:tool_call>",),
    thinking="minimax_m2",
    call_start='<invoke name="',
    name_end='">',
    key_start='<parameter name="',
    key_end='">',
    value_end="</parameter>",
    call_end="</invoke>",
)
MINIMAX_THINKING = ThinkFormat(
    name="minimax_m2", start="<think>", pad="\n", end="</think>", gap="\n\n"
)
