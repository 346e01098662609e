"""One request's whole state in the worker, from its arrival to its end."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ... import wire
from ...wire.messages import Message
from ...wire.plans import Prompt
from ..cache import prompts
from ..cache.cached_prompt import CachedPrompt
from ..memory.reservation import Reservation
from .prefill import PromptPrefill
from .prompt_scores import PromptScorer
from .refusals import ClientLeft
from .reply_writer import ReplyWriter
from .sampling import Sampler
from .scheduler import Phase, Schedulable
from .text_batches import Steps

AT_MEMORY_LIMIT = Message("The reply ended where the memory limit does.")
PREEMPTED = Message("It was paused while another request needed its memory, and then went on.")


@dataclass(eq=False, kw_only=True)
class Sequence(Schedulable):
    send: Callable[[wire.Event], None]
    summary: wire.RequestSummary = field(default_factory=wire.RequestSummary)
    reservation: Reservation = field(default_factory=Reservation)
    is_being_prepared: bool = False

    # Made before it is scheduled: `texts` to embed, rerank or transcribe, or else the others.
    texts: Steps | None = None
    prompt: Prompt = field(default_factory=lambda: Prompt([]))
    # The processor's arrays for its images.
    image_inputs: dict[str, Any] = field(default_factory=dict)
    sampler: Sampler = field(default_factory=Sampler)
    # None on the ranks that give no replies.
    writer: ReplyWriter | None = None
    # Until each of the prompt's tokens has its logprobs, if they are wanted.
    prompt_scorer: PromptScorer | None = None
    stop_tokens: set[int] = field(default_factory=set)
    max_tokens: int = 0
    may_not_fit: bool = False

    # From its admission: its prompt as the cache knows it, and how often that had been cleared.
    known_as: prompts.Prompt | None = None
    cache_clears: int = 0
    # From its admission until its first token.
    prefill: PromptPrefill | None = None
    cached_prompt: CachedPrompt | None = None
    cached_tokens: int = 0
    waits: wire.Waits | None = None
    reply_ids: list[int] = field(default_factory=list)
    # When its present stage began, less any time that was counted for another.
    stage_began: float = field(default_factory=time.perf_counter)
    _ending: threading.Lock = field(default_factory=threading.Lock)

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.reply_ids)

    @property
    def bytes_to_prepare_again(self) -> int:
        return 0 if self.image_inputs else self.reservation.image_bytes

    def preempt(self) -> None:
        """Its sampler and its writer stay as they are, and its reply becomes part of the prefill."""
        self.phase = Phase.WAITING
        self.batch = None
        scored = self.prompt_scorer.done if self.prompt_scorer else None
        self.prompt = replace(self.prompt, written=list(self.reply_ids), scored_tokens=scored)
        self.prompt_tokens = self.length
        self.cached_tokens = self.computed_tokens = 0
        self.shared_starts = {}
        self.summary.note(PREEMPTED)

    def replay(self) -> None:
        """Bring a new sampler and writer to where the reply was preempted."""
        self.reply_ids = list(self.prompt.written)
        self.prompt_tokens = self.length
        for token in self.reply_ids:
            self.sampler.record(token)
            if self.writer:
                self.writer.write(self.id, token, [], self.summary)

    def end_after_next_token(self) -> None:
        self.max_tokens = len(self.reply_ids) + 1
        self.summary.note(AT_MEMORY_LIMIT)

    def refuse(self, failure: wire.Failure) -> None:
        """A reply that has begun cannot be refused, and ends as it stands."""
        if self.reply_ids and isinstance(failure, wire.TooLong):
            self.summary.finish_reason = "length"
            self.summary.note(AT_MEMORY_LIMIT)
            rest = self.writer and self.writer.write(self.id, None, [], self.summary)
            if rest and rest != wire.Decoded(self.id, ""):
                self.send(rest)
            self.end()
        else:
            self.end(failure)

    def append(self, token: int) -> None:
        summary = self.summary
        self.reply_ids.append(token)
        if token in self.stop_tokens:
            summary.finish_reason = "stop"
        elif len(self.reply_ids) >= self.max_tokens:
            summary.finish_reason = "length"
        if self.sampler.failure:
            self.end(self.sampler.failure)
        elif self.writer and not self.has_ended:
            try:
                decoded = self.writer.write(self.id, token, self.sampler.logprobs(), summary)
                replaced = self.sampler.replaced_by(token)
                self.send(decoded if replaced is None else replace(decoded, replaced=replaced))
            except Exception as error:  # of the engine's parsers, and no fault of the batch's
                logging.exception("A reply could not be read")
                self.end(wire.Fault(str(error)))
        if summary.finish_reason:
            self.end()
        else:
            self.sampler.record(token)

    def end_without_reply(self) -> None:
        self.summary.finish_reason = "length"
        self.end()

    def count_drafts(self, drafted: int = 0, accepted: int = 0) -> None:
        summary = self.summary
        summary.drafted = (summary.drafted or 0) + drafted
        summary.accepted = (summary.accepted or 0) + accepted

    @property
    def tokens_left(self) -> int:
        if self.summary.finish_reason:
            return 0
        return self.max_tokens - len(self.reply_ids)

    def end(self, failure: wire.Failure | None = None) -> None:
        """Any thread may call it. The loop drops the sequence at its next step."""
        with self._ending:
            if self.has_ended:
                return
            self.has_ended = True
        # A copy, since a step may still be adding to it.
        summary = replace(self.summary, failure=failure, stages=dict(self.summary.stages))
        self.send(wire.Ended(self.id, summary))

    def tell_wait(self, reason: str | None, other_id: int | None = None) -> None:
        waits = wire.Waits(self.id, reason, other_id) if reason else None
        if waits != self.waits and not self.has_ended:
            self.waits = waits
            self.send(waits or wire.Waits(self.id, None))

    def check_client(self) -> None:
        if self.has_ended:
            raise ClientLeft

    def end_stage(self, name: str) -> None:
        """Count the time since the last stage ended for this one."""
        now = time.perf_counter()
        self._count(name, now - self.stage_began)
        self.stage_began = now

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """A stage in the middle of another."""
        began = time.perf_counter()
        try:
            yield
        finally:
            self.count_apart(name, time.perf_counter() - began)

    def count_apart(self, name: str, seconds: float) -> None:
        self._count(name, seconds)
        self.stage_began += seconds

    def _count(self, name: str, seconds: float) -> None:
        if not self.reply_ids:  # the stages add up to the time before the first token
            self.summary.stages[name] = self.summary.stages.get(name, 0.0) + seconds
