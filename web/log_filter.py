"""The request log's filter, as query parameters. The page, the API and the exports share it."""

import time

from starlette.datastructures import QueryParams

from ..backend.store.requests import MAX_ID, Filter
from .inputs import seconds, whole_number


def read_filter(query: QueryParams) -> Filter:
    within = seconds(query.get("within"), "within")
    if within:
        since: float | None = time.time() - within
    else:
        since = seconds(query.get("since"), "since")
    return Filter(
        model=query.get("model", ""),
        status=query.get("status", ""),
        text=query.get("q", "")[:500],
        flagged=query.get("flagged", "") not in ("", "false", "0"),
        since=since,
        until=seconds(query.get("until"), "until"),
        before_id=whole_number(query.get("before"), "before", MAX_ID),
    )
