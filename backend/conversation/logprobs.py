"""Tokens with their logprobs. A reply's wait for their text, so that they cover it and no more."""

import codecs
import sys
from dataclasses import dataclass, field

from .turns import Json


@dataclass(slots=True)
class ScoredToken:
    """As /v1/completions has one. It takes far less memory than the form of chat completions."""

    spelled: bytes
    # Both are None for a prompt's first token.
    logprob: float | None = None
    # By name: its alternatives, the likeliest first, and itself.
    likeliest: dict[str, float] | None = None

    @classmethod
    def among(cls, scores: list[tuple[bytes, float]]) -> "ScoredToken":
        """The token's own score is first."""
        likeliest: dict[str, float] = {}
        for spelled, logprob in (*scores[1:], scores[0]):
            likeliest.setdefault(sys.intern(_name_of(spelled)), logprob)
        return cls(*scores[0], likeliest)

    @classmethod
    def of(cls, token: Json) -> "ScoredToken":
        """From the form of chat completions."""
        tokens = [token, *(token.get("top_logprobs") or [])]
        return cls.among([(_bytes_of(one), one.get("logprob", 0)) for one in tokens])

    @property
    def name(self) -> str:
        return _name_of(self.spelled)


def _name_of(spelled: bytes) -> str:
    """A part of a character is named as OpenAI names it, so that no two are alike."""
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


@dataclass
class Stretch:
    """The fewest tokens that spell whole characters."""

    tokens: list[Json] = field(default_factory=list)
    text: str = ""


class WaitingLogprobs:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._whole: list[Stretch] = []
        self._open = Stretch()
        self._characters = 0

    def add(self, token: Json) -> None:
        self._open.tokens.append(token)
        text = self._decoder.decode(_bytes_of(token))
        self._open.text += text
        self._characters += len(text)
        if not self._decoder.getstate()[0]:
            self._whole.append(self._open)
            self._open = Stretch()

    def release(self, withheld: int) -> list[Json]:
        """The tokens that lie wholly before the text's last `withheld` characters."""
        tokens = []
        while self._whole and self._characters - len(self._whole[0].text) >= withheld:
            stretch = self._whole.pop(0)
            self._characters -= len(stretch.text)
            tokens += stretch.tokens
        return tokens

    def finish(self, dropped: int | None) -> list[Json]:
        """The rest. If the reply was cut, `dropped` counts the characters that it leaves out."""
        self._whole.append(self._open)
        self._open = Stretch()
        if dropped is None:
            return self.release(0)
        tokens = self.release(dropped)
        if not self._whole:
            return tokens
        # A token that the cut goes through keeps the part that the reply has.
        last = self._whole[0]
        left = len(last.text[: max(0, self._characters - dropped)].encode())
        for token in last.tokens:
            kept = _bytes_of(token)[:left]
            if kept:
                tokens.append(token | {"token": kept.decode(errors="replace"), "bytes": list(kept)})
            left -= len(kept)
        return tokens


def _bytes_of(token: Json) -> bytes:
    """Another engine may give only the text."""
    return bytes(token.get("bytes") or str(token.get("token", "")).encode(errors="replace"))
