"""max_image_pixels."""

import asyncio
import base64
import io
import re

import pytest
from PIL import ExifTags, Image

from mlx_console.backend.engines import install
from mlx_console.backend.engines.registry import Engines
from mlx_console.backend.gateway import image_files
from mlx_console.backend.home import Home
from mlx_console.backend.portable import image_shapes
from mlx_console.backend.worker.engine.images import readable
from support.lab import trial, variants, write_workload
from support.other_server import OtherServer
from support.running import image, image_url, logprobs_of, user

NOTE = "An image of 256 x 256 pixels was scaled down to 128 x 128, for max_image_pixels."
LIMIT = 128 * 128
# The tiny model has a token for each 32 x 32 pixels.
SAVED_TOKENS = 64 - 16


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def scaled(picture, most_pixels, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    url = f"data:image/*;base64,{base64.b64encode(file.getvalue()).decode()}"
    converted = image_files.check(url, "image", most_pixels).converted
    return converted and opened(converted)


def test_only_a_larger_image_is_scaled_and_it_keeps_its_shape():
    picture = Image.new("RGB", (400, 100))
    assert scaled(picture, 40_000) is None
    assert scaled(picture, 10_000).size == (200, 50)
    assert scaled(picture, 39_999).size == (399, 99)


def test_a_photo_is_turned_upright_once_and_stays_a_jpeg():
    picture = Image.new("RGB", (400, 200), "white")
    picture.paste("black", (0, 0, 200, 200))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    result = scaled(picture, 20_000, "JPEG", exif=exif)
    assert (result.format, result.size, dict(result.getexif())) == ("JPEG", (100, 200), {})
    assert result.getpixel((50, 10)) == (0, 0, 0) and result.getpixel((50, 190)) == (255,) * 3


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_clear_becomes_white(mode):
    result = scaled(Image.new("RGBA", (64, 64), (0, 0, 0, 0)).convert(mode), 256)
    assert result.convert("RGB").getcolors() == [(256, (255, 255, 255))]


@pytest.mark.parametrize(("mode", "kind"), [("1", "PNG"), ("P", "GIF"), ("CMYK", "JPEG")])
def test_thin_lines_are_blended_and_not_dropped(mode, kind):
    stripes = Image.frombytes("L", (64, 64), bytes([0, 255]) * 2048)
    assert 120 < scaled(stripes.convert(mode), 256, kind).convert("L").getpixel((8, 8)) < 135


@pytest.mark.parametrize("size", [(400_000, 1), (3, 900_000), (40_000, 100), (50_000_000, 1)])
def test_a_thin_image_is_within_the_limit_with_the_margin_that_it_gets(size):
    smaller = Image.new("RGB", image_shapes.within(size, 100_000))
    padded = readable(smaller, accepts=lambda size: max(size) <= 200 * min(size))
    assert padded.width * padded.height <= 100_000
    assert (smaller.width > smaller.height) == (size[0] > size[1]) and max(smaller.size) > 1200


def asked(console, size, model="vision"):
    prompt = user([image("red", size), {"type": "text", "text": "What?"}])
    return console.chat(model, prompt, temperature=0, logprobs=True, max_tokens=2)


def test_it_saves_tokens_at_once_and_is_noted(console):
    console.set("vision", max_image_pixels=None)
    whole, small = asked(console, 256), asked(console, 128)
    assert "scaled" not in str(console.last()["notes"])
    console.set("vision", max_image_pixels=LIMIT, profiles={"whole": {"max_image_pixels": None}})
    limited = asked(console, 256)
    assert NOTE in console.last()["notes"]
    assert limited["usage"]["prompt_tokens"] == whole["usage"]["prompt_tokens"] - SAVED_TOKENS
    assert logprobs_of(limited) == pytest.approx(logprobs_of(small), abs=1e-4)
    again = asked(console, 256, "vision:whole")
    assert again["usage"]["prompt_tokens"] == whole["usage"]["prompt_tokens"]
    assert logprobs_of(again) == pytest.approx(logprobs_of(whole), abs=1e-4)


def test_on_the_other_protocols_and_from_a_tool(console):
    url = image_url("blue", 256)
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    result = {"type": "tool_result", "tool_use_id": "1"}
    result["content"] = [{"type": "image", "source": source}]
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    messages = [*user("Look."), {"role": "assistant", "content": [call]}, *user([result])]
    bodies = {
        "messages": {"messages": messages, "max_tokens": 1},
        "responses": {"input": user([{"type": "input_image", "image_url": url}])},
    }
    bodies["responses"]["max_output_tokens"] = 1
    for route, body in bodies.items():
        tokens = []
        for limit in (None, LIMIT):
            console.set("vision", max_image_pixels=limit)
            answer = console.http.post(f"/v1/{route}", json={"model": "vision", **body})
            assert answer.status_code == 200, answer.text
            tokens.append(console.last()["prompt_tokens"])
        assert tokens[0] - tokens[1] == SAVED_TOKENS and NOTE in console.last()["notes"]


def test_only_a_model_that_takes_images_is_offered_it(console):
    for page in ("/settings", "/compare", "/settings/profile"):
        for model, is_offered in (("vision", True), ("text", False)):
            text = console.http.get(page, params={"model": model}).text
            tag = re.search(r'<(div|option) [^>]*"max_image_pixels"[^>]*>', text)
            assert bool(tag and " hidden" not in tag[0]) == is_offered, (page, model)


@pytest.mark.long
def test_it_can_be_a_variant(tiny, tmp_path):
    messages = user([image("red", 256), {"type": "text", "text": "What?"}])
    file = write_workload(tmp_path, {"messages": messages, "max_tokens": 8})
    sides = [*variants("default", f"max_image_pixels={LIMIT}"), "--repeats", 1]
    report = trial(tmp_path / "home", tiny, "compare", "--workload", file, *sides, model="vision")
    quality = report["variants"][1]["quality"]
    assert quality["kl_mean"] > 1e-5 > quality["noise_kl"]


def test_an_attached_server_gets_the_scaled_image(console):
    server, engines = OtherServer("small"), Engines(Home(console.home).engines)
    try:
        asyncio.run(install.add_url(engines, "theirs", server.url, None))
        console.set("theirs/small", max_image_pixels=LIMIT)
        console.chat("theirs/small", user([image("red", 256)]))
        (part,) = server.posts[-1]["body"]["messages"][-1]["content"]
        assert opened(part["image_url"]["url"]).size == (128, 128)
        assert "cannot be set" in console.patch("theirs/small", adapter="any").text
    finally:
        server.stop()
