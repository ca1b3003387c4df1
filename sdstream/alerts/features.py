"""One feature's values in the rows that were learned, and how far other rows are from them.

Each of a few distances has a limit. It is above what chance gives, and above what the learned rows
showed from one block to the next, so a feature that always moves raises no alert by moving.
"""

import math
import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from sdstream.alerts.blocks import (
    ABSENT,
    BLOCK_ROWS,
    CATEGORY,
    DATE,
    NULL,
    NUMBER,
    SERVED_BLOCKS,
    Values,
)
from sdstream.inputs.batches import Floats
from sdstream.inputs.rows import Name

Blocks = TypeVar("Blocks", Values, list[Any])
Role: TypeAlias = Literal["time", "entity"] | None

BLOCKS = 32  # of learned rows, which a feature is described by
NEWEST_BLOCKS = 4  # are left out, so that broken rows are not usual as soon as they are learned
SETTLING_BLOCKS = 8  # show how much a feature moves, however much that is
BURST_BLOCKS = 2
SAMPLE = 1_024  # values kept, over all blocks
FEW_VALUES = 10
MANY_CODES = 50

Z = 6.0  # standard errors that a share must move by
KOLMOGOROV = 3.2  # chance passes this about three times in 10^9
LEAST_SHARE, LEAST_SHIFT, LEAST_SCALE = 0.1, 0.2, math.log(2.5)  # smaller changes do not matter
SWING = 1.5  # times the largest distance among the learned blocks
GLARING = 3.0  # times the limit: one block is proof enough. Otherwise it takes two in a row
CLEARING = 0.75  # an alert lasts until its distance is below this part of the limit
LEAST_LEAN = 0.15  # a normal number that is one standard deviation higher leans by 0.26
LEAST_CROWDING = 0.5
LEAST_FACTOR = 2  # a smaller one is more likely a shift than another unit
EPOCH_SECONDS = 1e8  # a time above this counts from 1970, so that its size keeps still
RISING = 0.95  # a correlation with the order of rows that marks a counter or a clock
CALENDAR = frozenset({"year", "month", "week", "weekday", "day", "hour", "timestamp"})
DECILES = np.linspace(0.1, 0.9, 9)


class Distance(IntEnum):
    """In the order in which they are reported."""

    MISSING = 0  # the part of its usual presence that is gone
    TYPE = 1  # the change in the share of categories among its values
    CROWDING = 2  # the rise in the share of the commonest value other than zero
    UNFAMILIAR = 3  # the share of categories that are not in the sample
    SCALE = 4  # the log ratio of the median sizes
    NUMBERS = 5  # Kolmogorov's distance between the numbers other than zero
    ZEROS = 6  # the change in the share of zeros among the numbers
    BEYOND = 7  # the share of the numbers that are outside the sample's range
    CATEGORIES = 8  # Kolmogorov's distance between the categories' hashes


@dataclass(frozen=True)
class Summary:
    """A feature in some rows. Zeros are apart, as they would hide a change of a sparse amount."""

    present: float  # the share of the rows that have a value
    text: float  # of those, the share with a category
    zero: float  # of the numbers, the share that are zero
    numbers: Values  # sorted
    codes: Values  # sorted

    @cached_property
    def crowding(self) -> float:
        """Of the values other than zero, the share of the commonest."""
        values = max(self.numbers, self.codes, key=len)
        if len(values) < FEW_VALUES:
            return math.nan
        return float((values.searchsorted(values, "right") - np.arange(len(values))).max()) / len(
            values
        )


