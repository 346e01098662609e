"""The ways in which work on one request ends early. None of them is a fault."""

from ... import wire
from ...wire.messages import Message


class Refused(Exception):
    def __init__(self, failure: wire.Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class ClientLeft(Exception):
    pass


def unusable(message: Message, field: str | None = None) -> Refused:
    return Refused(wire.Unusable(message, field=field))
