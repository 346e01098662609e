"""An image in a shape that the model's processor can take."""

from collections.abc import Callable

import PIL.Image

# Processors take a side this short for the axis of the colours.
MISREAD_SIDE = 4
# Within these bounds an image is ordinary. Qwen's processors refuse a ratio above 200, and older
# ones a side below 28.
SHORTEST_SIDE = 64
WIDEST_RATIO = 16
# Padding must not make a long, thin image huge.
LONGEST_PADDED_SIDE = 8192

Size = tuple[int, int]


def readable(image: PIL.Image.Image, accepts: Callable[[Size], bool]) -> PIL.Image.Image:
    """The image itself if the processor takes its size, or else the image with a white margin."""
    short, long = sorted(image.size)
    is_ordinary = short >= SHORTEST_SIDE and long <= WIDEST_RATIO * short
    if is_ordinary or (short > MISREAD_SIDE and accepts(image.size)):
        return image
    scale = min(1, LONGEST_PADDED_SIDE / long)
    width, height = (max(1, round(scale * side)) for side in image.size)
    least = max(SHORTEST_SIDE, max(width, height) // WIDEST_RATIO)
    page = PIL.Image.new("RGB", (max(width, least), max(height, least)), "white")
    corner = ((page.width - width) // 2, (page.height - height) // 2)
    page.paste(image.resize((width, height)), corner)
    return page
