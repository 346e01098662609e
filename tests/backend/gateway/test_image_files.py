"""What the engine is given for an image looks as the image does on white."""

import base64
import io
import random

import pytest
from PIL import Image

from mlx_console.backend.gateway import image_files
from support import hostile


def checked(data):
    return image_files.check(hostile.image_part(data)["image_url"]["url"], "image")


def as_the_engine_reads(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB")


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGBA", "PNG", {}),
        ("LA", "PNG", {}),
        ("P", "PNG", {}),
        ("P", "GIF", {"transparency": 3}),
        ("L", "PNG", {"transparency": 3}),
        ("1", "PNG", {"transparency": 0}),
        ("RGB", "PNG", {"transparency": (3, 3, 3)}),
        ("RGBA", "WEBP", {"lossless": True}),
    ],
)
def test_clear_parts_become_white(mode, kind, options, monkeypatch):
    monkeypatch.setattr(image_files, "STRIP_PIXELS", 100)
    noise = Image.frombytes("RGBA", (30, 41), random.Random(0).randbytes(4 * 30 * 41))
    noise.putpixel((29, 40), (3, 3, 3, 0))
    data = hostile.saved(noise.convert(mode), kind, **options)
    drawing = Image.open(io.BytesIO(data)).convert("RGBA")
    expected = Image.new("RGB", drawing.size, "white")
    expected.paste(drawing, mask=drawing)
    assert as_the_engine_reads(checked(data).converted).tobytes() == expected.tobytes()


def test_an_opaque_image_is_passed_on_unless_it_is_slow_to_decode(monkeypatch):
    palette = Image.new("P", (9, 9), 1)
    palette.putpalette(bytes(range(9)))
    files = [hostile.saved(Image.new("RGBA", (9, 9), "red"), "PNG")]
    files += [hostile.saved(palette, "PNG", transparency=0), hostile.jpeg_of_many_scans(64, 9)]
    assert [checked(data).converted for data in files] == [None] * 3
    monkeypatch.setattr(image_files, "SLOW_SECONDS", -1)
    for data in files:
        expected = Image.open(io.BytesIO(data)).convert("RGB")
        assert as_the_engine_reads(checked(data).converted).tobytes() == expected.tobytes()
        assert not checked(data).is_flattened
