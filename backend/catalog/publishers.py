"""The sampling values that publishers give in their model cards or their own APIs.

They stand in where a checkpoint has none, as many conversions do. Decoded greedily, these models loop.
"""

import re
from dataclasses import dataclass

Values = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    family: str
    # A pattern for a model's name, and patterns that the family's chat templates all match.
    name: str
    template_marks: tuple[str, ...] = ()
    values: Values
    # Where the publisher gives other values for replies with reasoning.
    thinking_values: Values | None = None


QWEN3_5_MARKS = ("<function=", "<think>", r"<\|vision_start\|>")
QWEN3_5_THINKING = {"temperature": 1.0, "top_p": 0.95, "top_k": 20, "presence_penalty": 1.5}
QWEN3 = {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
QWEN3_THINKING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}

# The first that matches is taken, so the narrower come first.
RECOMMENDATIONS = (
    Recommendation(
        family="DeepSeek-R1", name=r"deepseek-r1", values={"temperature": 0.6, "top_p": 0.95}
    ),
    Recommendation(
        family="Qwen3.5 0.8B, 2B",
        name=r"qwen3\.5-(0\.8|2)b",
        # Only these two do not think by default.
        template_marks=(*QWEN3_5_MARKS, r"enable_thinking is true %}\s*{{- '<think>"),
        values={"temperature": 1.0, "top_p": 1.0, "top_k": 20, "presence_penalty": 2.0},
        thinking_values=QWEN3_5_THINKING,
    ),
    Recommendation(
        family="Qwen3.5",
        name=r"qwen3\.5-\d",
        template_marks=QWEN3_5_MARKS,
        values=QWEN3 | {"presence_penalty": 1.5},
        thinking_values=QWEN3_5_THINKING,
    ),
    Recommendation(
        family="Qwen3-Coder", name=r"qwen3-coder-\d", values=QWEN3 | {"repetition_penalty": 1.05}
    ),
    Recommendation(
        family="Qwen3 Thinking", name=r"qwen3-(next-)?\d.*-thinking", values=QWEN3_THINKING
    ),
    Recommendation(family="Qwen3 Instruct", name=r"qwen3-(next-|vl-)?\d.*-instruct", values=QWEN3),
    Recommendation(
        family="Qwen3",
        name=r"qwen3-\d",
        template_marks=(r"<\|im_start\|>", "multi_step_tool", "enable_thinking"),
        values=QWEN3,
        thinking_values=QWEN3_THINKING,
    ),
    Recommendation(
        family="GLM-4.5",
        name=r"glm-4\.5",
        template_marks=(r"\[gMASK\]", r"</arg_key>(?:\n|\\n)"),
        values={"temperature": 0.6, "top_p": 0.95},
    ),
    Recommendation(
        family="GLM-4.6+",
        name=r"glm-(4\.[6-9]|5)",
        template_marks=(r"\[gMASK\]", "<arg_key>"),
        values={"temperature": 1.0, "top_p": 0.95},
    ),
)


def recommendation_for(model_id: str, template: str) -> Recommendation | None:
    """The name decides first, since several families share a template."""
    name = model_id.rpartition("/")[2]
    if re.search(r"-base\b", name, re.IGNORECASE):  # the values are for the models that chat
        return None
    for one in RECOMMENDATIONS:
        if re.search(one.name, name, re.IGNORECASE):
            return one
    for one in RECOMMENDATIONS:
        if one.template_marks and all(re.search(mark, template) for mark in one.template_marks):
            return one
    return None
