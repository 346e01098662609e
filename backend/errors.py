"""Errors that are meant for the user: each names its cause."""


class ConsoleError(Exception):
    status = 500

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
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


class WorkerFailed(ConsoleError):
    status = 502


class LoadFailed(ConsoleError):
    status = 503


class StoreUnavailable(ConsoleError):
    status = 503


class DoesNotFit(ConsoleError):
    status = 507


class ContextExceeded(BadRequest):
    def __init__(self, tokens: int, limit: int, field: str, estimated: bool = False) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, your messages "
            f"resulted in {'at least ' * estimated}{tokens} tokens, which exceeds the context "
            "window. Shorten the conversation.",
            field,
            "context_length_exceeded",
        )
        self.tokens = tokens
        self.limit = limit
