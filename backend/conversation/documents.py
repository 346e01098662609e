"""The text of a document that a request carries."""

import io
import logging
import threading

import cachetools
import xxhash

from .. import large_bodies
from ..messages import Message

MAX_BYTES = 50_000_000
MAX_PAGES = 1000
MAX_CHARACTERS = 4_000_000
# An agent resends a document with every turn, and a long one takes seconds to read.
KEPT_CHARACTERS = 16_000_000

# It warns of every flaw that it can read past.
logging.getLogger("pypdf").setLevel(logging.CRITICAL)


@cachetools.cached(
    cachetools.LRUCache(KEPT_CHARACTERS, getsizeof=lambda text: len(text) + 1000),
    key=xxhash.xxh3_128_digest,
    lock=threading.Lock(),
)
def text_of(url: bytes) -> str | Message:
    """The text, or as a `Message`, why there is none."""
    head, _, encoded = url.partition(b",")
    if not (head.startswith(b"data:") and head.endswith(b";base64")):
        return Message("it was sent as an address or an id, and only its bytes can be read")
    try:
        data = large_bodies.decode_base64(encoded, validate=False)
    except ValueError:
        return Message("it is not valid base64")
    if len(data) > MAX_BYTES:
        return Message("it is larger than {mb} MB", mb=MAX_BYTES // 1_000_000)
    if b"pdf" in head or data.startswith(b"%PDF"):
        return _pdf_text(data)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return Message("it is neither a PDF nor UTF-8 text")
    return text if len(text) <= MAX_CHARACTERS else _too_long()


def _pdf_text(data: bytes) -> str | Message:
    import pypdf  # on first use: most consoles never see a PDF

    pages: list[str] = []
    characters = 0
    try:
        reader = pypdf.PdfReader(io.BytesIO(data))
        if len(reader.pages) > MAX_PAGES:
            return _too_long()
        for page in reader.pages:
            pages.append(page.extract_text().strip())
            characters += len(pages[-1])
            if characters > MAX_CHARACTERS:
                return _too_long()
    except Exception:  # the library raises many kinds of error for a damaged file
        return Message("it is damaged or encrypted")
    if not characters:
        return Message("it has no text, and may be a scan")
    return "\n\n".join(pages).encode(errors="replace").decode()


def _too_long() -> Message:
    return Message(
        "it has more than {pages:,} pages or {characters:,} characters",
        pages=MAX_PAGES,
        characters=MAX_CHARACTERS,
    )
