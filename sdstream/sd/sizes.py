"""What the `size` setting stands for."""

from typing import NamedTuple


class Size(NamedTuple):
    rectangles: int
    growth: float  # new rectangles per row
    rehearsals: int  # old rows trained on per new one
    early_growth: int  # times more growth while a concept is new
    tries: int  # random tests, of which each step of growth applies the best
    sample: int  # rows that rectangles are grown on
    round: int  # rows
    recut: int  # most rows between two looks at the bins
    ring: int  # rows
    bins: int  # for numbers, shared among the features so that the index stays in the cache
    window: int  # bytes of rows for the neighbour votes


SIZES = {
    "small": Size(1_024, 1 / 32, 0, 8, 8, 512, 512, 65_536, 8_192, 256, 0),
    "default": Size(4_096, 1 / 4, 2, 24, 16, 1_024, 256, 16_384, 131_072, 768, 1 << 20),
    "large": Size(16_384, 1, 6, 24, 16, 4_096, 256, 16_384, 524_288, 1_024, 4 << 20),
}
