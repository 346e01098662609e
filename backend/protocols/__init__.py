"""For each API, a file that reads its requests and one that writes its replies."""

import contextlib

from ..conversation.turns import Conversation, Json
from ..errors import ConsoleError
from . import (
    anthropic,
    chat,
    completions,
    embeddings,
    ollama,
    rerank,
    responses,
    tokenize,
    transcriptions,
)
from .base import Protocol

PROTOCOLS: dict[str, Protocol] = {
    protocol.route: protocol
    for protocol in (
        chat.Chat(),
        completions.Completions(),
        responses.Responses(),
        responses.InputTokens(),
        anthropic.Messages(),
        anthropic.CountTokens(),
        embeddings.Embeddings(),
        rerank.Rerank(),
        transcriptions.Transcriptions(),
        transcriptions.Translations(),
        ollama.Chat(),
        ollama.Generate(),
        ollama.RawGenerate(),
        ollama.Embed(),
        ollama.Embeddings(),
        ollama.Load(),
        tokenize.Tokenize(),
        tokenize.Detokenize(),
    )
}


def conversation_of(route: str, body: Json) -> Conversation:
    """For a request in the log."""
    return PROTOCOLS[route].read(body, notes=[])


def route_of(body: Json) -> str | None:
    """For a stored body whose row was lost: the first route that takes it unchanged."""
    for route, protocol in PROTOCOLS.items():
        with contextlib.suppress(ConsoleError):
            call = protocol.validate(body)
            if call.body == body and call.protocol.route == route:
                return route
    return None
