"""Find a request's images, and let only sound, inline ones through."""

import asyncio
import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import xxhash

from ..errors import BadRequest, TooLarge
from .limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGES, Path, field_name

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
FETCH_SECONDS = 20


@dataclass
class Image:
    """An image part of any protocol, in place in the body."""

    part: dict[str, Any]
    field: str

    @property
    def url(self) -> str:
        if source := self.part.get("source"):
            return str(source.get("url") or f"data:{source['media_type']};base64,{source['data']}")
        reference = self.part["image_url"]
        return str(reference["url"] if isinstance(reference, dict) else reference)

    def inline(self, media_type: str, data: bytes) -> None:
        encoded = base64.b64encode(data).decode()
        url = f"data:{media_type};base64,{encoded}"
        if "source" in self.part:
            self.part["source"] = {"type": "base64", "media_type": media_type, "data": encoded}
        else:
            self.part["image_url"] = {"url": url} if self.part["type"] == "image_url" else url


def find(items: Any, path: Path) -> Iterator[Image]:
    for index, item in enumerate(items if isinstance(items, list) else []):
        if not isinstance(item, dict):
            continue
        if item.get("type") in ("image_url", "input_image", "image"):
            yield Image(item, field_name((*path, index)))
        for key in ("content", "output"):
            yield from find(item.get(key), (*path, index, key))


async def check(images: list[Image], allow_remote: bool) -> list[str]:
    """Returns a digest of each. Remote ones are fetched here, so that a worker fetches nothing."""
    if len(images) > MAX_IMAGES:
        raise TooLarge(f"A request may have {MAX_IMAGES} images.", images[MAX_IMAGES].field)
    for image in images:
        if image.url.startswith(("http://", "https://")):
            if not allow_remote:
                raise BadRequest(
                    f"{image.field} is a remote URL. Send the image as a data URI, "
                    "or have the admin turn on allow_remote_images.",
                    image.field,
                )
            data = await _fetch(image)
            image.inline(await asyncio.to_thread(_media_type, data, image.field), data)
    return await asyncio.to_thread(lambda: list(map(_check_inline, images))) if images else []


def _check_inline(image: Image) -> str:
    head, _, encoded = image.url.partition(",")
    if not (head.startswith("data:image/") and head.endswith(";base64")):
        raise BadRequest(
            f"{image.field} must be a data URI such as data:image/png;base64,... "
            "Local paths are never opened.",
            image.field,
        )
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError as error:
        raise BadRequest(f"{image.field} is not valid base64.", image.field) from error
    _media_type(data, image.field)
    return xxhash.xxh3_64_hexdigest(data)


def _media_type(data: bytes, field: str) -> str:
    import PIL.Image  # on first use: most consoles never see an image

    _check_size(len(data), field)
    too_many = TooLarge(f"{field} has more than {MAX_IMAGE_PIXELS:,} pixels.", field)
    try:
        with PIL.Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise too_many
            image.verify()
            return f"image/{str(image.format).lower()}"
    except PIL.Image.DecompressionBombError as error:
        raise too_many from error
    except (OSError, ValueError, SyntaxError, IndexError) as error:
        raise BadRequest(f"{field} is no sound {', '.join(FORMATS)} image.", field) from error


def _check_size(size: int, field: str) -> None:
    if size > MAX_IMAGE_BYTES:
        raise TooLarge(f"{field} is larger than {MAX_IMAGE_BYTES // 1_000_000} MB.", field)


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
        reason = str(error) or f"no answer in {FETCH_SECONDS} seconds"
        raise BadRequest(f"{image.field} could not be fetched: {reason}", image.field) from error
    return bytes(data)
