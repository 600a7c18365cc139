"""Tiles for sums over sliding windows on a CPU, such as depthwise filters and their gradients.

Vectors lie along what is contiguous in the image. A tile takes several neighbouring windows along another
axis, with all their taps on it, so that each load and its mask serve many multiply-adds.
"""

from stepwell.dialects.core.index import ceil_div
from stepwell.dialects.loop.windows import Window
from stepwell.lowering.schedules.shape import KernelShape, Tiles

MOST_WINDOWS, MOST_TAPS = 8, 8


def window_tiles(shape: KernelShape, window: Window, lanes: int) -> Tiles | None:
    """Unless the windows slide along the vectors only."""
    across = window.across
    sliding = [position for position in window.taps if position is not across]
    if not sliding or window.contraction.is_product or 2 * shape.size[across] < lanes:
        return None
    if not set(shape.axes) <= set(window.stage.declared):
        return None
    position = min(sliding, key=window.strides[0].__getitem__)
    size, taps = shape.size[position], shape.size[window.taps[position]]
    # An overhanging tile masks each window in its own way, so a divisor is better if one is long enough.
    divisors = [n for n in range(MOST_WINDOWS // 2, MOST_WINDOWS + 1) if size % n == 0]
    count = divisors[-1] if divisors else ceil_div(size, ceil_div(size, MOST_WINDOWS))
    return {
        across: lanes,
        position: count,
        window.taps[position]: ceil_div(taps, ceil_div(taps, MOST_TAPS)),
    }
