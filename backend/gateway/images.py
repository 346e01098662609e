"""Let only valid, inline images through, with 8 bits a channel and no transparency."""

import asyncio
import base64
import io
import struct
import threading
from typing import Any

import aiohttp
import cachetools
import xxhash

from .. import large_bodies
from ..conversation.turns import Image, Json
from ..errors import BadRequest, TooLarge
from ..messages import Message
from ..protocols.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, field_name

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
# What the library raises for a file that it cannot decode.
DAMAGE = (OSError, ValueError, SyntaxError, IndexError, EOFError, TypeError, struct.error)
OPAQUE = 255
FETCH_SECONDS = 20
# An agent resends its screenshots with every turn, and each takes a while to decode.
KEPT_CHARACTERS = 32_000_000
THUMBNAIL_PIXELS = (240, 160)


async def fetch_into(body: Json, image: Image, allow_remote: bool) -> None:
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
    data = await _fetch(image.url, field)
    media_type = await asyncio.to_thread(_media_type, data, field)
    encoded = base64.b64encode(data).decode()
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


@cachetools.cached(
    cachetools.LRUCache(KEPT_CHARACTERS, getsizeof=lambda checked: len(checked[1] or "") + 1000),
    key=lambda url, field: xxhash.xxh3_128_digest(url.encode()),
    lock=threading.Lock(),
)
def check(url: str, field: str) -> tuple[str, str | None]:
    """The image's digest, and if the engine would misread it, a data URI that it reads rightly."""
    head, _, encoded = url.partition(",")
    if not (head.startswith("data:image/") and head.endswith(";base64")):
        raise BadRequest(
            Message(
                "{field} must be a data URI such as data:image/png;base64,... Local paths "
                "are never opened.",
                field=field,
            ),
            field,
        )
    try:
        data = large_bodies.decode_base64(encoded.encode(), validate=True)
    except ValueError as error:
        raise BadRequest(Message("{field} is not valid base64.", field=field), field) from error
    _media_type(data, field)
    try:
        return xxhash.xxh3_64_hexdigest(data), _flattened(data)
    except DAMAGE as error:
        raise _damaged(field) from error


def thumbnail(url: str) -> str | None:
    """A small JPEG's data URI. None for anything but a valid, inline image."""
    import PIL.Image

    try:
        encoded = (check(url, "image")[1] or url).partition(",")[2].encode()
        data = large_bodies.decode_base64(encoded, validate=True)
    except (BadRequest, TooLarge):
        return None
    file = io.BytesIO()
    with PIL.Image.open(io.BytesIO(data), formats=FORMATS) as image:
        image.thumbnail(THUMBNAIL_PIXELS)
        image.convert("RGB").save(file, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _flattened(data: bytes) -> str | None:
    """The engine drops alpha, which leaves clear parts black, and clips 16-bit grey to white."""
    import PIL.Image
    import PIL.ImageOps

    with PIL.Image.open(io.BytesIO(data), formats=FORMATS) as image:
        image.load()
        PIL.ImageOps.exif_transpose(image, in_place=True)
        is_deep = image.mode.startswith("I")
        if not (is_deep or image.has_transparency_data):
            return None
        drawing = _in_eight_bits(image) if is_deep else image.convert("RGBA")
    alpha = drawing.getchannel("A")
    if alpha.getextrema()[0] == OPAQUE and not is_deep:
        return None
    page = PIL.Image.new("RGB", drawing.size, "white")
    page.paste(drawing, mask=alpha)
    file = io.BytesIO()
    page.save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _in_eight_bits(image: Any) -> Any:
    """Of 16-bit grey, in which one shade may stand for clear."""
    shades, wide = range(1 << 16), image.convert("I")
    drawing = wide.point([shade >> 8 for shade in shades], "L").convert("RGBA")
    clear = image.info.get("transparency")
    drawing.putalpha(wide.point([0 if shade == clear else OPAQUE for shade in shades], "L"))
    return drawing


def _media_type(data: bytes, field: str) -> str:
    import PIL.Image  # on first use: most consoles never see an image

    _check_size(len(data), field)
    too_many = TooLarge(
        Message("{field} has more than {limit:,} pixels.", field=field, limit=MAX_IMAGE_PIXELS),
        field,
    )
    try:
        with PIL.Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise too_many
            image.verify()
            return f"image/{str(image.format).lower()}"
    except PIL.Image.DecompressionBombError as error:
        raise too_many from error
    except DAMAGE as error:
        raise _damaged(field) from error


def _damaged(field: str) -> BadRequest:
    return BadRequest(
        Message(
            "{field} is damaged, or is not an image in one of these formats: {formats}.",
            field=field,
            formats=FORMATS,
        ),
        field,
    )


def _check_size(size: int, field: str) -> None:
    if size > MAX_IMAGE_BYTES:
        raise TooLarge(
            Message(
                "{field} is larger than {mb} MB.", field=field, mb=MAX_IMAGE_BYTES // 1_000_000
            ),
            field,
        )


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
                _check_size(len(data), field)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        reason = str(error) or Message("no answer in {seconds} seconds", seconds=FETCH_SECONDS)
        raise BadRequest(
            Message("{field} could not be fetched: {reason}", field=field, reason=reason),
            field,
        ) from error
    return bytes(data)
