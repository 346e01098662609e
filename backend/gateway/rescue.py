"""Rescue a reply that loops or ends with nothing, and keep an account of each intervention.

A rescue cancels the request, and sends it again with the tokens that are kept. So the worker
needs no way to rewind a cache: it restores what it can, as for any prompt.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from .. import wire
from ..conversation import constraint
from ..conversation.reply import ANSWER, AT_LIMIT, REASONING
from ..conversation.turns import Json
from ..supervisor.worker import Worker
from ..watch.reply_watch import UNPARSED, ReplyWatch
from ..wire.messages import Message
from . import engine_request, upstream
from .engine_request import EngineRequest
from .reply_reader import ReplyReader
from .trail import Trail

# For each of the reasoning, the answer and the calls.
MOST_RESCUES = 3
# The model is kept from repeating runs of so many tokens. Code and markup repeat shorter ones.
RUN_IN_PROSE = 4
RUN_IN_DATA = 12
# A stream goes on until it ends as the kept text does: in so many tokens, for at most so long.
SEAM_IN_DATA = 3
SEAM_PATIENCE_TOKENS = 60
MOST_LOGGED_REPLACEMENTS = 5
SHOWN_BEFORE_TOKENS = 30
MOST_DISCARDED_CHARACTERS = 4000

WENT_ON = Message("The repeats were taken out of the model's context, and it went on differently.")
CLOSED = Message("It looped again, so the repeats were taken out and its reasoning was closed.")
CONTINUED = Message("It ended with nothing but reasoning, and was continued.")
REPLACED = Message("A token that did not fit the tool call's form was replaced.")
CANNOT_RESCUE = Message("Only an engine that runs the step loop can rescue a reply.")


@dataclass(frozen=True)
class Loop:
    """One that is about to be cut out."""

    channel: str
    in_reasoning: bool
    is_data: bool
    kept_tokens: int
    seen_at_token: int


class Rescuer:
    def __init__(
        self,
        scope: str,
        request: EngineRequest,
        reader: ReplyReader,
        watch: ReplyWatch,
        on_rescue: Callable[[Json], None] = lambda rescue: None,
    ) -> None:
        """`scope` is the setting `rescue_loops`."""
        assert request.asked
        self._scope = scope
        # As it was last sent.
        self._request = request
        self._max_tokens = request.asked.max_tokens or 0
        self._reader = reader
        self._watch = watch
        self._on_rescue = on_rescue
        self._trail = Trail()
        self._loop: Loop | None = None
        self._counts: Counter[str] = Counter()
        self._avoided: dict[bool, set[tuple[int, ...]]] = {True: set(), False: set()}

    @property
    def is_rescuing(self) -> bool:
        return self._loop is not None

    @property
    def written(self) -> list[int]:
        return self._trail.ids()

    async def converse(
        self,
        worker: Worker,
        listener: upstream.Listener = lambda event: None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """As `upstream.converse`. After `GaveWay`, it may be called again with the next worker."""
        if self._trail:
            self._request = await engine_request.resumed(self._request, worker, self.written)
        while True:
            await upstream.converse(
                worker, self._request, self._reader, listener, on_progress, self._hear
            )
            detour = self._rewind() if worker.launch.runs_loop else None
            if detour is None:
                break
            self._reader.go_on()
            self._request = await engine_request.resumed(
                self._request,
                worker,
                self.written,
                detour=detour,
                max_tokens=len(self._trail) + self._tokens_left,
            )
        if not worker.launch.runs_loop and self._would_have_rescued():
            self._reader.reply.notes.append(CANNOT_RESCUE)

    def _would_have_rescued(self) -> bool:
        loops = [one for one in self._watch.findings if one["kind"] == "loop"]
        is_wanted = any(self._covers(one["channel"] == REASONING) for one in loops)
        return is_wanted or (self._covers(in_reasoning=True) and self._reader.is_empty_turn)

    def _covers(self, in_reasoning: bool) -> bool:
        return self._scope == "all" or (self._scope == "reasoning" and in_reasoning)

    @property
    def _tokens_left(self) -> int:
        """Discarded tokens count, as they do in the usage."""
        return self._max_tokens - (self._reader.reply.completion_tokens or 0)

    def _hear(self, event: wire.RequestEvent) -> None:
        match event:
            case wire.Decoded():
                self._follow(event)
            case wire.Ended(summary=summary) if summary.max_tokens:  # the window's end
                self._max_tokens = min(self._max_tokens, summary.max_tokens)

    def _follow(self, event: wire.Decoded) -> None:
        """The reader has read it."""
        if event.token is None:
            return
        if event.replaced is not None:
            self._log_replacement(event.replaced)
        self._trail.add(event, self._watch.lengths)
        if self._reader.satisfied:
            return
        self._loop = self._loop_to_cut()
        if self._loop and self._request.call.stream:
            self._look_for_seam(self._loop)
        elif self._loop:
            self._reader.pause()

    def _loop_to_cut(self) -> Loop | None:
        found = self._watch.current_loop()
        if found is None or self._tokens_left < 1:
            return None
        channel, repeats_from = found
        in_reasoning = self._reader.in_reasoning
        if channel not in (REASONING if in_reasoning else ANSWER, UNPARSED):  # it is over
            return None
        if self._loop and self._loop.channel == channel:
            return self._loop
        if not self._covers(in_reasoning) or self._counts[channel] >= MOST_RESCUES:
            return None
        has_form = constraint.has_form(self._request.call.conversation)
        is_data = not in_reasoning and (channel == UNPARSED or has_form)
        kept = self._trail.cut_before(channel, repeats_from)
        return Loop(channel, in_reasoning, is_data, kept, len(self._trail))

    def _look_for_seam(self, loop: Loop) -> None:
        """What the model writes next must follow both from the kept text and from what was sent."""
        trail = self._trail
        is_overdue = len(trail) - loop.seen_at_token >= SEAM_PATIENCE_TOKENS
        if not loop.is_data:
            if is_overdue or trail.like_end(loop.kept_tokens, loop.kept_tokens + 1, 1):
                self._reader.pause()
            return
        place = trail.like_end(loop.kept_tokens, loop.seen_at_token, SEAM_IN_DATA)
        if place is None:  # it has left the repeats, and may be in another value or call by now
            self._loop = None
            self._counts[loop.channel] = MOST_RESCUES
        elif place == loop.kept_tokens or is_overdue:
            self._loop = replace(loop, kept_tokens=place)
            self._reader.pause()

    def _rewind(self) -> wire.Detour | None:
        """The worker has been left, or has ended the reply. None if that is the end of it."""
        loop, self._loop = self._loop, None
        if self._tokens_left < 1 and self._reader.is_paused:
            self._reader.stop(AT_LIMIT)
            return None
        if loop and self._reader.is_paused:
            return self._cut_out(loop)
        may_continue = self._covers(in_reasoning=True) and not self._counts["empty_turn"]
        if may_continue and self._tokens_left > 0 and self._reader.is_empty_turn:
            return self._continue_turn()
        return None

    def _cut_out(self, loop: Loop) -> wire.Detour:
        trail = self._trail
        kept = loop.kept_tokens
        earlier = self._counts[loop.channel]
        self._counts[loop.channel] += 1
        closing = earlier - 1 if loop.in_reasoning and earlier else None
        # A call may follow an answer.
        may_call = bool(self._request.call.conversation.callable_tools) and not loop.in_reasoning
        run = RUN_IN_DATA if loop.is_data or may_call else RUN_IN_PROSE
        avoided = self._avoided[loop.in_reasoning]
        avoided |= trail.runs(run, kept, loop.seen_at_token)
        if closing is None:
            self._log("loop", WENT_ON, kept, trail.text(kept))
        else:
            self._log("closed_reasoning", CLOSED, kept, trail.text(kept))
        length = trail.length_at(loop.channel, kept)
        trail.cut_back(kept)
        if self._request.call.stream:
            self._watch.rewind(loop.channel, length)
        else:
            self._watch.restart(loop.channel, length)
            self._reader.read_again(trail.events)
        return wire.Detour(kept, run, sorted(map(list, avoided)), loop.in_reasoning, closing)

    def _continue_turn(self) -> wire.Detour:
        self._counts["empty_turn"] += 1
        self._watch.notice_empty_turn()
        kept = len(self._trail) - 1  # without the end token
        self._log("empty_turn", CONTINUED, kept, "")
        self._trail.cut_back(kept)
        return wire.Detour(kept, closing=0 if self._reader.in_reasoning else None)

    def _log_replacement(self, own_choice: str) -> None:
        """It is a finding too, unless the client has asked for it."""
        self._counts["replaced"] += 1
        if self._counts["replaced"] <= MOST_LOGGED_REPLACEMENTS:
            self._log("steered_call", REPLACED, len(self._trail), own_choice)
        if not all(tool.strict for tool in self._request.call.conversation.callable_tools):
            self._watch.notice_steered_call()

    def _log(self, kind: str, detail: Message, kept: int, discarded: str) -> None:
        self._on_rescue(
            {
                "kind": kind,
                "detail": detail,
                "kept_tokens": kept,
                "discarded_tokens": max(1, len(self._trail) - kept),
                "before": self._trail.text(kept - SHOWN_BEFORE_TOKENS, kept),
                "discarded": discarded[:MOST_DISCARDED_CHARACTERS],
            }
        )
