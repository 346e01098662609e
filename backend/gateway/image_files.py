"""Decode a client's image. It runs in a child process: see `images.py`."""

import base64
import contextlib
import io
import struct
import time
from dataclasses import dataclass
from typing import Any

import xxhash

from ..common.units import MB
from ..errors import BadRequest, TooLarge
from ..portable import image_shapes
from ..portable.image_shapes import Size
from ..wire.messages import Message

MAX_BYTES = 20 * MB
MAX_PIXELS = 50_000_000
# Of all that a request's images are converted to, as data URIs.
MAX_CONVERTED_BYTES = 128 * MB
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
# What the library raises for a file that it cannot decode.
DAMAGE = (OSError, ValueError, SyntaxError, IndexError, EOFError, TypeError, struct.error)
OPAQUE = 255
THUMBNAIL_PIXELS = (240, 160)
STRIP_PIXELS = 1_000_000
JPEG_QUALITY = 95
# Above this factor, whole blocks of pixels are averaged first, which is far faster.
REDUCING_GAP = 3
# Several times what an ordinary file takes to decode.
SLOW_SECONDS = 0.25
SLOW_SECONDS_PER_PIXEL = 100e-9


@dataclass(frozen=True)
class Checked:
    digest: str
    media_type: str
    size: Size
    # A data URI, if it was scaled, or the engine would misread the file or be slow to decode it.
    converted: str | None
    is_flattened: bool
    scaled_to: Size | None

    @property
    def pixels(self) -> int:
        return self.size[0] * self.size[1]


def check(url: str, field: str, most_pixels: int | None = None) -> Checked:
    data = _data_of(url, field)
    try:
        began = time.process_time()
        image = _decoded(data, field)
        pixels = image.width * image.height
        is_slow = time.process_time() - began > SLOW_SECONDS + SLOW_SECONDS_PER_PIXEL * pixels
        media_type = f"image/{image.format.lower()}"
        page = _flattened(image)
        size = image_shapes.within(image.size, most_pixels or pixels)
        scaled_to = None if size == image.size else size
        converted = None
        if scaled_to:
            scaled = _scaled(page or image, scaled_to)
            is_photo = image.format in ("JPEG", "MPO")  # as a PNG, it would be several times larger
            converted = _as_jpeg(scaled) if is_photo else _as_png(scaled, field)
        elif page is not None:
            converted = _as_png(page, field)
        elif is_slow:
            converted = _as_png(image.convert("RGB"), field)
    except DAMAGE as error:
        raise _damaged(field) from error
    digest = xxhash.xxh3_64_hexdigest(converted.encode() if converted and scaled_to else data)
    return Checked(digest, media_type, image.size, converted, page is not None, scaled_to)


