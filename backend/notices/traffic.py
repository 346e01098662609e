"""The requests of a period, with all that makes two of them alike."""

import bisect
import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from ..protocols import PROTOCOLS
from ..store.database import Database
from ..store.requests import first_id_at, last_id_before
from ..store.tables import Request
from .periods import Period
from .readings import MachineReading

# A change is judged by so many requests after it. What comes later has other causes.
SAMPLE_REQUESTS = 100
# The requests of any model that are read on each side of a sample's, to find what ran beside them.
NEIGHBOURS = 64
MOST_NEIGHBOURS = 5000
# The parameters that change how a reply is computed.
SHAPING = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "logit_bias", "logprobs", "format", "tool_choice", "enable_thinking",
    "thinking_budget", "force_thinking", "chat_template_kwargs",
)  # fmt: skip
COMPUTING_ROUTES = [
    route
    for route, protocol in PROTOCOLS.items()
    if protocol.task in ("chat", "complete", "embed", "rank")
]
# The finish reason, in each protocol's word.
AT_OUTPUT_LIMIT = ("length", "max_tokens", "max_output_tokens")


@dataclass(frozen=True)
class Sample:
    id: int
    run_id: int
    prompt: str
    tokens: int
    cached: int
    written: int
    # The reply ended at its output limit.
    was_cut: bool
    prefill_seconds: float
    decode_seconds: float
    # The share of its reply that came from accepted drafts. None if it did not speculate.
    drafted_share: float | None
    has_images: bool
    parameters: dict[str, Any]
    peak_bytes: int | None
    # The average number of other requests, of any model, that ran meanwhile.
    company: float
    # The rows of all that its worker had meanwhile, padded to the longest.
    batch_tokens: int
    # The tokens that its worker had computed by its end, which its cache may hold: at least so
    # many, and exactly so many if `has_whole_history`.
    history: int
    has_whole_history: bool
    is_faulty: bool
    miss_cause: str | None
    # None for a request of an earlier release, and for one that another machine served.
    machine: MachineReading | None = None
    ended_at: float = 0

    @property
    def uncached(self) -> int:
        return self.tokens - self.cached


@dataclass(frozen=True)
class Traffic:
    first: list[Sample]
    # With the period's last requests too.
    all: list[Sample]
    # More requests would not change `first`.
    is_full: bool


def traffic_of(database: Database, model_id: str, period: Period) -> Traffic:
    with database.session() as session:
        query = _requests_of(session, model_id, period)
        first = list(session.exec(query.order_by(col(Request.id)).limit(SAMPLE_REQUESTS)))
        is_full, last = len(first) == SAMPLE_REQUESTS, []
        if is_full and period.until < math.inf:
            later = query.where(Request.id > first[-1].id).order_by(col(Request.id).desc())
            last = list(session.exec(later.limit(SAMPLE_REQUESTS)))[::-1]
        begun_earlier = set() if period.begins_with_run else {min(period.runs)}
        samples = _samples(session, first, begun_earlier)
        return Traffic(samples, samples + _samples(session, last, set(period.runs)), is_full)


def following(database: Database, model_id: str, period: Period, request_id: int) -> list[Sample]:
    """The period's next requests after that one."""
    with database.session() as session:
        query = _requests_of(session, model_id, period).where(Request.id > request_id)
        rows = list(session.exec(query.order_by(col(Request.id)).limit(SAMPLE_REQUESTS)))
        return _samples(session, rows, set(period.runs))


def latest_readings(database: Database, model_id: str, limit: int) -> dict[int, MachineReading]:
    """By request, newest first. Of the latest requests, those that have one."""
    query = select(Request.id, Request.machine).where(
        Request.model == model_id, Request.status == "done"
    )
    with database.session() as session:
        rows = session.exec(query.order_by(col(Request.id).desc()).limit(limit))
        return {number: MachineReading(**stored) for number, stored in rows if stored}


