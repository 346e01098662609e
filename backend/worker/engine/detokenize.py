"""Token ids as the bytes and the text that they stand for."""

import codecs
import copy
import functools
import re
from typing import Any, Literal

Spelling = Literal["byte_level", "sentencepiece"]

# How each of the two spellings writes a space.
BYTE_LEVEL_SPACE = "Ġ"
SENTENCEPIECE_SPACE = "▁"
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
SAMPLED_TOKENS = 4000


def _byte_level_letters() -> dict[str, bytes]:
    """A printable byte is its own letter. The others take the letters from U+0100 on, in order."""
    printable = [byte for byte in range(33, 256) if chr(byte).isprintable()]
    others = [byte for byte in range(256) if byte not in printable]
    letters = {chr(byte): byte for byte in printable}
    letters |= {chr(256 + place): byte for place, byte in enumerate(others)}
    return {letter: bytes([byte]) for letter, byte in letters.items()}


BYTE_OF_LETTER = _byte_level_letters()


class Vocabulary:
    """The spelling is told by the tokens themselves: conversions often declare the wrong decoder."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.added_tokens_decoder
        ids = range(0, len(tokenizer), max(1, len(tokenizer) // SAMPLED_TOKENS))
        sample = tokenizer.convert_ids_to_tokens([one for one in ids if one not in self._added])
        tokens = [token for token in sample if isinstance(token, str)]
        # None for any other spelling, which only the tokenizer's own decoder can read.
        self.spelling = _spelling_of(tokens)
        # Whether the tokenizer puts a space before a text, which is then no part of it.
        self.has_prefix_space = False
        if self.spelling:
            spelled = b"".join(map(self.bytes_of, tokenizer.encode("a", add_special_tokens=False)))
            self.has_prefix_space = spelled.startswith(b" ")

    def bytes_of(self, token_id: int) -> bytes:
        """Empty for an id that the model has and the tokenizer lacks."""
        token: str = self._tokenizer.convert_ids_to_tokens(token_id) or ""
        added = self._added.get(token_id)
        if added is not None and (added.special or self.spelling == "byte_level"):
            return token.encode()
        if self.spelling == "byte_level":
            return b"".join(BYTE_OF_LETTER.get(letter) or letter.encode() for letter in token)
        byte = BYTE_TOKEN.fullmatch(token)
        if byte:
            return bytes.fromhex(byte[1])
        return token.replace(SENTENCEPIECE_SPACE, " ").encode()

    def text_of(self, token_id: int) -> str:
        """Without any part of a character that it shares with another token."""
        return self.bytes_of(token_id).decode(errors="ignore")

    def spell(self, token_id: int) -> bytes:
        """As `bytes_of`, in a vocabulary of any spelling."""
        if self.spelling:
            return self.bytes_of(token_id)
        return str(self._tokenizer.decode([token_id])).encode()

    def spell_text(self, ids: list[int], text: str | None = None) -> list[bytes]:
        """Each token's part of a text. A first space is the tokenizer's, unless `text` shows otherwise."""
        spelled = list(map(functools.cache(self.spell), ids))
        if spelled and self.has_prefix_space and b"".join(spelled).decode(errors="replace") != text:
            spelled[0] = spelled[0].removeprefix(b" ")
        return spelled

    def decode(self, ids: list[int]) -> str:
        if self.spelling:
            return b"".join(self.spell_text(ids)).decode(errors="replace")
        return str(self._tokenizer.decode(ids))


def _spelling_of(tokens: list[str]) -> Spelling | None:
    byte_level = sum(token.startswith(BYTE_LEVEL_SPACE) for token in tokens)
    pieces = sum(bool(SENTENCEPIECE_SPACE in one or BYTE_TOKEN.fullmatch(one)) for one in tokens)
    if byte_level > pieces:
        return "byte_level"
    return "sentencepiece" if pieces else None


class Detokenizer:
    """One reply's text, a token at a time. The bytes of an unfinished character are held back."""

    def __init__(self, vocabulary: Vocabulary, continues_text: bool) -> None:
        """`continues_text`: the prompt ends in the middle of a text, so a first space belongs to it."""
        self._vocabulary = vocabulary
        self._drops_first_space = vocabulary.has_prefix_space and not continues_text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def bytes_of_next(self, token_id: int) -> bytes:
        """What the token would add to the reply, if it came next."""
        spelled = self._vocabulary.bytes_of(token_id)
        return spelled.removeprefix(b" ") if self._drops_first_space else spelled

    def add(self, token_id: int) -> str:
        text = self._decoder.decode(self.bytes_of_next(token_id))
        self._drops_first_space = False
        return text

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)


class EngineDetokenizer:
    """For a vocabulary of another spelling, which only its tokenizer can read."""

    def __init__(self, processor: Any, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = copy.copy(processor.detokenizer)
        self._detokenizer.reset()

    def bytes_of_next(self, token_id: int) -> bytes:
        return str(self._tokenizer.decode([token_id])).encode()

    def add(self, token_id: int) -> str:
        self._detokenizer.add_token(token_id)
        return str(self._detokenizer.last_segment)

    def finish(self) -> str:
        self._detokenizer.finalize()
        return str(self._detokenizer.last_segment)
