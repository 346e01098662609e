"""For each API, a file that reads its requests and one that writes its replies."""

from ..conversation.turns import Conversation, Json
from . import anthropic, chat, embeddings, responses
from .base import Protocol

PROTOCOLS: dict[str, Protocol] = {
    protocol.route: protocol
    for protocol in (
        chat.Chat(),
        chat.Completions(),
        responses.Responses(),
        anthropic.Messages(),
        anthropic.CountTokens(),
        embeddings.Embeddings(),
    )
}


def conversation_of(route: str, body: Json) -> Conversation:
    """For a request in the log."""
    return PROTOCOLS[route].read(body, notes=[])
