"""Find a request's images, and let only valid, inline ones through."""

import asyncio
import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import xxhash

from ..conversation import image_url
from ..errors import BadRequest, TooLarge
from ..messages import Message
from .limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGES, FieldPath, field_name

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
FETCH_SECONDS = 20


@dataclass
class Image:
    """An image part of any protocol, in place in the body."""

    part: dict[str, Any]
    field: str

    @property
    def url(self) -> str:
        return image_url(self.part)

    def inline(self, media_type: str, data: bytes) -> None:
        encoded = base64.b64encode(data).decode()
        url = f"data:{media_type};base64,{encoded}"
        if "source" in self.part:
            self.part["source"] = {"type": "base64", "media_type": media_type, "data": encoded}
        elif self.part["type"] == "image_url":
            self.part["image_url"] = {"url": url}
        else:
            self.part["image_url"] = url


def find(items: Any, path: FieldPath) -> Iterator[Image]:
    if not isinstance(items, list):
        return
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            continue
        if item.get("type") in ("image_url", "input_image", "image"):
            yield Image(item, field_name((*path, index)))
        for key in ("content", "output"):
            if isinstance(item.get(key), list):  # most are text, and a request has hundreds
                yield from find(item[key], (*path, index, key))


async def check(images: list[Image], allow_remote: bool) -> list[str]:
    """Returns a digest of each. Remote ones are fetched here, so that a worker fetches nothing."""
    if len(images) > MAX_IMAGES:
        raise TooLarge(
            Message("A request may have {limit} images.", limit=MAX_IMAGES),
            images[MAX_IMAGES].field,
        )
    for image in images:
        if image.url.startswith(("http://", "https://")):
            if not allow_remote:
                raise BadRequest(
                    Message(
                        "{field} is a remote URL. Send the image as a data URI, or have the admin "
                        "turn on allow_remote_images.",
                        field=image.field,
                    ),
                    image.field,
                )
            data = await _fetch(image)
            image.inline(await asyncio.to_thread(_media_type, data, image.field), data)
    if not images:
        return []
    return await asyncio.to_thread(lambda: list(map(_check_inline, images)))


def _check_inline(image: Image) -> str:
    head, _, encoded = image.url.partition(",")
    if not (head.startswith("data:image/") and head.endswith(";base64")):
        raise BadRequest(
            Message(
                "{field} must be a data URI such as data:image/png;base64,... Local paths "
                "are never opened.",
                field=image.field,
            ),
            image.field,
        )
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError as error:
        raise BadRequest(
            Message("{field} is not valid base64.", field=image.field), image.field
        ) from error
    _media_type(data, image.field)
    return xxhash.xxh3_64_hexdigest(data)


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
    except (OSError, ValueError, SyntaxError, IndexError) as error:
        raise BadRequest(
            Message(
                "{field} is damaged, or is not an image in one of these formats: {formats}.",
                field=field,
                formats=FORMATS,
            ),
            field,
        ) from error


def _check_size(size: int, field: str) -> None:
    if size > MAX_IMAGE_BYTES:
        raise TooLarge(
            Message(
                "{field} is larger than {mb} MB.", field=field, mb=MAX_IMAGE_BYTES // 1_000_000
            ),
            field,
        )


async def _fetch(image: Image) -> bytes:
    data = bytearray()
    timeout = aiohttp.ClientTimeout(total=FETCH_SECONDS)
    try:
        async with (
            aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session,
            session.get(image.url) as response,
        ):
            async for block in response.content.iter_any():
                data += block
                _check_size(len(data), image.field)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        reason = str(error) or Message("no answer in {seconds} seconds", seconds=FETCH_SECONDS)
        raise BadRequest(
            Message("{field} could not be fetched: {reason}", field=image.field, reason=reason),
            image.field,
        ) from error
    return bytes(data)
