"""Errors that are meant for the user: each names its cause."""

from .wire.messages import Message


class ConsoleError(Exception):
    status = 500
    # For a request under /v1 that was refused: its number in the log.
    request_id: int | None = None
    # Sent again, the request would fail in the same way, or undo what a person has decided.
    is_final = True

    def __init__(self, message: Message, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.field = field
        self.code = code


class BadRequest(ConsoleError):
    status = 400


class Unauthorized(ConsoleError):
    status = 401


class Forbidden(ConsoleError):
    status = 403


class NotFound(ConsoleError):
    status = 404


class Conflict(ConsoleError):
    status = 409


class TooLarge(ConsoleError):
    status = 413


class InvalidSetting(ConsoleError):
    status = 422


class QueueFull(ConsoleError):
    status = 429
    is_final = False


class Cancelled(ConsoleError):
    status = 499


class ClientLeft(Cancelled):
    is_final = False


class WorkerFailed(ConsoleError):
    """The next worker may well answer: this request need not be what it failed on."""

    status = 502
    is_final = False


class WorkerStopped(WorkerFailed):
    """The console has ended the worker on purpose."""

    is_final = True


class HubFailure(ConsoleError):
    """Hugging Face cannot be reached, or has refused."""

    status = 502


class LoadFailed(ConsoleError):
    status = 503


class ServerUnavailable(ConsoleError):
    """An attached server cannot be used now. Whoever runs it may mend that at any moment."""

    status = 503
    is_final = False


class ShuttingDown(ConsoleError):
    status = 503
    is_final = False


class StoreUnavailable(ConsoleError):
    status = 503
    is_final = False


class DoesNotFit(ConsoleError):
    status = 507


class ContextExceeded(BadRequest):
    """Agents know it by the words of its first two sentences."""

    def __init__(
        self, tokens: int, limit: int, field: str, estimated: bool = False, for_memory: bool = False
    ) -> None:
        count = Message("at least {tokens}", tokens=tokens) if estimated else tokens
        message = Message(
            "This model's maximum context length is {limit} tokens. However, your messages "
            "resulted in {count} tokens, which exceeds the context window. Shorten the conversation.",
            limit=limit,
            count=count,
        )
        if for_memory:
            message = Message(
                "This model's maximum context length is {limit} tokens. However, your messages "
                "resulted in {count} tokens, which exceeds the context window that fits in the "
                "memory limit. Shorten the conversation, quantize the KV cache, or raise "
                "memory_limit_gb.",
                limit=limit,
                count=count,
            )
        super().__init__(message, field, "context_length_exceeded")
        self.tokens = tokens
        self.limit = limit


def message_of(error: BaseException) -> Message:
    """What to tell the user of any exception. One that we did not foresee is quoted."""
    if isinstance(error, ConsoleError):
        return error.message
    return Message.quote(f"{type(error).__name__}: {error}")


def about_field(name: str, reason: Message) -> Message:
    return Message("{field}: {reason}", field=name, reason=reason)
