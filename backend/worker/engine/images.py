"""An image in a shape that the model's processor can take."""

from collections.abc import Callable

import PIL.Image

from ...portable.image_shapes import MISREAD_SIDE, PADDED_RATIO

# Older processors of Qwen's refuse a side below 28.
SHORTEST_SIDE = 64
# Padding must not make a long, thin image huge.
LONGEST_PADDED_SIDE = 8192

Size = tuple[int, int]


def readable(image: PIL.Image.Image, accepts: Callable[[Size], bool]) -> PIL.Image.Image:
    """The image itself if the processor takes its size, or else the image with a white margin."""
    short, long = sorted(image.size)
    is_ordinary = short >= SHORTEST_SIDE and long <= PADDED_RATIO * short
    if is_ordinary or (short > MISREAD_SIDE and accepts(image.size)):
        return image
    scale = min(1, LONGEST_PADDED_SIDE / long)
    width, height = (max(1, round(scale * side)) for side in image.size)
    least = max(SHORTEST_SIDE, max(width, height) // PADDED_RATIO)
    page = PIL.Image.new("RGB", (max(width, least), max(height, least)), "white")
    corner = ((page.width - width) // 2, (page.height - height) // 2)
    page.paste(image.resize((width, height)), corner)
    return page