class Reference:
    """A line for each of the latest blocks: its shares and lean, its distances, and some values."""

    def __init__(self, blocks_without: int = 0) -> None:
        self.shares = np.full((min(blocks_without, BLOCKS), 3), [0, np.nan, np.nan], np.float32)
        self.leans = np.empty(0, np.float32)
        self.distances = np.empty((0, len(Distance)), np.float32)
        self.numbers = self.codes = np.empty((0, 0), np.float32)  # NaN where there is none
        self.is_date = False

    def learn(self, kinds: NDArray[np.int8], values: Values, order: NDArray[np.intp]) -> None:
        """Add a block, whose values are sampled in this random `order`."""
        block, distances = _summary(kinds, values), np.zeros(len(Distance))
        if len(self.distances):
            distances, limits = self._measure(usual := self._usual(), block)
        if len(self.distances) >= NEWEST_BLOCKS:  # fewer may not span a cycle
            self.leans = np.append(self.leans, np.float32(_lean(usual, block)))[-BLOCKS:]
        if len(self.distances) > SETTLING_BLOCKS:
            # A distance past its limit is set aside, below zero, or a breakage would hide itself.
            # If it is mild and soon over, it was a burst, and the like of it is usual from then on.
            is_far, before = distances > limits, self.distances[-1 - BURST_BLOCKS :]
            np.abs(before, out=before, where=~is_far & (before[0] >= 0))
            distances *= np.where(distances > GLARING * limits, 0, np.where(is_far, -1, 1))
        shares = [block.present, block.text, block.zero]
        self.shares = np.vstack([self.shares, shares], dtype=np.float32)[-BLOCKS:]
        self.distances = np.vstack([self.distances, distances], dtype=np.float32)[-BLOCKS:]
        kinds, values = kinds[order], values[order]
        self.numbers = _extended(self.numbers, values[_is_number(kinds) & (values != 0)])
        self.codes = _extended(self.codes, values[kinds == CATEGORY])
        self.is_date = self.is_date or bool((kinds == DATE).any())

    @property
    def is_empty(self) -> bool:
        return not self.shares[:, 0].any()

    @property
    def is_new(self) -> bool:
        return not settled(self.shares)[:, 0].any()

    def fault(
        self, name: Name, kinds: NDArray[np.int8], values: Values, role: Role, is_on: bool
    ) -> tuple[str, str] | None:
        """The kind of alert that the last served rows deserve, and the end of its message."""
        starts = range(len(kinds) % BLOCK_ROWS, len(kinds), BLOCK_ROWS)
        blocks = [_summary(kinds[i : i + BLOCK_ROWS], values[i : i + BLOCK_ROWS]) for i in starts]
        usual, now = self._usual(), blocks[-1]
        kinds, values = kinds[-BLOCK_ROWS:], values[-BLOCK_ROWS:]
        distances, limits = self._measure(usual, now)
        is_far = distances > limits * (CLEARING if is_on else 1)
        if is_far.any() and not is_on:
            is_proven = distances > GLARING * limits
            if len(blocks) > 1:
                is_proven |= np.greater(*self._measure(usual, blocks[-2]))
            is_far &= is_proven
        is_far[Distance.NUMBERS] |= self._leans_far(usual, blocks, is_on)
        if not is_far.any():
            return None
        is_epoch = role == "time" and (usual.numbers > EPOCH_SECONDS).all()
        if self.is_date or is_epoch or (kinds == DATE).any():
            is_far[Distance.CROWDING : Distance.SCALE] = is_far[Distance.NUMBERS :] = False
        elif role == "time" or _is_calendar(name):
            is_far[Distance.CROWDING :] = False
        elif role == "entity" or _is_id(name, usual) or _rises(values[kinds == NUMBER]):
            is_far[Distance.UNFAMILIAR :] = False
        if not is_far.any():
            return None
        which = Distance(int(is_far.argmax()))
        if which is Distance.MISSING and (kinds == ABSENT).all():
            return (
                "vanished",
                f"is absent or null in every row; {usual.present:.0%} used to have it",
            )
        return _described(which, distances[which], usual, now)

    def state(self) -> list[Any]:
        arrays = self.shares, self.leans, self.distances, self.numbers, self.codes
        return [self.is_date, *([array.shape, array.astype("<f4").tobytes()] for array in arrays)]

    @classmethod
    def from_state(cls, state: list[Any]) -> Self:
        reference = cls()
        reference.is_date, *packed = state
        arrays = (np.frombuffer(data, "<f4").reshape(shape).copy() for shape, data in packed)
        reference.shares, reference.leans, reference.distances, *samples = arrays
        reference.numbers, reference.codes = samples
        return reference

    def erase(self, kinds: NDArray[np.int8], values: Values) -> None:
        self.numbers[np.isin(self.numbers, values[_is_number(kinds)])] = np.nan
        self.codes[np.isin(self.codes, values[kinds == CATEGORY])] = np.nan

    def _leans_far(self, usual: Summary, blocks: list[Summary], is_on: bool) -> bool:
        """Whether the numbers stay high, or low, for longer than the learned ones ever did.

        A daily cycle or a burst makes single blocks differ so much that it would hide a shift.
        """
        learned = settled(self.leans)
        if len(blocks) < SERVED_BLOCKS or len(learned) < SETTLING_BLOCKS:
            return False
        leans = [_lean(usual, block) for block in blocks]
        lean = sum(leans) / SERVED_BLOCKS
        if abs(lean) < CLEARING * LEAST_LEAN or leans[-1] / lean < 1 / SERVED_BLOCKS:
            return False
        swing = np.abs(
            np.convolve(learned, np.full(SERVED_BLOCKS, 1 / SERVED_BLOCKS), "valid")
        ).max()
        fewest = min(len(summary.numbers) for summary in (usual, *blocks))
        chance = Z / math.sqrt(12 * max(fewest, 1))  # ranks are uniform
        return bool(abs(lean) > max(LEAST_LEAN, chance, SWING * swing) * (CLEARING if is_on else 1))

    def _usual(self) -> Summary:
        present, text, zero = map(_median, settled(self.shares).T.tolist())
        numbers, codes = settled(self.numbers), settled(self.codes)
        return Summary(present, text, zero, _sorted(numbers), _sorted(codes))

    def _measure(self, usual: Summary, now: Summary) -> tuple[Floats, Floats]:
        """Each distance, and its limit."""
        found = [(0.0, 1.0)] * len(Distance)  # with the least that counts
        n_values = now.present * BLOCK_ROWS
        if usual.present:
            chance = Z * math.sqrt((1 - usual.present) / (usual.present * BLOCK_ROWS))
            found[Distance.MISSING] = 1 - now.present / usual.present, max(chance, LEAST_SHARE)
        found[Distance.TYPE] = _share_change(usual.text, now.text, n_values, LEAST_SHARE)
        if (crowding := now.crowding - usual.crowding) > 0:
            n = min(len(usual.numbers) + len(usual.codes), len(now.numbers) + len(now.codes))
            found[Distance.CROWDING] = crowding, max(Z / 2 / math.sqrt(n), LEAST_CROWDING)
        n_numbers = n_values - len(now.codes)
        found[Distance.ZEROS] = _share_change(usual.zero, now.zero, n_numbers, LEAST_SHIFT)
        if min(len(usual.numbers), len(now.numbers)) >= FEW_VALUES:
            shift, chance = _kolmogorov(usual.numbers, now.numbers)
            found[Distance.NUMBERS] = shift, max(chance, LEAST_SHIFT)
            inside = np.count_nonzero(now.numbers == now.numbers.clip(*usual.numbers[[0, -1]]))
            n = min(len(usual.numbers), len(now.numbers))
            found[Distance.BEYOND] = _share_change(0, 1 - inside / len(now.numbers), n, LEAST_SHARE)
            if shift > chance:
                found[Distance.SCALE] = abs(math.log(_scale(usual, now))), LEAST_SCALE
        if min(len(usual.codes), len(now.codes)) >= FEW_VALUES:
            shift, chance = _kolmogorov(usual.codes, now.codes)
            found[Distance.CATEGORIES] = shift, max(chance, LEAST_SHIFT)
            nearest = usual.codes.take(usual.codes.searchsorted(now.codes), mode="clip")
            unfamiliar = np.count_nonzero(nearest != now.codes) / len(now.codes)
            found[Distance.UNFAMILIAR] = _share_change(0, unfamiliar, len(now.codes), LEAST_SHARE)
        distances, least = np.array(found).T
        n_settled = max(len(self.distances) - NEWEST_BLOCKS, NEWEST_BLOCKS)
        swing = self.distances[:n_settled].max(axis=0, initial=0)
        if len(self.distances) < 2:  # an id has had no chance to show that it changes
            swing[Distance.CROWDING :] = np.inf
        return distances, np.maximum(np.maximum(least, swing + least / 2), SWING * swing)


