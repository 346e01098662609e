"""A request's entry in the log, from its arrival to its end."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import xxhash
from sqlalchemy import Connection

from .. import wire
from ..conversation.reply import ANSWER, REASONING, Reply
from ..conversation.traces import ReplyTraces, Tracer
from ..conversation.turns import Conversation
from ..errors import ConsoleError, DoesNotFit, LoadFailed, WorkerFailed
from ..protocols.base import LIMIT_NAMES, Call
from ..store import bodies, links, redaction, search, series, upkeep, usage
from ..store.tables import Request
from ..store.writer import Writer
from ..watch.reply_watch import ReplyWatch
from ..wire.messages import Message

# Of a request that was refused, the log keeps the body only if it adds so little, when
# compressed. A first prompt of 100,000 tokens does. Search has the end of its text.
REFUSED_BYTES = 200_000
REFUSED_CHARACTERS = 4000


class Record:
    def __init__(self, row: Request, writer: Writer, keep_texts: bool) -> None:
        self.row = row
        self.keep_texts = keep_texts
        self.watch = ReplyWatch(self.flag)
        self.reply = Reply(self.watch)
        self.began = time.perf_counter()
        self.first_token_at: float | None = None
        # Empty until the request has passed validation.
        self.conversation = Conversation()
        # What the log's search finds it by.
        self._texts: list[str] = []
        # The worker's closing account of it.
        self.summary = wire.RequestSummary()
        # Gives the row its `cache_miss`. It is a write, since it needs the request's parent.
        self.judge_cache: Callable[[Connection, Request], None] | None = None
        # What holds up its prompt in the worker.
        self.waits: wire.Waits | None = None
        self._writer = writer
        self._tracer: Tracer | None = None
        # Its error came before any worker had seen it, and so cannot quote it.
        self._is_about_model = False

    def save(self) -> None:
        self._writer.put(self._as_stored())

    def _as_stored(self) -> Request:
        if self.keep_texts:
            return self.row
        stored = redaction.request(self.row)
        if self._is_about_model:
            stored.error = self.row.error
        elif self.row.error:
            stored.error = redaction.message(self.row.error)
        return stored

    def keep_body(self, call: Call) -> None:
        self.conversation = call.conversation
        row, body = self.row, None
        if call.protocol.generates:
            self._tracer = Tracer(call.conversation, row.key or "")
        if self.keep_texts:
            row.preview = call.conversation.preview()
            self._texts = call.conversation.latest_texts()
            # Its `input` has the whole conversation by now, so a replay needs no earlier response.
            body = {n: value for n, value in call.body.items() if n != "previous_response_id"}
        tracer = self._tracer

        def store(db: Connection) -> None:
            if body:
                bodies.store(db, row.id, body)
            # Here, so that the first token does not wait for the digests.
            if tracer and not (body and links.wait_in_line(db, row.id)):
                links.add(db, row, tracer.of_request())

        self.save()  # first, since a link to no request is dropped
        self._writer.submit(store, size=call.size)

    def note_refused(self, prompt: Any) -> None:
        """It could not be read as a conversation, so the texts of its last message are taken as they lie."""
        if self.keep_texts:
            last = prompt[-1:] if isinstance(prompt, list) else prompt
            self._texts = list(_texts_in(last))

    def so_far(self) -> Request:
        """A copy of the row, with the figures that are known by now."""
        row, reply = self.row, self.reply
        now = self._as_stored()
        if now is row:
            now = Request(**{name: getattr(row, name) for name in Request.model_fields})
        for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
            if getattr(now, name) is None:
                setattr(now, name, getattr(reply, name))
        if row.total_seconds is None:
            elapsed = time.perf_counter() - self.began
            now.stages = self._stages(elapsed)
            if row.status == "queued" and not row.stages:
                now.stages = {"queue": elapsed}
            elif row.status == "prefill":
                now.stages |= {"prefill": elapsed - sum(now.stages.values())}
        return now

    def add_note(self, note: Message) -> None:
        # A new list, since a page may be reading the old one on another thread.
        self.row.notes = [*self.row.notes, note]

    def note_handed_back(self, has_begun: bool) -> None:
        """Its worker has been unloaded. A reply that has begun keeps the times to its first token."""
        if has_begun:
            stages = dict(self.row.stages)
            for name, seconds in self.summary.stages.items():
                stages[name] = stages.get(name, 0.0) + seconds
            self.row.stages = stages
        else:
            self.row.status = "queued"
        self.summary = wire.RequestSummary()
        note = Message(
            "Its model was unloaded to make room for another's request, and loaded again."
        )
        if note not in self.row.notes:
            self.add_note(note)

    def flag(self, finding: dict[str, Any]) -> None:
        self.row.flagged = True
        self.row.findings = [*self.row.findings, finding]
        self.save()

    def add_rescue(self, rescue: dict[str, Any]) -> None:
        self.row.rescues = [*self.row.rescues, rescue]
        self.save()

    def enter(self, status: str) -> None:
        if self.row.status in ("queued", "prefill") and self.row.status != status:
            self.row.status = status
            if status == "decode":
                self.first_token_at = time.perf_counter()
                self.row.ttft_seconds = self.first_token_at - self.began
            self.save()

    def follow(self, event: wire.RequestEvent) -> None:
        row = self.row
        match event:
            case wire.Accepted():
                row.prompt_tokens = self.reply.prompt_tokens = event.prompt_tokens
            case wire.Waits():
                self.waits = event
            case wire.Prefilled():
                row.prefilled_tokens, row.cached_tokens = event.done_tokens, event.cached_tokens
                if row.status == "queued":
                    row.status = "prefill"
                self.save()
            case wire.Decoded():
                row.completion_tokens = (row.completion_tokens or 0) + 1
                self.enter("decode")
            case wire.Ended():
                self.summary = _joined(self.summary, event.summary)

    def settle(self) -> None:
        """Join the worker's figures and the reply's, before the reply is closed with them."""
        row, reply, summary = self.row, self.reply, self.summary
        for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
            if getattr(row, name) is None:
                setattr(row, name, getattr(reply, name))
            else:
                setattr(reply, name, getattr(row, name))
        row.drafted, row.accepted = summary.drafted, summary.accepted
        for note in summary.notes + reply.notes:
            self.add_note(note)
        if summary.max_tokens is not None:
            for name in LIMIT_NAMES:
                if name in row.parameters:
                    row.parameters = {**row.parameters, name: summary.max_tokens}
            if row.completion_tokens == summary.max_tokens:
                self.add_note(Message("The reply ended where the context window does."))
        if summary.images_encoded:
            self.add_note(
                Message("Images or tiles encoded: {count}.", count=summary.images_encoded)
            )
        row.total_seconds = time.perf_counter() - self.began
        row.stages = self._stages(row.total_seconds)

    def _stages(self, total: float) -> dict[str, float]:
        stages = dict(self.row.stages)
        for name, seconds in self.summary.stages.items():
            stages[name] = stages.get(name, 0.0) + seconds
        ttft = self.row.ttft_seconds
        if ttft is not None:
            if "prefill" not in stages:  # an engine that tells nothing of its stages
                rest = "prefill"
            elif self.summary.had_company:
                rest = "queue"
            else:
                rest = "handover"
            stages[rest] = stages.get(rest, 0.0) + max(0.0, ttft - sum(stages.values()))
            stages["decode"] = total - ttft
        return {name: round(seconds, 6) for name, seconds in stages.items()}

    def close(self, status: str, error: ConsoleError | None, saved_seconds: float = 0) -> None:
        row = self.row
        self.watch.finish(ended=self.reply.ended_by_model)
        across_requests = [finding for finding in row.findings if "channel" not in finding]
        row.findings = across_requests + list(self.watch.findings)
        row.status = status
        row.error = error.message if error else None
        row.total_seconds = row.total_seconds or time.perf_counter() - self.began
        self._is_about_model = isinstance(error, LoadFailed | DoesNotFit)
        stored = self._as_stored()
        self._writer.put(stored)
        if judge := self.judge_cache:
            self._writer.submit(lambda db: judge(db, stored), size=len(self.summary.prompt or ""))
        texts, reply = self._texts, self.reply.as_stored()
        traces = self._tracer.of_reply(reply) if self._tracer else None
        self._writer.submit(lambda db: add_to_totals(db, stored, traces))
        tokens = usage.tokens_of(row)
        # One on which a worker failed is kept whole, for a replay or a diagnosis.
        if status == "failed" and not tokens.prompt and not isinstance(error, WorkerFailed):
            texts = ["\n".join(texts)[-REFUSED_CHARACTERS:]]
            self._writer.submit(lambda db: _drop_large_body(db, row.id))
        if self.keep_texts and self.conversation.turns:
            if self.summary.prompt is not None:
                reply[bodies.PROMPT_DIGEST] = prompt_digest(self.summary.prompt)
            self._writer.submit(lambda db: store_texts(db, stored, texts, reply), size=1000)
        elif error:
            self._writer.submit(lambda db: store_texts(db, stored, texts, None), size=1000)
        if row.ttft_seconds is not None and row.prompt_tokens and row.cached_tokens is not None:
            totals = row.created_at, row.model, tokens.prompt, tokens.cached, saved_seconds
            self._writer.submit(lambda db: series.add_usage(db, *totals))


def _joined(earlier: wire.RequestSummary, later: wire.RequestSummary) -> wire.RequestSummary:
    """A rescued reply has a summary for each time that it was sent. The first has its prompt's figures."""
    if not earlier.stages:
        return later
    joined = replace(earlier, finish_reason=later.finish_reason, failure=later.failure)
    for note in later.notes:
        joined.note(note)
    if later.drafted is not None:
        joined.drafted = (earlier.drafted or 0) + later.drafted
        joined.accepted = (earlier.accepted or 0) + (later.accepted or 0)
    return joined


def _drop_large_body(db: Connection, request_id: int) -> None:
    if bodies.drop_if_large(db, request_id, REFUSED_BYTES):
        upkeep.release_free_pages(db)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict):
        for key in ("content", "text", "output"):
            yield from _texts_in(value.get(key))


def prompt_digest(prompt: str) -> str:
    return xxhash.xxh3_64_hexdigest(prompt.encode())


def add_to_totals(db: Connection, row: Request, reply: ReplyTraces | None) -> None:
    usage.add(db, row)
    links.finish(db, row, reply)


def store_texts(
    db: Connection,
    row: Request,
    latest_texts: list[str],
    reply: dict[str, Any] | None,
) -> None:
    texts = list(latest_texts)
    if reply:
        db.exec_driver_sql(
            "UPDATE content SET reply = ? WHERE request_id = ?", (bodies.pack(reply), row.id)
        )
        texts += [reply[REASONING], reply[ANSWER]]
        texts += [f"{call['name']} {call['arguments']}" for call in reply["tool_calls"]]
    if row.error:
        texts.append(row.error)
    tags = search.tags(row.model, row.status, row.flagged, row.key or "")
    search.add(db, row.id, "\n".join(texts), tags)
