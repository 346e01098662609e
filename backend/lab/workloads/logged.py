"""Workloads from the log: chosen requests, or a whole conversation."""

from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from ...errors import BadRequest, TooLarge
from ...protocols import PROTOCOLS
from ...store.requests import MAX_ID, RequestLog, Stored, name_requests
from ...store.tables import IN_FLIGHT, Request
from ...wire.messages import Message
from ...workspace import Workspace
from .workload import DEFAULT_MAX_TOKENS, Item, Workload

MOST_REPLY_TOKENS = 8192
MAX_TURNS = 2000


def from_log(log: RequestLog, request_ids: list[int]) -> Workload:
    items = [_item(log.get(request_id)) for request_id in request_ids]
    arguments = [word for request_id in request_ids for word in ("--request", str(request_id))]
    return Workload(name_requests(request_ids), items, arguments)


def of_conversation(workspace: Workspace, number: int) -> Workload:
    """Its requests to its main model, with those of sub-agents, which share that model's cache."""
    totals, _ = workspace.conversations.get(number)
    turns = workspace.conversations.turns(number, MAX_TURNS + 1, MAX_ID)
    if len(turns) > MAX_TURNS:
        raise TooLarge(
            Message(
                "Conversation {number} has more than {limit:,} requests, which is the most that "
                "a trial replays.",
                number=number,
                limit=MAX_TURNS,
            ),
            "conversation",
        )
    items: list[Item] = []
    for turn in reversed(turns):
        stored = workspace.requests.get(turn.id)
        if stored.body and stored.request.model == totals.model and turn.status not in IN_FLIGHT:
            body = _sharing(stored.body, items[-1].body) if items else stored.body
            profile = _profile_values(workspace, stored.request)
            items.append(replace(_item(stored), body=body, turn=turn.number, profile=profile))
    if not items:
        raise BadRequest(
            Message(
                "Conversation {number} cannot be replayed: the log has the body of none of its "
                "finished requests. Bodies are kept while store_bodies is on.",
                number=number,
            ),
            "conversation",
        )
    omission = None
    if len(items) < len(turns):
        omission = Message(
            "The replay leaves out {count:,} of the conversation's {total:,} requests: those that "
            "went to another model, were still running, or have no stored body.",
            count=len(turns) - len(items),
            total=len(turns),
        )
    title = Message("conversation {number}", number=number)
    arguments = ["--conversation", str(number)]
    return Workload(title, items, arguments, conversation=number, omission=omission)


def _item(stored: Stored) -> Item:
    """As its client sent it. The defaults that it ran with are the variant's to give."""
    request = stored.request
    if not PROTOCOLS[request.route].generates:
        raise BadRequest(
            Message(
                "Request {number} is for {route}, which has no reply.",
                number=request.id,
                route=PROTOCOLS[request.route].path,
            )
        )
    # Far enough to show what it showed, without waiting out a runaway reply each time.
    enough = max(DEFAULT_MAX_TOKENS, min(2 * (request.completion_tokens or 0), MOST_REPLY_TOKENS))
    return Item(
        name_requests([request.id]),
        stored.replayable_body(),
        route=request.route,
        most_tokens=enough,
        seed=request.parameters.get("seed", 0),
        prefers_greedy=False,
        prompt_tokens=request.prompt_tokens,
        completion_tokens=request.completion_tokens,
        request_id=request.id,
    )


def _sharing(body: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """Each turn repeats the history. With a copy for each, memory would grow with its square."""
    shared = dict(body)
    for name, value in body.items():
        before = earlier.get(name)
        if isinstance(value, list) and isinstance(before, list):
            repeated = [_either(old, new) for old, new in zip(before, value, strict=False)]
            shared[name] = repeated + value[len(repeated) :]
        else:
            shared[name] = _either(before, value)
    return shared


def _either(old: Any, new: Any) -> Any:
    """Not by `==`, which ignores the order of keys. A prompt has that, and the cache breaks on it."""
    return old if to_json(old) == to_json(new) else new


def _profile_values(workspace: Workspace, request: Request) -> dict[str, Any]:
    """As they were then."""
    name = request.parameters.get("profile")
    if name is None:
        return {}
    profiles = workspace.settings.values_at(request.model, request.created_at)["profiles"]
    return dict(profiles.get(name, {}))
