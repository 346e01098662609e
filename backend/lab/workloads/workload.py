"""A list of requests to replay, with what their answers should be."""

import collections
import itertools
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import to_json

from ...conversation import chat_form
from ...errors import BadRequest
from ...protocols import PROTOCOLS, conversation_of
from ...protocols.limits import MAX_TEXT_CHARACTERS, too_much_text
from ...protocols.unread import CANNOT_HONOUR
from ...wire.messages import Message
from . import patterns

CHAT = PROTOCOLS["chat/completions"]
Expectation = Literal["starts_with", "contains", "regex"]
# In a data set these hold texts, which are not the request fields of the same names.
DATA_SET_KEYS = ("prompt", "system", "instructions", "documents", "reasoning", "thinking", "think")
EXPECTATIONS = get_args(Expectation)
EXPECT: TypeAdapter[Any] = TypeAdapter(dict[Expectation, str])
VARS = TypeAdapter(dict[str, Annotated[list[str | bool | int | float], Field(min_length=1)]])
MAX_NAME_LENGTH = 60
DEFAULT_MAX_TOKENS = 256
MAX_ITEMS = 10_000
BYTES_PER_TOKEN = 4
# Of all the requests that `vars` makes, as JSON.
MAX_MADE_BYTES = 200_000_000
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


@dataclass(frozen=True)
class Item:
    name: str
    body: dict[str, Any]
    expect: dict[str, str] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list, compare=False)
    # The protocol that `body` is written in.
    route: str = CHAT.route
    # The reply ends here, even if the request or the variant allows more.
    most_tokens: int | None = None
    # For a request that has no seed of its own.
    seed: int = 0
    # Whether it is greedy where neither it nor the variant has a temperature. If not, the
    # checkpoint's default holds, as it does for a client.
    prefers_greedy: bool = True
    is_always_greedy: bool = False
    # As the log has them.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    request_id: int | None = None
    # Its number in the conversation that is replayed.
    turn: int | None = None
    # The reply defaults of the profile that it named there, which overrule each variant's.
    profile: dict[str, Any] = field(default_factory=dict)

    @property
    def about_prompt_tokens(self) -> int:
        return self.prompt_tokens or len(to_json(self.body)) // BYTES_PER_TOKEN

    @property
    def prompt(self) -> str:
        return conversation_of(self.route, self.body).last_said()

    def passes(self, answer: str) -> bool | None:
        """None if nothing is expected."""
        if not self.expect:
            return None
        return (
            answer.lstrip().startswith(self.expect.get("starts_with", "").lstrip())
            and self.expect.get("contains", "") in answer
            and patterns.is_found(self.expect.get("regex", ""), answer, self.name)
        )


@dataclass(frozen=True)
class Workload:
    title: str
    items: list[Item]
    # How to name it again on the command line.
    arguments: list[str]
    # Whether its prompts are the user's own, which an export leaves out.
    private: bool = True
    # The one that it replays. Its items are then sent once, in order, each on the cache so far.
    conversation: int | None = None
    # Says which of that conversation's requests it leaves out.
    omission: Message | None = None

    @property
    def request_ids(self) -> list[int]:
        """Empty if it is not from the log."""
        return [item.request_id for item in self.items if item.request_id]

    @property
    def is_conversation(self) -> bool:
        return self.conversation is not None

    @property
    def note(self) -> Message | None:
        """Names the keys and columns that had no effect, so that a misspelt `expect` is noticed."""
        names = list(dict.fromkeys(name for item in self.items for name in item.ignored))
        if not names:
            return self.omission
        return Message(
            "Ignored in the workload: {names}.", names=[_shortened(name) for name in names[:30]]
        )


def _shortened(name: str) -> str:
    if len(name) > MAX_NAME_LENGTH:
        return name[:MAX_NAME_LENGTH]
    return name


def expand(name: str, entry: Any) -> list[Item]:
    """One entry of a workload file: a chat request or a prompt, once for each of its `vars`."""
    if isinstance(entry, str):
        entry = {"prompt": entry}
    if not isinstance(entry, dict):
        raise BadRequest(Message('it must be an object such as {{"prompt": "..."}}.'))
    body = {key: value for key, value in entry.items() if value is not None}
    expect, variables = _expectations(body.pop("expect", {})), _variables(body.pop("vars", {}))
    if body.get("max_tokens") == 0 and "log" not in body:
        raise BadRequest(Message("max_tokens must be at least 1, or there is no reply to compare."))
    if body.pop("log", None) and not body:
        return []  # from an export of the log, and there for its figures alone
    if "messages" not in body:
        if not isinstance(body.get("prompt"), str) or not body["prompt"].strip():
            raise BadRequest(Message('it needs a "prompt" with text in it, or "messages".'))
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
    ignored = [key for key in body if key not in (*CHAT.schema.model_fields, *CANNOT_HONOUR)]
    if body.pop("n", 1) != 1:
        ignored.append("n")
    for key in DATA_SET_KEYS:
        if isinstance(body.get(key), str | list):
            del body[key]
            ignored.append(key)
    items: list[Item] = []
    for values in itertools.product(*variables.values()):
        chosen = dict(zip(variables, values, strict=True))
        call = CHAT.validate({**body, "model": "-", "messages": _filled(body["messages"], chosen)})
        escaped = {key: re.escape(value) for key, value in chosen.items() if "regex" in expect}
        expected = {
            key: _filled(v, escaped if key == "regex" else chosen) for key, v in expect.items()
        }
        patterns.check(expected.get("regex", ""))
        chat = chat_form.request(call.conversation)
        most_tokens = chat.get("max_tokens", DEFAULT_MAX_TOKENS)
        numbered = Message("{item}.{number}", item=name, number=len(items) + 1)
        items.append(
            Item(numbered if chosen else name, chat, expected, ignored, most_tokens=most_tokens)
        )
    return items


