"""Let only valid, inline images through: in 8 bits, opaque, and no larger than is wanted."""

import asyncio
import base64
import contextlib
import threading
from collections.abc import Hashable
from typing import Any

import aiohttp
import cachetools
import xxhash

from ..bounded.work import Work
from ..common.units import GB, MB
from ..conversation.turns import Image, Json
from ..errors import BadRequest, QueueFull, TooLarge
from ..portable.bounds import Bounds, Exceeded
from ..protocols.limits import MAX_IMAGES, MAX_REQUEST_PIXELS, field_name
from ..wire.messages import Message
from . import image_files
from .image_files import Checked

FETCH_SECONDS = 20
CHECK = Work(image_files.check, Bounds(seconds=10, bytes=1 * GB))
MEASURE = Work(image_files.declared_pixels, Bounds(seconds=2, bytes=500 * MB))
THUMBNAIL = Work(image_files.thumbnail, Bounds(seconds=3, bytes=1 * GB))
# Nearly every file gives its size within this many characters of base64.
HEADER_CHARACTERS = 16_000
KEPT_CHARACTERS = 32_000_000
KEPT_THUMBNAILS = 48

# An agent resends its screenshots with every turn, and each takes a while to decode. A key has its
# own entries, or the speed of an answer would tell it what another key has sent. Entries go at
# random: of images that come in the same order each time, the oldest is the next to be needed.
_accepted: cachetools.RRCache[Hashable, Checked] = cachetools.RRCache(
    KEPT_CHARACTERS, getsizeof=lambda checked: len(checked.converted or "") + 1000
)
_too_costly: cachetools.LRUCache[Hashable, Message] = cachetools.LRUCache(1000)


async def check(url: str, field: str, key_id: str, most_pixels: int | None) -> Checked:
    name = _name_of(url, key_id), most_pixels
    if name in _accepted:
        return _accepted[name]
    if name in _too_costly:
        raise unreadable(field, _too_costly[name])
    try:
        checked = await CHECK.run(key_id, url, field, most_pixels)
    except Exceeded as error:
        _too_costly[name] = error.reason
        raise unreadable(field, error.reason) from None
    with contextlib.suppress(ValueError):  # it is larger than all that is kept
        _accepted[name] = checked
    return checked


def unreadable(field: str, reason: Message) -> BadRequest:
    return BadRequest(
        Message("{field} cannot be read: {reason}.", field=field, reason=reason), field
    )


def _name_of(url: str, key_id: str) -> Hashable:
    return key_id, xxhash.xxh3_128_digest(url.encode())


async def check_together(sent: list[Image], key_id: str, most_pixels: int | None) -> None:
    """Refuses too many images or pixels before any is decoded."""
    if len(sent) > MAX_IMAGES:
        raise TooLarge(
            Message("A request may have {limit} images.", limit=MAX_IMAGES),
            field_name(sent[MAX_IMAGES].path),
        )
    most_new = MAX_REQUEST_PIXELS // image_files.MAX_PIXELS
    if len(sent) <= most_new:
        return
    # An agent's turn has few new images, and each of those is counted as it is checked.
    new = [image for image in sent if not await _is_known(image, key_id, most_pixels)]
    if len(new) <= most_new:
        return
    with contextlib.suppress(Exceeded):  # the image's own check will name it
        counts = await MEASURE.run(key_id, [image.url[:HEADER_CHARACTERS] for image in new])
        if sum(counts) > MAX_REQUEST_PIXELS:
            raise too_many_pixels(field_name(new[-1].path))


async def _is_known(image: Image, key_id: str, most_pixels: int | None) -> bool:
    await asyncio.sleep(0)  # the digests of a large body take tens of milliseconds
    return (_name_of(image.url, key_id), most_pixels) in _accepted


def too_many_pixels(field: str) -> TooLarge:
    return TooLarge(
        Message("A request's images may have {limit:,} pixels in all.", limit=MAX_REQUEST_PIXELS),
        field,
    )


@cachetools.cached(
    cachetools.LRUCache(KEPT_THUMBNAILS), key=lambda url: _name_of(url, ""), lock=threading.Lock()
)
def _thumbnail(url: str) -> str | None:
    try:
        return THUMBNAIL.run_blocking("", url)
    except Exceeded:
        return None


def thumbnail(url: str) -> str | None:
    """A small JPEG's data URI, or None if there can be none. It blocks."""
    try:
        return _thumbnail(url)
    except QueueFull:
        return None


async def fetch_into(body: Json, image: Image, allow_remote: bool, key_id: str) -> None:
    """The image takes the place of its address, so that no worker and no replay fetches it."""
    field = field_name(image.path)
    if not allow_remote:
        raise BadRequest(
            Message(
                "{field} is a remote URL. Send the image as a data URI, or have the admin "
                "turn on allow_remote_images.",
                field=field,
            ),
            field,
        )
    encoded = base64.b64encode(await _fetch(image.url, field)).decode()
    media_type = (await check(f"data:image/*;base64,{encoded}", field, key_id, None)).media_type
    image.url = f"data:{media_type};base64,{encoded}"
    part: Any = body
    for step in image.path:
        part = part[step]
    if "source" in part:
        part["source"] = {"type": "base64", "media_type": media_type, "data": encoded}
    elif part["type"] == "image_url":
        part["image_url"] = {"url": image.url}
    else:
        part["image_url"] = image.url


async def _fetch(url: str, field: str) -> bytes:
    data = bytearray()
    timeout = aiohttp.ClientTimeout(total=FETCH_SECONDS)
    try:
        async with (
            aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session,
            session.get(url) as response,
        ):
            async for block in response.content.iter_any():
                data += block
                image_files.check_size(len(data), field)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        reason = str(error) or Message("no answer in {seconds} seconds", seconds=FETCH_SECONDS)
        raise BadRequest(
            Message("{field} could not be fetched: {reason}", field=field, reason=reason),
            field,
        ) from error
    return bytes(data)
