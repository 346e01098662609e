"""Read requests to /v1/completions."""

from typing import Annotated

from pydantic import Field

from ..conversation.turns import Conversation, Json, Turn
from ..errors import BadRequest
from ..wire.messages import Message
from . import fields, sse
from .base import Protocol
from .chat import TextGeneration
from .completion_writer import CompletionWriter
from .fields import Items

# Of one request: its prompts, times `n`.
MAX_CHOICES = 2048

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[Items[TokenId], Field(min_length=1)]
Several = Field(min_length=1)


class CompletionRequest(TextGeneration):
    prompt: str | Annotated[Items[str], Several] | TokenIds | Annotated[Items[TokenIds], Several]
    suffix: str | None = None
    echo: bool | None = None
    # How many alternatives each token gets.
    logprobs: Annotated[int, Field(ge=0, le=20)] | bool | None = None


def prompts_of(body: Json) -> list[str] | list[list[int]]:
    given = body["prompt"]
    if isinstance(given, str) or isinstance(given[0], int):
        return [given]
    return list(given)


class Completions(Protocol):
    route = "completions"
    schema = CompletionRequest
    writer = CompletionWriter
    task = "complete"
    prompt_field = "prompt"
    closing = sse.DONE

    def check(self, body: Json) -> None:
        prompts = prompts_of(body)
        if len(prompts) == 1:
            body["prompt"] = prompts[0]
        if body.get("logprobs") is False:
            del body["logprobs"]
        if len(prompts) * body.get("n", 1) > MAX_CHOICES:
            message = Message(
                "n times the number of prompts must be at most {limit:,}.", limit=MAX_CHOICES
            )
            raise BadRequest(message, "prompt" if len(prompts) > MAX_CHOICES else "n")
        if not body.get("suffix"):
            if not all(prompts):
                raise BadRequest(Message("A prompt with no suffix must not be empty."), "prompt")
        elif body.get("echo") or not isinstance(prompts[0], str):
            raise BadRequest(Message("suffix cannot be used with echo or token ids."), "suffix")

    def read(self, body: Json, notes: list[Message]) -> Conversation:
        """Several prompts are a turn each, until `choices.split` has parted them."""
        prompts = prompts_of(body)
        options = fields.options_of(body, body.get("max_tokens"), {}, body.get("stop", []))
        if "logprobs" in body:
            options.sampling |= {"logprobs": True, "top_logprobs": int(body["logprobs"])}
        return Conversation(
            [Turn("user", [str(prompt)]) for prompt in prompts],
            options=options,
            suffix=body.get("suffix") or None,
            prompt_ids=None if isinstance(prompts[0], str) else prompts[0],
            scores_prompt=body.get("echo", False) and "logprobs" in body,
        )