def measure(entry: Any) -> tuple[int, int]:
    """How many requests an entry makes, and the size of those that `vars` makes. Nothing is built."""
    if not isinstance(entry, dict) or not entry.get("vars"):
        is_figures_alone = isinstance(entry, dict) and entry.keys() <= {"log", "max_tokens"}
        return (0 if is_figures_alone else 1), 0
    variables = _variables(entry["vars"])
    count = math.prod(map(len, variables.values()))
    template = {key: value for key, value in entry.items() if key != "vars"}
    uses = collections.Counter(
        name for text in _texts(template) for name in PLACEHOLDER.findall(text)
    )
    size = len(to_json(template))
    total, longest = count * size, size
    for name, values in variables.items():
        total += uses[name] * sum(map(len, values)) * count // len(values)
        longest += uses[name] * max(map(len, values))
    if longest - size > MAX_TEXT_CHARACTERS:
        raise too_much_text("vars")
    return count, total


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _expectations(expect: Any) -> dict[str, str]:
    try:
        return dict(EXPECT.validate_python(expect, strict=True))
    except ValidationError as error:
        raise BadRequest(
            Message("expect must be an object of texts under {keys}.", keys=EXPECTATIONS)
        ) from error


def _variables(given: Any) -> dict[str, list[str]]:
    try:
        variables = VARS.validate_python(given, strict=True)
    except ValidationError as error:
        raise BadRequest(
            Message('vars must be an object of lists, such as {{"name": ["Ling", "Mei"]}}.')
        ) from error
    if math.prod(map(len, variables.values())) > MAX_ITEMS:
        raise BadRequest(Message("vars makes more than {limit:,} requests.", limit=MAX_ITEMS))
    return {name: list(map(str, values)) for name, values in variables.items()}


def _filled(value: Any, chosen: dict[str, str]) -> Any:
    """Only the names in `vars` are replaced, so braces in code or JSON stay."""
    if isinstance(value, str):
        return PLACEHOLDER.sub(lambda found: chosen.get(found[1], found[0]), value)
    if isinstance(value, list):
        return [_filled(item, chosen) for item in value]
    if isinstance(value, dict):
        return {key: _filled(item, chosen) for key, item in value.items()}
    return value


def built_in(context_length: int | None) -> Workload:
    # About 25 tokens a line. A CPU gets fewer, as it prefills a hundred times slower.
    lines = min(320 if sys.platform == "darwin" else 40, (context_length or 10**6) // 100)
    notes = _ledger(max(2, lines // 4))
    notes.insert(len(notes) // 2, "The code for the north gate is 7421.")
    turns = [
        ("user", "I am planning a weekend in Lisbon."),
        ("assistant", "Good choice. What do you enjoy most?"),
        ("user", "Food and long walks. Suggest a plan for Saturday."),
    ]
    entries: dict[str, dict[str, Any]] = {
        Message("short chat"): {"prompt": "Write a short poem about the sea."},
        Message("multi-turn"): {
            "messages": [{"role": role, "content": text} for role, text in turns]
        },
        Message("fact recall"): {
            "prompt": "\n".join([*notes, "", "What is the code for the north gate?"]),
            "expect": {"contains": "7421"},
        },
        Message("long prompt"): {
            "prompt": "\n".join(["Harbour log.", *_ledger(lines), "", "Summarise the log."])
        },
    }
    items = [expand(name, entry | {"max_tokens": 40})[0] for name, entry in entries.items()]
    return Workload(Message("the built-in workload"), items, [], private=False)


def _ledger(lines: int) -> list[str]:
    goods = ("timber", "salt", "copper", "wool", "tea", "glass", "rope")
    ports = ("Bergen", "Cadiz", "Malmo", "Porto", "Riga")
    return [
        f"On day {day}, a ship from {ports[day % 5]} brought {day * 37 % 90 + 10} crates of "
        f"{goods[day % 7]} to pier {day % 9 + 1}."
        for day in range(1, lines + 1)
    ]
