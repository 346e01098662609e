"""Read a workload file as people really save one."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from ..errors import BadRequest, ConsoleError
from ..messages import Message
from ..protocols import limits
from ..text_files import at_line, line_at, read_text
from .workload import EXPECTATIONS, MAX_ITEMS, Item, Workload, expand

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
# For a lone column, whose commas and semicolons are part of its prompts.
NO_DELIMITER = "\0"
DELIMITERS = (NO_DELIMITER, "\t", ";", ",")
MAX_TITLE_LINES = 20
LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
ENTRY_KEY = re.compile(r'"(prompt|messages)"\s*:')
SPACE = re.compile(r"[\s\ufeff]*")

Entries = Iterator[tuple[int, Any]]


class BadLine(Exception):
    def __init__(self, line: int, reason: Message) -> None:
        super().__init__(line, reason)
        self.line = line
        self.reason = reason


def read(path: Path) -> Workload:
    return parse(read_text(path), path.name)


def parse(text: str, name: str) -> Workload:
    items: list[Item] = []
    try:
        for position, (line, entry) in enumerate(_entries(text, name), 1):
            try:
                if isinstance(entry, str):
                    entry = {"prompt": entry}
                if isinstance(entry, dict):
                    limits.check(entry)
                    entry["max_tokens"] = _whole_number(entry.get("max_tokens"))
                items += expand(Message("item {number}", number=position), entry)
            except ConsoleError as error:
                raise BadLine(line, error.message) from error
            if len(items) > MAX_ITEMS:
                raise BadLine(
                    line, Message("a workload may have {limit:,} requests.", limit=MAX_ITEMS)
                )
    except BadLine as error:
        raise BadRequest(at_line(name, error.line, error.reason), "workload") from error
    if not items:
        raise BadRequest(Message("{name} has no prompts.", name=name), "workload")
    return Workload(Message.quote(name), items, ["--workload", name])


def _whole_number(value: Any) -> Any:
    """Spreadsheets and data frames write 40 as "40" or 40.0."""
    found = re.fullmatch(r"(\d{1,11})(?:[.,]0{1,2})?", str(value), re.ASCII)
    return int(found[1]) if found else value


def _entries(text: str, name: str) -> Entries:
    suffix = PurePath(name).suffix.lower()
    if suffix in JSON_SUFFIXES or (LOOKS_LIKE_JSON.match(text) and ENTRY_KEY.search(text)):
        return _json_entries(text)
    if suffix in TABLE_SUFFIXES:
        text = _without_title(text)
    delimiter = _delimiter(text)
    if delimiter and (suffix != ".txt" or _is_header(_header_lines(text)[1], delimiter)):
        return _table_entries(text, delimiter)
    if suffix in TABLE_SUFFIXES and text.strip():
        first = line_at(text, len(text) - len(text.lstrip()))
        raise BadLine(first, Message("the header has no column named prompt."))
    return (
        (number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()
    )


def _json_entries(text: str) -> Entries:
    """JSON Lines, or one array, read value by value so that each has its line."""

    def skip(position: int) -> int:
        return SPACE.match(text, position).end()  # type: ignore[union-attr]

    position = skip(0)
    in_array = text.startswith("[", position)
    if in_array:
        position = skip(position + 1)
    line, counted_to = 1, 0
    while position < len(text) and not (in_array and text[position] == "]"):
        line, counted_to = line + text.count("\n", counted_to, position), position
        try:
            entry, end = json.JSONDecoder().raw_decode(text, position)
        except json.JSONDecodeError as error:
            if in_array:
                line = error.lineno
            raise BadLine(
                line, Message("it is not valid JSON: {error}.", error=error.msg)
            ) from error
        except (RecursionError, ValueError) as error:
            raise BadLine(
                line, Message("it is nested too deeply, or has too long a number.")
            ) from error
        yield line, entry
        position = skip(end)
        if in_array and text.startswith(",", position):
            position = skip(position + 1)
    if in_array and text[position:].strip() != "]":
        raise BadLine(
            line_at(text, position), Message("the array is not closed, or text follows it.")
        )


def _without_title(text: str) -> str:
    """Blanks the lines above a table's header, so that the others keep their numbers."""
    lines = text.split("\n", MAX_TITLE_LINES + 1)
    for count, line in enumerate(lines[: MAX_TITLE_LINES + 1]):
        if line.startswith("```"):  # no title: the closing fence would be read as a prompt
            break
        delimiter = _delimiter(line)
        if delimiter == NO_DELIMITER or (delimiter and _is_header(line, delimiter)):
            return "\n" * count + "\n".join(lines[count:])
        if delimiter:
            break
    return text


def _header_lines(text: str) -> tuple[int, str]:
    """How many lines come before the header, and the header. Excel may put `sep=;` first."""
    lines = enumerate(io.StringIO(text))
    wanted = (
        (n, line) for n, line in lines if line.strip() and not line.lower().startswith("sep=")
    )
    return next(wanted, (0, ""))


def _columns(header: str, delimiter: str) -> list[str]:
    return ["_".join(cell.replace('"', "").lower().split()) for cell in header.split(delimiter)]


def _is_header(line: str, delimiter: str) -> bool:
    """Tells a header from a prompt that happens to have the word "prompt" between commas."""
    names = _columns(line, delimiter)
    return len(names) > 1 and all(re.fullmatch(r"[^\W_]*(_[^\W_]+)?", name) for name in names)


def _delimiter(text: str) -> str | None:
    """None if the text does not begin with a header that has a prompt column."""
    header = _header_lines(text)[1]
    return next((mark for mark in DELIMITERS if "prompt" in _columns(header, mark)), None)


def _table_entries(text: str, delimiter: str) -> Entries:
    skipped, header = _header_lines(text)
    columns = _columns(header, delimiter)
    csv.field_size_limit(limits.MAX_TEXT_CHARACTERS)
    lines = io.StringIO(text).readlines()[skipped + 1 :]
    rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        line = skipped + 2 + rows.line_num
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            raise BadLine(
                line, Message("its quotes do not pair up ({error}).", error=error)
            ) from error
        if any(cell.strip() for cell in row[len(columns) :]):
            raise BadLine(
                line,
                Message(
                    "it has more cells than the header. Quote a prompt with a '{delimiter}'.",
                    delimiter=delimiter,
                ),
            )
        cells = {
            name: cell.strip() for name, cell in zip(columns, row, strict=False) if cell.strip()
        }
        if cells:
            expect = {name: cells.pop(name) for name in EXPECTATIONS if name in cells}
            entry = {name: cells.pop(name, None) for name in ("prompt", "max_tokens")}
            # Under these keys, the workload's note lists the other columns as ignored.
            others = {Message("column {name}", name=name): cell for name, cell in cells.items()}
            yield line, {**entry, "expect": expect, **others}
