"""A request for several choices, by `n` or by a list of prompts, as one request for each."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import replace

from ..conversation.turns import Json
from .base import Call, Choice
from .completions import Completions, prompts_of

SEED_RANGE = 2**32
BYTES_PER_TOKEN_ID = 7


def count(call: Call) -> int:
    return len(_prompts(call)) * int(call.body.get("n", 1))


def split(call: Call) -> Iterator[Call]:
    """In the order of their indexes. Each has a body that asks for it alone, which the log keeps."""
    n = call.body.get("n", 1)
    total = count(call)
    reply_id = uuid.uuid4().hex
    created = int(time.time())
    for number, alone in enumerate(_for_each_prompt(call)):
        for repeat in range(n):
            choice = Choice(number * n + repeat, total, number, repeat > 0, reply_id, created)
            yield replace(_with_own_seed(alone, repeat), choice=choice)


def _prompts(call: Call) -> list[str] | list[list[int]]:
    return prompts_of(call.body) if isinstance(call.protocol, Completions) else [""]


def _for_each_prompt(call: Call) -> Iterator[Call]:
    prompts = _prompts(call)
    if len(prompts) == 1:
        yield call
        return
    suffix = len(call.conversation.suffix or "")
    for prompt in prompts:
        body = call.body | {"prompt": prompt}
        characters = suffix + len(prompt) if isinstance(prompt, str) else 0
        size = characters or BYTES_PER_TOKEN_ID * len(prompt)
        conversation = call.protocol.read(body, notes=[])
        yield replace(call, body=body, conversation=conversation, characters=characters, size=size)


def _with_own_seed(call: Call, repeat: int) -> Call:
    """The first choice is the reply that the request would get with no `n`."""
    body: Json = {name: value for name, value in call.body.items() if name != "n"}
    options = call.conversation.options
    sampling = dict(options.sampling)
    if repeat and "seed" in sampling:
        body["seed"] = sampling["seed"] = (sampling["seed"] + repeat) % SEED_RANGE
    conversation = replace(call.conversation, options=replace(options, sampling=sampling))
    return replace(call, body=body, conversation=conversation)
