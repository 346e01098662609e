"""The shapes that a model's image processor takes, and the margin that another shape gets."""

import math

# Processors take a side this short for the axis of the colours.
MISREAD_SIDE = 4
# Qwen's processors refuse a thinner image.
THINNEST_RATIO = 200
# An image that a processor refuses is given a white margin, to this ratio.
PADDED_RATIO = 16

Size = tuple[int, int]


def within(size: Size, most_pixels: int) -> Size:
    """The size itself, or the largest of its shape with no more pixels, any margin included."""
    width, height = size
    if width * height <= most_pixels:
        return size
    short, long = sorted(size)
    scale = math.sqrt(most_pixels / (width * height))
    new_short = int(short * scale)
    if new_short <= MISREAD_SIDE or int(long * scale) > THINNEST_RATIO * new_short:
        scale = min(scale, math.sqrt(PADDED_RATIO * most_pixels) / long)
    return max(1, int(width * scale)), max(1, int(height * scale))
