"""Text files as people really save them: with a BOM, CRLF or as UTF-16."""

import codecs
from pathlib import Path

from .errors import BadRequest

# UTF-32's mark begins with UTF-16's, so it is tried first.
BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    try:
        return decode(path.expanduser().read_bytes(), path.name)
    except (OSError, ValueError, RuntimeError) as error:
        raise BadRequest(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from error


def decode(data: bytes, name: str) -> str:
    """Any other encoding is refused: a wrong guess would change the text without a word."""
    encoding = next((codec for mark, codec in BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8")
    even, odd = data[::2].count(0), data[1::2].count(0)
    if encoding == "utf-8" and len(data) % 2 == 0 and max(even, odd) > len(data) / 16:
        encoding = "utf-16-le" if odd > even else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise BadRequest(
            f"{name}, line {line}: it is not UTF-8 or UTF-16 text. Save the file as UTF-8."
        ) from error
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = line_at(text, text.index("\0"))
        raise BadRequest(f"{name}, line {line}: it has a NUL byte, so it is not text.")
    return text


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
