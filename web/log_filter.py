"""What is asked of the log, as query parameters. The pages, the API and the exports share them."""

import time
from collections.abc import Mapping
from typing import Annotated

from pydantic import BeforeValidator, model_validator

from ..backend.store import usage
from ..backend.store.requests import MAX_ID, Filter
from .inputs import Input, read_query, seconds, up_to

Seconds = Annotated[float | None, BeforeValidator(lambda text, at: seconds(text, at.field_name))]
Id = Annotated[int, *up_to(MAX_ID)]


class LogQuery(Input):
    model: str = ""
    status: str = ""
    key: str = ""
    """A key's name."""
    conversation: Id | None = None
    q: str = ""
    """Whole words in the latest message, the reply or the error."""
    flagged: bool = False
    since: Seconds = None
    """Unix time."""
    until: Seconds = None
    """Unix time."""
    within: Seconds = None
    """The last so many seconds."""
    before: Id = MAX_ID
    """A request's id."""
    after: Id = 0
    """A request's id."""

    @model_validator(mode="before")
    @classmethod
    def _within_wins(cls, given: dict[str, str]) -> dict[str, str]:
        if given.get("within"):
            return {name: text for name, text in given.items() if name != "since"}
        return given

    def as_filter(self) -> Filter:
        return Filter(
            model=self.model,
            status=self.status,
            text=self.q[:500],
            flagged=self.flagged,
            since=self.since if self.within is None else time.time() - self.within,
            until=self.until,
            before_id=self.before,
            after_id=self.after,
            key=self.key,
            conversation=self.conversation,
        )


class UsageQuery(Input):
    days: Annotated[int, *up_to(usage.MOST_DAYS)] = 30
    """So many, ending with today."""


def read_filter(query: Mapping[str, str]) -> Filter:
    return read_query(LogQuery, query).as_filter()
