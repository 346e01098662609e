"""A request's entry in the log, from its arrival to its end."""

import time
from typing import Any

from sqlalchemy import Connection

from ..processes import Message
from ..store import bodies, search, series
from ..store.tables import Request
from ..store.writer import Writer
from ..watch.reply_watch import ReplyWatch
from . import conversation
from .reply import ANSWER, REASONING, Reply


class Record:
    def __init__(self, row: Request, writer: Writer, keep_texts: bool) -> None:
        self.row = row
        self.keep_texts = keep_texts
        self.reply = Reply()
        self.watch = ReplyWatch(self.flag)
        self.reply.on_text = self.watch.feed
        self.began = time.perf_counter()
        self.first_token_at: float | None = None
        # The request as a chat request, once it has passed validation.
        self.chat: dict[str, Any] = {"messages": []}
        # The worker's closing account of it.
        self.trace: Message = {}
        self._writer = writer

    def save(self) -> None:
        self._writer.put(self.row)

    def keep_body(self, body: dict[str, Any], size: int) -> None:
        self.chat = conversation.as_chat(self.row.route, body)
        if self.keep_texts:
            self.row.preview = conversation.preview(self.chat["messages"])
            self._writer.submit(lambda db: bodies.store(db, self.row.id, body), size=size)

    def flag(self, finding: dict[str, Any]) -> None:
        self.row.flagged = True
        self.row.findings = [*self.row.findings, self._for_log(finding)]
        self.save()

    def _for_log(self, finding: dict[str, Any]) -> dict[str, Any]:
        return {name: v for name, v in finding.items() if self.keep_texts or name != "sample"}

    def enter(self, status: str) -> None:
        if self.row.status in ("queued", "prefill") and self.row.status != status:
            self.row.status = status
            if status == "decode":
                self.first_token_at = time.perf_counter()
                self.row.ttft_seconds = self.first_token_at - self.began
            self.save()

    def follow(self, event: Message) -> None:
        row = self.row
        match event["phase"]:
            case "accepted":
                row.prompt_tokens = event["prompt_tokens"]
            case "started":
                self.watch.expect_raw_text(event["thinking"])
            case "prefill":
                row.prefilled_tokens, row.cached_tokens = event["done"], event["cached"]
                self.enter("prefill")
                self.save()
            case "decode":
                row.completion_tokens = event["tokens"]
                self.watch.feed_raw(event["text"])
                self.enter("decode")
            case "end":
                self.trace = event

    def settle(self) -> None:
        """Join the worker's figures and the reply's, before the reply is closed with them."""
        row, reply, trace = self.row, self.reply, self.trace
        for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
            counted = getattr(reply, name) if getattr(row, name) is None else getattr(row, name)
            setattr(row, name, counted)
            setattr(reply, name, counted)
        row.drafted, row.accepted = trace.get("drafted"), trace.get("accepted")
        row.notes = [*row.notes, *trace.get("notes", [])]
        for name in ("max_tokens", "max_output_tokens"):
            if "max_tokens" in trace and name in row.parameters:
                row.parameters = {**row.parameters, name: trace["max_tokens"]}
        if "max_tokens" in trace and row.completion_tokens == trace["max_tokens"]:
            row.notes = [*row.notes, "The reply ended where the context window does."]
        if "images_encoded" in trace:
            row.notes = [*row.notes, f"Images or tiles encoded: {trace['images_encoded']}."]
        row.total_seconds = time.perf_counter() - self.began
        row.stages = self._stages(row.total_seconds)

    def _stages(self, total: float) -> dict[str, float]:
        stages: dict[str, float] = self.row.stages | self.trace.get("stages", {})
        ttft = self.row.ttft_seconds
        if ttft is not None:
            stages["decode"] = total - ttft
            if "prefill" in stages:
                # Whatever else came before the first token was a wait, here or in the engine.
                working = sum(s for name, s in stages.items() if name not in ("queue", "decode"))
                stages["queue"] = max(0.0, ttft - working)
            else:
                stages["prefill"] = ttft - stages.get("queue", 0) - stages.get("load", 0)
        return {name: round(seconds, 6) for name, seconds in stages.items()}

    def close(self, status: str, error: str | None, saved_seconds: float = 0) -> None:
        row = self.row
        self.watch.finish(ended=self.reply.finish_reason in ("stop", "end_turn", "completed"))
        across_requests = [finding for finding in row.findings if "channel" not in finding]
        row.findings = across_requests + list(map(self._for_log, self.watch.findings))
        row.status, row.error, row.finish_reason = status, error, self.reply.finish_reason
        row.total_seconds = row.total_seconds or time.perf_counter() - self.began
        self.save()
        if self.keep_texts:
            reply, messages = self.reply.as_stored(), self.chat["messages"]
            self._writer.submit(lambda db: store_texts(db, row, messages, reply), size=1000)
        if row.ttft_seconds is not None and row.prompt_tokens and row.cached_tokens is not None:
            totals = row.created_at, row.model, row.prompt_tokens, row.cached_tokens, saved_seconds
            self._writer.submit(lambda db: series.add_usage(db, *totals))


def store_texts(
    db: Connection, row: Request, messages: list[Message], reply: dict[str, Any] | None
) -> None:
    texts = [conversation.text_of(message) for message in conversation.latest(messages)]
    if reply:
        db.exec_driver_sql(
            "UPDATE content SET reply = ? WHERE request_id = ?", (bodies.pack(reply), row.id)
        )
        texts += [reply[REASONING], reply[ANSWER]]
        texts += [f"{call['name']} {call['arguments']}" for call in reply["tool_calls"]]
    search.add(db, row.id, "\n".join(texts), search.tags(row.model, row.status, row.flagged))