def samples_of(database: Database, request_ids: list[int]) -> list[Sample]:
    query = select(Request).where(col(Request.id).in_(request_ids)).order_by(col(Request.id))
    with database.session() as session:
        rows = list(session.exec(query))
        return _samples(session, rows, {row.run_id or 0 for row in rows})


def _requests_of(session: Session, model_id: str, period: Period) -> SelectOfScalar[Request]:
    query = select(Request).where(
        Request.model == model_id,
        Request.id >= first_id_at(session, period.since),
        col(Request.run_id).in_(period.runs),
        Request.status == "done",
        col(Request.route).in_(COMPUTING_ROUTES),
    )
    if period.until < math.inf:
        query = query.where(Request.id <= last_id_before(session, period.until))
    return query


@dataclass(frozen=True)
class _Span:
    began: float
    ended: float
    run_id: int | None
    tokens: int


def _span(row: Request) -> _Span:
    """One that is in flight has no end yet."""
    began = row.created_at + row.stages.get("load", 0)
    ended = math.inf if row.status in ("prefill", "decode") else row.created_at
    if row.total_seconds is not None:
        ended = row.created_at + row.total_seconds
    return _Span(began, ended, row.run_id, (row.prompt_tokens or 0) + (row.completion_tokens or 0))


def _samples(session: Session, rows: list[Request], begun_earlier: set[int]) -> list[Sample]:
    if not rows:
        return []
    near = col(Request.id).between(rows[0].id - NEIGHBOURS, rows[-1].id + NEIGHBOURS)
    query = select(Request).where(near).order_by(col(Request.id)).limit(MOST_NEIGHBOURS)
    neighbours = list(session.exec(query))
    spans = sorted(map(_span, neighbours), key=lambda span: span.began)
    starts, chosen = [span.began for span in spans], {row.id for row in rows if row.prompt_tokens}
    history, samples = Counter[int | None](), []
    for row in neighbours:
        own = _span(row)
        if row.prefilled_tokens or row.ttft_seconds:
            history[row.run_id] += own.tokens - (row.cached_tokens or 0)
        if row.id in chosen:
            earlier = itertools.islice(spans, bisect.bisect_right(starts, own.ended))
            beside = [span for span in earlier if span.ended > own.began]
            is_whole = row.run_id not in begun_earlier
            samples.append(_sample(row, beside, history[row.run_id], is_whole))
    return samples


def _sample(row: Request, beside: list[_Span], history: int, has_whole_history: bool) -> Sample:
    """`beside` has the request's own span too."""
    own, written = _span(row), row.completion_tokens or 0
    shared = sum(min(span.ended, own.ended) - max(span.began, own.began) for span in beside)
    batch = [span.tokens for span in beside if span.run_id == row.run_id] or [own.tokens]
    return Sample(
        id=row.id,
        run_id=row.run_id or 0,
        prompt=f"{row.prompt_tokens} {row.preview}",
        tokens=row.prompt_tokens or 0,
        cached=row.cached_tokens or 0,
        written=written,
        was_cut=row.finish_reason in AT_OUTPUT_LIMIT,
        prefill_seconds=row.stages.get("prefill", 0),
        decode_seconds=row.stages.get("decode", 0),
        drafted_share=None if row.accepted is None else row.accepted / max(1, written),
        has_images="images" in row.stages,
        parameters={name: row.parameters.get(name) for name in SHAPING},
        peak_bytes=row.peak_bytes,
        company=max(0.0, shared / max(1e-6, own.ended - own.began) - 1),
        batch_tokens=len(batch) * max(batch),
        history=history,
        has_whole_history=has_whole_history,
        # A finding with no channel is about the conversation that the client sent.
        is_faulty=any("channel" in finding for finding in row.findings),
        miss_cause=(row.cache_miss or {}).get("cause"),
        machine=MachineReading.from_stored(row.machine),
        ended_at=own.ended,
    )
