"""Read a multipart/form-data body that is already in memory."""

import re
from dataclasses import dataclass
from email.parser import HeaderParser
from email.utils import collapse_rfc2231_value

from ..errors import BadRequest, TooLarge
from ..wire.messages import Message

MAX_PARTS = 200
MAX_HEADER_BYTES = 8192
# The body's first line repeats the boundary that its Content-Type names.
FIRST_LINE = re.compile(rb"(?:\r\n)?(--[ -~]{1,200})\r\n")
NOT_A_FORM = Message("The body must be multipart/form-data, with the audio in the field 'file'.")
CUT_SHORT = Message("The multipart body is malformed or cut short.")


@dataclass(frozen=True)
class Part:
    name: str
    # None for a plain field.
    filename: str | None
    data: bytes


def parts_of(body: bytes) -> list[Part]:
    first = FIRST_LINE.match(body)
    if first is None:
        raise BadRequest(NOT_A_FORM, "body")
    delimiter = b"\r\n" + first[1]
    parts: list[Part] = []
    position = first.end(1)
    while not body.startswith(b"--", position):
        if len(parts) == MAX_PARTS:
            raise TooLarge(
                Message("The body has more than {limit:,} values.", limit=MAX_PARTS), "body"
            )
        end = body.find(delimiter, position)
        blank_line = body.find(b"\r\n\r\n", position, position + MAX_HEADER_BYTES)
        if not 0 <= blank_line < end:
            raise BadRequest(CUT_SHORT, "body")
        parts.append(_part(body[position:blank_line], body[blank_line + 4 : end]))
        position = end + len(delimiter)
    return parts


def _part(header_lines: bytes, data: bytes) -> Part:
    headers = HeaderParser().parsestr(header_lines.decode(errors="replace").lstrip())
    name = headers.get_param("name", header="content-disposition")
    if not name:
        raise BadRequest(CUT_SHORT, "body")
    return Part(collapse_rfc2231_value(name), headers.get_filename(), data)
