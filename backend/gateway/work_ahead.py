"""While no request is in flight, have the start of each conversation's next prompt computed."""

import asyncio
import contextlib
import logging
import uuid
from dataclasses import dataclass, replace

from .. import wire
from ..common import large_bodies
from ..conversation.reply import ANSWER, REASONING, Reply
from ..conversation.turns import Turn
from ..errors import ConsoleError
from ..supervisor.loop_worker import LoopWorker
from . import loop_request
from .asked import Asked
from .engine_request import EngineRequest

MOST_CONVERSATIONS = 8
# A request that follows at once is spared the work of preparing it.
QUIET_SECONDS = 0.02


@dataclass(eq=False)
class Answered:
    worker: LoopWorker
    request: EngineRequest
    asked: Asked
    reply: Reply


class WorkAhead:
    def __init__(self) -> None:
        # The latest is last, and goes first.
        self._answered: list[Answered] = []
        self._task: asyncio.Task[None] | None = None

    def add(self, worker: LoopWorker, request: EngineRequest, reply: Reply) -> None:
        asked = request.asked
        if not (asked and asked.call.protocol.task == "chat"):
            return
        if asked.call.choice or asked.max_tokens == 0:  # no one reply is sure to come back
            return
        conversation = asked.conversation
        has_images = any(turn.has_attachments for turn in conversation.turns)
        if worker.launch.settings.prefix_cache and not (has_images or conversation.continues):
            answered = Answered(worker, request, asked, reply)
            self._answered = [*self._answered, answered][-MOST_CONVERSATIONS:]

    def give_way(self, key_id: str, turns: list[Turn]) -> None:
        """To a request with these turns. The cache keeps what has been computed."""
        self.stop()
        self._answered = [
            one
            for one in self._answered
            if one.request.key_id != key_id
            or not _continues(turns, one.asked.call.conversation.turns)
        ]

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
            self._task = None

    def start(self) -> None:
        if self._answered and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        await asyncio.sleep(QUIET_SECONDS)
        while self._answered:
            answered = self._answered[-1]
            try:
                with contextlib.suppress(ConsoleError):  # its worker has ended
                    await _compute(answered)
            except Exception:
                logging.exception("The next prompt could not be computed ahead")
            self._answered.remove(answered)


def _continues(turns: list[Turn], earlier: list[Turn]) -> bool:
    """Clients add to earlier turns and take from them, so only the number and the last are compared."""
    last = len(earlier) - 1
    return len(turns) > last and turns[last].text == earlier[last].text


async def _compute(answered: Answered) -> None:
    worker = answered.worker
    if not worker.is_serving:
        return
    request_id = next(worker.request_ids)

    def encode() -> bytes:
        placeholder = uuid.uuid4().hex
        chat = loop_request.chat(_next_request(answered, placeholder))
        request = answered.request
        ahead = wire.WorkAhead(request_id, request.key_id, chat, placeholder, request.id)
        return f"{wire.encode(ahead)}\n".encode()

    line = await large_bodies.run(answered.asked.call.size, encode)
    await worker.run(request_id, line, lambda event: False)


def _next_request(answered: Answered, placeholder: str) -> Asked:
    """With the reply, and the placeholder for the first tool's result or the user's next message."""
    asked = answered.asked
    reply = answered.reply
    text = reply.text(ANSWER)
    reasoning = reply.text(REASONING) if _sends_reasoning_back(asked, reply) else ""
    said = Turn("assistant", [text] if text else [], reasoning, reply.calls)
    following = [Turn("tool", [placeholder], call_id=call.id) for call in reply.calls]
    turns = [*asked.conversation.turns, said, *(following or [Turn("user", [placeholder])])]
    conversation = replace(asked.conversation, turns=turns)
    if conversation.tool_choice == "required":
        conversation.tool_choice = "auto"
    return replace(asked, conversation=conversation, notes=[])


def _sends_reasoning_back(asked: Asked, reply: Reply) -> bool:
    """As the client has done so far. At first, agents do and chat clients do not."""
    earlier = [turn for turn in asked.conversation.turns if turn.role == "assistant"]
    if earlier:
        return any(turn.reasoning for turn in earlier)
    return bool(reply.calls)
