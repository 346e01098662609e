"""How one loaded model is spoken to: its family, its template's rules, and who reads its replies."""

from dataclasses import dataclass, field, replace

from .. import wire
from . import families
from .families.family import PLAIN, Family, Reasoning
from .families.qwen import JSON_CALLS
from .quoting import Quoting
from .template_rules import Rules
from .turns import Conversation


@dataclass(frozen=True)
class Dialect:
    family: Family = PLAIN
    rules: Rules = field(default_factory=Rules)
    # The worker sends the text as generated. Otherwise the engine's own parser reads it first.
    raw: bool = False
    # None where the engine's tokenizer could not tell a quoted control token from a real one.
    quoting: Quoting | None = None
    # The step loop runs it, and so can hold a reply to a grammar.
    has_grammars: bool = False
    # Neither we nor the engine know a way in which it calls tools.
    lacks_call_format: bool = False

    def for_reply_to(self, conversation: Conversation) -> "Dialect":
        """A call that is required needs a grammar, so a model without one borrows the commonest format."""
        if conversation.tool_choice != "required" or self.family.calls or not self.has_grammars:
            return self
        return replace(self, family=replace(self.family, calls=(JSON_CALLS,)), raw=True)


def dialect_of(template: str, rules: Rules, known: wire.ToolFormat | None, is_mlx: bool) -> Dialect:
    """`known` is what the step loop reports. A server reports nothing."""
    family = families.recognise(template, known.parser if known else None)
    if not is_mlx:  # another server may have another template, and its own way to offer tools
        rules = replace(
            rules, lists_tools=True, shows_calls=True, shows_results=True, result_without_call=True
        )
    if known is None:
        return Dialect(family or PLAIN, rules if family else replace(rules, lists_tools=True))
    if family is None and (known.parser or known.own_reasoning):
        reasoning = PLAIN.reasoning
        if known.markers:
            reasoning = Reasoning(open=known.markers[0], close=known.markers[1])
        if known.parser:
            rules = replace(rules, lists_tools=True, shows_calls=True, shows_results=True)
        family = replace(PLAIN, reasoning=reasoning)
        return Dialect(family, rules, has_grammars=True, lacks_call_format=not known.parser)
    return Dialect(
        family or PLAIN, rules, raw=True, has_grammars=True, lacks_call_format=family is None
    )