def declared_pixels(beginnings: list[str]) -> list[int]:
    """By the headers in the beginnings of data URIs. Zero where one does not tell."""
    import PIL.Image

    counts = [0] * len(beginnings)
    for index, beginning in enumerate(beginnings):
        letters = beginning.partition(",")[2]
        with contextlib.suppress(*DAMAGE, PIL.Image.DecompressionBombError):
            image = _opened(base64.b64decode(letters[: len(letters) // 4 * 4]))
            if image.width * image.height <= MAX_PIXELS:  # a larger one is refused by itself
                counts[index] = image.width * image.height
    return counts


def thumbnail(url: str) -> str | None:
    """A small JPEG's data URI. None for anything but a valid, inline image."""
    file = io.BytesIO()
    try:
        image = _decoded(_data_of(url, "image"), "image")
        page = _flattened(image) or image
        page.thumbnail(THUMBNAIL_PIXELS)
        page.convert("RGB").save(file, "JPEG")
    except (BadRequest, TooLarge, *DAMAGE):
        return None
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def check_size(size: int, field: str) -> None:
    if size > MAX_BYTES:
        raise TooLarge(
            Message("{field} is larger than {mb} MB.", field=field, mb=MAX_BYTES // MB), field
        )


def too_much_converted(field: str) -> TooLarge:
    return TooLarge(
        Message(
            "{field}: the images take more than {mb} MB once they are scaled or put on white.",
            field=field,
            mb=MAX_CONVERTED_BYTES // MB,
        ),
        field,
    )


def _data_of(url: str, field: str) -> bytes:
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
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError as error:
        raise BadRequest(Message("{field} is not valid base64.", field=field), field) from error
    check_size(len(data), field)
    return data


def _opened(data: bytes) -> Any:
    import PIL.Image  # not in the console, which imports this file for its functions' names

    return PIL.Image.open(io.BytesIO(data), formats=FORMATS)


def _decoded(data: bytes, field: str) -> Any:
    """Upright. Of an animation, the first frame, which is all that the engine reads."""
    import PIL.Image
    import PIL.ImageOps

    too_many = TooLarge(
        Message("{field} has more than {limit:,} pixels.", field=field, limit=MAX_PIXELS), field
    )
    try:
        with _opened(data) as header:
            if header.width * header.height > MAX_PIXELS:
                raise too_many
            header.verify()
    except PIL.Image.DecompressionBombError as error:
        raise too_many from error
    image = _opened(data)
    image.load()
    PIL.ImageOps.exif_transpose(image, in_place=True)
    return image


def _flattened(image: Any) -> Any:
    """The engine drops alpha, which leaves clear parts black, and clips 16-bit grey to white.

    None if the image needs no change.
    """
    import PIL.Image

    is_deep = image.mode.startswith("I")
    if not (is_deep or image.has_transparency_data):
        return None
    if image.mode == "P":
        return _with_palette_on_white(image)
    is_grey = PIL.Image.getmodebase(image.mode) == "L"
    page = PIL.Image.new("L" if is_grey else "RGB", image.size)
    has_changed = is_deep
    rows = max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(image.height, top + rows)))
        drawing = _in_eight_bits(strip) if is_deep else strip.convert("RGBA")
        has_changed |= drawing.getchannel("A").getextrema()[0] != OPAQUE
        page.paste(_on_white(drawing), (0, top))
    return page if has_changed else None


def _with_palette_on_white(image: Any) -> Any:
    swatch = image.crop((0, 0, 256, 1))
    swatch.frombytes(bytes(range(256)))
    colours = swatch.convert("RGBA")
    alphas = colours.getchannel("A").tobytes()
    if all(alphas[index] == OPAQUE for _, index in image.getcolors()):
        return None
    image.putpalette(_on_white(colours).tobytes())
    return image


def _on_white(drawing: Any) -> Any:
    import PIL.Image

    page = PIL.Image.new("RGB", drawing.size, "white")
    page.paste(drawing, mask=drawing)
    return page


def _in_eight_bits(image: Any) -> Any:
    """Of 16-bit grey, in which one shade may stand for clear."""
    shades, wide = range(1 << 16), image.convert("I")
    drawing = wide.point([shade >> 8 for shade in shades], "L").convert("RGBA")
    clear = image.info.get("transparency")
    drawing.putalpha(wide.point([0 if shade == clear else OPAQUE for shade in shades], "L"))
    return drawing


def _scaled(image: Any, size: Size) -> Any:
    import PIL.Image

    image.info.pop("transparency", None)  # it is on white by now
    if image.mode not in ("RGB", "L"):  # of a palette, the library would only pick pixels
        image = image.convert("RGB")
    return image.resize(size, PIL.Image.Resampling.LANCZOS, reducing_gap=REDUCING_GAP)


def _as_jpeg(page: Any) -> str:
    file = io.BytesIO()
    page.info.clear()
    page.save(file, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getbuffer()).decode()}"


def _as_png(page: Any, field: str) -> str:
    file = io.BytesIO()
    page.info.clear()  # or its transparency would be written again
    page.save(file, "PNG", compress_level=1)
    if file.tell() * 4 / 3 > MAX_CONVERTED_BYTES:
        raise too_much_converted(field)
    return f"data:image/png;base64,{base64.b64encode(file.getbuffer()).decode()}"


def _damaged(field: str) -> BadRequest:
    return BadRequest(
        Message(
            "{field} is damaged, or is not an image in one of these formats: {formats}.",
            field=field,
            formats=FORMATS,
        ),
        field,
    )
