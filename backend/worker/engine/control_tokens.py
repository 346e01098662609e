"""A model's control tokens: which they are, how a message quotes one, and which end a reply."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from ...wire.texts import QUOTE_MARK
from . import infill

# Many tokenizers do not declare these special, such as DeepSeek's <｜User｜>.
CONTROL_SHAPE = re.compile(r"<[|｜].+[|｜]>")
MARKUP_SHAPE = re.compile(r"[<\[◁｜]\S+[>\]▷｜]")
# Some processors look for these in the text, whether or not they are tokens.
PLACEHOLDERS = ("<image>", "<video>", "<audio>", "<|image_")
PLACEHOLDER_ATTRIBUTES = ("image_token", "video_token", "audio_token", "boi_token", "eoi_token")

Turns = list[dict[str, Any]]
QUESTION = {"role": "user", "content": "QUESTION"}
ANSWER = {"role": "assistant", "content": "ANSWER"}
THOUGHTS = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "THOUGHT")
RESULT = {"role": "tool", "tool_call_id": "callnumb1", "name": "tool", "content": "RESULT"}


def find(tokenizer: Any, template: str, config: Any = None) -> dict[str, int]:
    """The added tokens that give a prompt its structure. Others, such as runs of spaces, are text."""
    values = vars(config) if config else {}
    media = [value for name, value in values.items() if name.endswith(("token_id", "token_index"))]
    found = {}
    for token_id, token in tokenizer.added_tokens_decoder.items():
        text = token.content
        is_templates = MARKUP_SHAPE.fullmatch(text) and text in template
        is_control = token.special or token_id in media or CONTROL_SHAPE.fullmatch(text)
        if (is_control or is_templates or text in infill.TOKENS) and len(text.strip()) > 1:
            found[text] = token_id
    return found


def never_text(tokenizer: Any) -> set[int]:
    """The tokens that no file has in it. Markup such as <think> can be in one."""
    added = tokenizer.added_tokens_decoder.items()
    return {n for n, token in added if token.special or CONTROL_SHAPE.fullmatch(token.content)}


def placeholders(processor: Any) -> list[str]:
    """The texts by which a vision model's processor knows where an image goes."""
    named = [getattr(processor, name, None) for name in PLACEHOLDER_ATTRIBUTES]
    return [*PLACEHOLDERS, *(str(text) for text in named if text)]


def allow_quoting(tokenizer: Any, control: dict[str, int]) -> None:
    """Have the tokenizer read a control token with a `QUOTE_MARK` in it as the token's letters.

    A tokenizer finds its added tokens first, and normalizes the text between them. So the mark
    hides the token, and a normalizer removes the mark. This holds for an image's processor too,
    which calls the same tokenizer.
    """
    backend = tokenizer.backend_tokenizer
    added = tokenizer.added_tokens_decoder
    found_late = [added[token_id] for token_id in control.values() if added[token_id].normalized]
    backend.add_tokens([_found_before_normalizing(token) for token in found_late])
    steps = [normalizers.Replace(QUOTE_MARK, "")]
    if backend.normalizer is not None:
        steps.append(backend.normalizer)
    backend.normalizer = normalizers.Sequence(steps)

    # A vocabulary can also have a control token as an ordinary piece, as a Unigram model's does.
    quoted = [text[0] + QUOTE_MARK + text[1:] for text in control]
    encodings = backend.encode_batch(quoted, add_special_tokens=False)
    pieces = [
        text for text, one in zip(control, encodings, strict=True) if control[text] in one.ids
    ]
    if pieces:
        starts = "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in pieces)
        splits = [backend.pre_tokenizer, pre_tokenizers.Split(Regex(starts), "isolated")]
        backend.pre_tokenizer = pre_tokenizers.Sequence([one for one in splits if one is not None])


def _found_before_normalizing(token: AddedToken) -> AddedToken:
    return AddedToken(
        token.content,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        special=token.special,
        normalized=False,
    )


def ends_in_config(folder: Path, control: dict[str, int]) -> set[int]:
    """The engine forgets these if generation_config.json names others.

    Only control tokens count, since a config can have kept another architecture's default.
    """
    config = json.loads((folder / "config.json").read_bytes())
    named: list[Any] = []
    for part in (config, config.get("text_config") or {}):
        ids = part.get("eos_token_id")
        named += ids if isinstance(ids, list) else [ids]
    return set(named) & set(control.values())


def ends_in_template(render: Callable[[Turns], str], control: dict[str, int]) -> set[str]:
    """The control tokens with which the template ends an answer, and a turn with tool calls.

    `render` adds no generation prompt, and gives "" for turns that the template refuses.
    """
    longest_first = sorted(control, key=len, reverse=True)

    def leading(text: str) -> str | None:
        return next((token for token in longest_first if text.lstrip().startswith(token)), None)

    calling: Turns = [
        QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [_call(1), _call(2)]},
    ]
    ends = {leading(render([QUESTION, ANSWER, QUESTION]).partition("ANSWER")[2])}
    after_answer = render([QUESTION, ANSWER]).partition("ANSWER")[2]
    if after_answer.strip():
        calls = render(calling).partition("ARGUMENT")[2].rstrip()
        # One that also closes the first of two calls would end a reply before its second.
        last = next((t for t in longest_first if calls.endswith(t) and calls.count(t) == 1), None)
        ends |= {leading(after_answer), last}
    else:  # as in GLM's, a turn lasts until the next one opens
        before, after = render(calling), render([*calling, RESULT])
        if before and after.startswith(before):
            ends.add(leading(after[len(before) :]))
    # Where reasoning is a message of its own, a reply goes on after the token that ends a message.
    reasoned = render([QUESTION, ANSWER | THOUGHTS]).partition("THOUGHT")[2].partition("ANSWER")[0]
    return {token for token in ends if token and token not in reasoned}


def _call(number: int) -> dict[str, Any]:
    function = {"name": "tool", "arguments": {"path": "ARGUMENT"}}
    return {"id": f"callnumb{number}", "type": "function", "function": function}
