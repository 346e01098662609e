"""Text files as people really save them: with a BOM, CRLF or as UTF-16."""

from pathlib import Path

from .errors import BadRequest
from .messages import Message

# No legacy code page is guessed at: a wrong guess would change a prompt without a word.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# chardet looks for UTF-16 in nothing shorter, so a shorter file is shown to it repeated.
SHORTEST_SAMPLE_BYTES = 10


def read_text(path: Path) -> str:
    try:
        data = path.expanduser().read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        raise BadRequest(
            Message("{path} cannot be read: {cause}.", path=path, cause=cause)
        ) from error
    return decode(data, path.name)


def decode(data: bytes, name: str) -> str:
    import chardet  # on first use: it is large, and a console that only serves never needs it

    sample = data * SHORTEST_SAMPLE_BYTES if len(data) < SHORTEST_SAMPLE_BYTES else data
    found = chardet.detect(sample, include_encodings=ENCODINGS, no_match_encoding=None)
    try:
        text = data.decode(found["encoding"] or "utf-8")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        reason = Message("it is not UTF-8 or UTF-16 text. Save the file as UTF-8.")
        raise BadRequest(at_line(name, line, reason)) from error
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        reason = Message("it has a NUL byte, so it is not text. Save the file as UTF-8.")
        raise BadRequest(at_line(name, line_at(text, text.index("\0")), reason))
    return text


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def at_line(name: str, line: int, reason: Message) -> Message:
    return Message("{file}, line {line}: {reason}", file=name, line=line, reason=reason)
