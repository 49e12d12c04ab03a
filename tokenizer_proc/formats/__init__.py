"""The formats of tool calls and thinking. The front enforces them; the detokenizer parses them.

To add one, write a file with a `ToolFormat` or a `ThinkFormat`, and give it its names here.
"""

from .calls import ToolFormat
from .gemma4 import GEMMA4, GEMMA4_THINKING
from .glm import GLM45, GLM45_THINKING, GLM47, GLM47_THINKING
from .granite import GRANITE, GRANITE_THINKING
from .harmony import HARMONY, HARMONY_THINKING
from .hermes import HERMES
from .llama3 import LLAMA3
from .minimax import MINIMAX, MINIMAX_THINKING
from .mistral import MISTRAL, MISTRAL_ARGS, MISTRAL_THINKING
from .qwen_xml import QWEN_XML
from .thinking import THINK, ThinkFormat

# The values of --tool-call-parser and --reasoning-parser, which are vLLM's and SGLang's, with "_"
# for "-". Where the peers use one name for several formats, the chat template decides among them,
# and the first is the default.
TOOL_PARSERS: dict[str, tuple[ToolFormat, ...]] = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "granite4"), (HERMES,)),
    **dict.fromkeys(("qwen3_xml", "qwen3_coder"), (QWEN_XML,)),
    **dict.fromkeys(("llama3", "llama3_json"), (LLAMA3,)),
    "mistral": (MISTRAL, MISTRAL_ARGS),
    "granite": (GRANITE, HERMES),
    "gemma4": (GEMMA4,),
    **dict.fromkeys(("glm45", "glm"), (GLM45, GLM47)),
    "glm47": (GLM47, GLM45),
    "minimax_m2": (MINIMAX,),
    **dict.fromkeys(("harmony", "openai", "gpt_oss"), (HARMONY,)),
}
REASONING_PARSERS: dict[str, tuple[ThinkFormat, ...]] = {
    **dict.fromkeys(("qwen3", "qwen3_thinking", "deepseek_r1"), (THINK,)),
    "mistral": (MISTRAL_THINKING,),
    "granite": (GRANITE_THINKING,),
    "gemma4": (GEMMA4_THINKING,),
    "glm45": (GLM45_THINKING, GLM47_THINKING),
    "glm47": (GLM47_THINKING, GLM45_THINKING),
    **dict.fromkeys(("minimax_m2", "minimax"), (MINIMAX_THINKING,)),
    **dict.fromkeys(("harmony", "openai_gptoss", "gpt_oss"), (HARMONY_THINKING,)),
}

TOOL_FORMATS = {each.name: each for formats in TOOL_PARSERS.values() for each in formats}
THINK_FORMATS = {each.name: each for formats in REASONING_PARSERS.values() for each in formats}

# With these, gpt-oss and Gemma 4 wait for a call's result. Some checkpoints don't list them as EOS.
END_TOKENS = ("<|call|>", "<|tool_response>")
