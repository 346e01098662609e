"""The log: requests, conversations, usage and runs."""

from dataclasses import dataclass
from typing import Annotated, Any

from ...backend.console import Console
from ...backend.store import usage
from ...backend.store.requests import MAX_ID
from ...backend.store.tables import Request, RequestFields, RunFields
from ...backend.supervisor import stages
from ..inputs import Input, up_to
from ..log_filter import LogQuery, UsageQuery
from .operation import Api, Done

MAX_ROWS = 10_000
api = Api()


class Rows(Input):
    limit: Annotated[int, *up_to(MAX_ROWS)] = 50


class RequestsQuery(LogQuery, Rows):
    pass


class RunsQuery(Rows):
    model: str = ""


class ConversationsQuery(Rows):
    before: Annotated[int, *up_to(MAX_ID)] = MAX_ID
    """Those whose `last_request_id` is below this."""


class RequestView(RequestFields):
    conversation: int | None = None


class WholeRequest(RequestView):
    body: dict[str, Any] | None = None
    reply: dict[str, Any] | None = None


class RunView(RunFields):
    stages: list[stages.Summary]


@dataclass
class Requests:
    requests: list[RequestView]


@dataclass
class Runs:
    runs: list[RunView]


@dataclass
class ConversationView:
    """The figures are sums over its requests."""

    id: int
    client: str
    key: str | None
    model: str
    preview: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    flagged: int
    cache_misses: int
    last_request_id: int
    last_at: float
    stages: dict[str, float]


@dataclass
class Conversations:
    conversations: list[ConversationView]


@dataclass
class Day:
    date: str
    model: str
    key: str | None
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass
class Usage:
    days: list[Day]


def _described(console: Console, rows: list[Request]) -> list[dict[str, Any]]:
    links = console.workspace.conversations.links_of([row.id for row in rows])
    conversations = {request_id: link.conversation_id for request_id, link in links.items()}
    return [
        dict(row) | {"conversation": conversations.get(row.id)}
        for row in console.gateway.up_to_date(rows)
    ]


@api("GET", "requests")
def list_requests(console: Console, query: RequestsQuery) -> Requests:
    """Newest first. One that is in flight has its figures so far."""
    rows = console.workspace.requests.newest(query.as_filter(), query.limit)
    return Requests([RequestView.model_construct(**one) for one in _described(console, rows)])


@api("GET", "requests/{id:int}", large_fields={"body", "reply"})
def get_request(console: Console, id: int) -> WholeRequest:
    """One request, with its body and its reply if they were stored."""
    stored = console.workspace.requests.get(id)
    (fields,) = _described(console, [stored.request])
    return WholeRequest.model_construct(**fields, body=stored.body, reply=stored.reply)


@api("POST", "requests/{id:int}/cancel", status=202)
async def cancel_request(console: Console, id: int) -> Done:
    """Cancel a request that is in flight."""
    console.gateway.cancel(id)
    return Done()


@api("GET", "conversations")
def list_conversations(console: Console, query: ConversationsQuery) -> Conversations:
    """The one with the newest request first."""
    found = console.workspace.conversations.newest(query.limit, query.before)
    return Conversations([ConversationView(**dict(one), preview=words) for one, words in found])


@api("GET", "usage")
def get_usage(console: Console, query: UsageQuery) -> Usage:
    """Ended requests and their tokens, by local day, model and key. Oldest first."""
    workspace = console.workspace
    rows = usage.totals(
        workspace.database, workspace.keys.ids(), query.days, "date", "model", "key"
    )
    return Usage(
        [
            Day(row.date, row.model, row.key or None, *(getattr(row, n) for n in usage.FIGURES))
            for row in rows
        ]
    )


@api("GET", "runs")
def list_runs(console: Console, query: RunsQuery) -> Runs:
    """Each worker's life, newest first."""
    runs = console.runs(query.limit, query.model)
    fields: list[dict[str, Any]] = [
        dict(run) | {"stages": stages.summarize(run.stages)} for run in runs
    ]
    return Runs([RunView.model_construct(**one) for one in fields])