def settled(blocks: Blocks) -> Blocks:
    """All but the newest, and at least half."""
    return blocks[: len(blocks) - min(NEWEST_BLOCKS, len(blocks) // 2)]


def _described(which: Distance, distance: float, usual: Summary, now: Summary) -> tuple[str, str]:
    """No message holds a value, since messages go to the log."""
    if which is Distance.MISSING:
        shares = f"{1 - now.present:.0%} of the rows, against {1 - usual.present:.0%} usually"
        return "missing", f"is missing in {shares}"
    if which is Distance.TYPE:
        held, new, old = ("text", now.text, usual.text)
        if new < old:
            held, new, old = "a number", 1 - new, 1 - old
        return "type", f"has changed type: it is {held} in {new:.0%} of the rows, against {old:.0%}"
    if which is Distance.CROWDING:
        shares = f"{now.crowding:.0%} of its values, against {usual.crowding:.0%} usually"
        return "shifted", f"is stuck: one value makes up {shares}"
    if which is Distance.UNFAMILIAR:
        return "unfamiliar", f"has an unfamiliar category in {distance:.0%} of the rows"
    if which is Distance.ZEROS:
        return (
            "shifted",
            f"has shifted: it is 0 in {now.zero:.0%}, against {usual.zero:.0%} usually",
        )
    if which is Distance.CATEGORIES:
        return "shifted", f"has shifted: at least {distance:.0%} of the rows changed category"
    scale = _scale(usual, now)
    old_deciles, new_deciles = (
        np.quantile(s.numbers.astype(float), DECILES, method="lower") for s in (usual, now)
    )
    moves = new_deciles - old_deciles
    if np.abs(new_deciles / scale - old_deciles).sum() <= np.abs(moves - np.median(moves)).sum():
        factor = max(scale, 1 / scale)
        power = 10.0 ** round(math.log10(factor))
        is_round = power >= 100 and 0.75 < factor / power < 1.33  # two medians are no more exact
        factor = power if is_round else float(f"{factor:.2g}")
        if factor >= LEAST_FACTOR:
            size = f"{factor:,g}" if scale > 1 else f"1/{factor:,g}"
            return "rescaled", f"is about {size} times its usual size; has its unit changed?"
    side = "higher" if moves.sum() > 0 else "lower"
    moved = _kolmogorov(usual.numbers, now.numbers)[0]
    return "shifted", f"has shifted: it is {side} than usual in {moved:.0%} of the rows"


def _summary(kinds: NDArray[np.int8], values: Values) -> Summary:
    numbers, codes = values[_is_number(kinds)], np.sort(values[kinds == CATEGORY])
    n_values, nonzero = np.count_nonzero(kinds > NULL), np.sort(numbers[numbers != 0])
    text = len(codes) / n_values if n_values else math.nan
    zero = 1 - len(nonzero) / len(numbers) if len(numbers) else math.nan
    return Summary(n_values / len(kinds), text, zero, nonzero, codes)


def _is_number(kinds: NDArray[np.int8]) -> NDArray[np.bool_]:
    return (kinds == NUMBER) | (kinds == DATE)  # type: ignore[no-any-return]


def _extended(sample: Values, values: Values) -> Values:
    """The sample with a line for one more block. Each block keeps an equal part."""
    sample = sample[1 - BLOCKS :]
    width = min(SAMPLE // (len(sample) + 1), max(sample.shape[1], len(values)))
    lines = np.full((len(sample) + 1, width), np.nan, np.float32)
    lines[:-1, : sample.shape[1]], lines[-1, : len(values)] = sample[:, :width], values[:width]
    return lines


def _sorted(sample: Values) -> Values:
    return np.sort(sample[sample == sample])


def _median(shares: list[float]) -> float:
    known = sorted(share for share in shares if share == share)
    return known[len(known) // 2] if known else math.nan


def _share_change(usual: float, now: float, n: float, least: float) -> tuple[float, float]:
    if n < FEW_VALUES or usual != usual:
        return 0.0, 1.0
    mean = (usual + now) / 2
    return abs(now - usual), max(Z * math.sqrt(mean * (1 - mean) / n), least)


def _kolmogorov(a: Values, b: Values) -> tuple[float, float]:
    """The largest gap between two sorted samples' distributions, and what chance can give."""
    above = a.searchsorted(b, "left") / len(a) - b.searchsorted(b, "left") / len(b)
    below = b.searchsorted(b, "right") / len(b) - a.searchsorted(b, "right") / len(a)
    return float(max(above.max(), below.max())), KOLMOGOROV * math.sqrt(1 / len(a) + 1 / len(b))


def _lean(usual: Summary, now: Summary) -> float:
    """The mean rank of the numbers among the usual ones, from -0.5 to 0.5."""
    old, new = usual.numbers, now.numbers
    if min(len(old), len(new)) < FEW_VALUES:
        return 0.0
    ranks = old.searchsorted(new, "left").sum() + old.searchsorted(new, "right").sum()
    return float(ranks / (2 * len(old) * len(new))) - 0.5


def _scale(usual: Summary, now: Summary) -> float:
    old, new = (np.sort(np.abs(s.numbers))[len(s.numbers) // 2] for s in (usual, now))
    return float(new) / float(old)


def _rises(numbers: Values) -> bool:
    if len(np.unique(numbers)) < FEW_VALUES:
        return False
    return bool(np.corrcoef(numbers, np.arange(len(numbers)))[0, 1] > RISING)


def _words(name: Name) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(name))]


def _is_id(name: Name, usual: Summary) -> bool:
    """A customer id, like a month, can keep still for longer than the learned blocks show."""
    n_values = len(np.unique(usual.numbers)) + len(np.unique(usual.codes))
    return _words(name)[-1:] == ["id"] and n_values > MANY_CODES


def _is_calendar(name: Name) -> bool:
    words = _words(name)
    return "per" not in words and ("date" in words or not CALENDAR.isdisjoint(words[-1:]))
