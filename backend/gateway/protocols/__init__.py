"""One file for each API's requests, and one for relaying its replies."""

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
