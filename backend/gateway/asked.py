"""A request with all of its defaults filled in, before it takes the form of one kind of engine."""

from dataclasses import dataclass, field

from .. import wire
from ..conversation import fitting
from ..conversation.dialect import Dialect
from ..conversation.turns import Conversation, Json
from ..protocols.base import Call
from ..wire.messages import Message
from .thinking import Thinking


@dataclass
class Asked:
    call: Call
    # The call's own, with its attachments resolved.
    conversation: Conversation
    dialect: Dialect
    grammars: list[wire.Grammar]
    render_only: bool
    # For a request that generates.
    call_forms: wire.CallForms | None = None
    sampling: Json = field(default_factory=dict)
    # None leaves it to the server. With 0, the prompt is only computed.
    max_tokens: int | None = None
    thinking: Thinking = field(default_factory=Thinking)
    # What was changed on the way.
    notes: list[Message] = field(default_factory=list)

    def fitted(self, conversation: Conversation) -> fitting.Fitted:
        fitted = fitting.fit(conversation, self.dialect.family, self.dialect.rules)
        self.notes += fitted.notes + self.thinking.notes
        return fitted
