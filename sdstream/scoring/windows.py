"""Scores over parts of a stream: the most recent rows, and each day."""

from collections import defaultdict
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.batches import Floats
from sdstream.scoring.figures import NO_ANSWER, ODDS_BINS, UNIT, Figures, ranking_of_odds, ratio

# How one answer turned out. Classes are numbers, and `mark` finds the row again if it is corrected.
OUTCOME = np.dtype(
    [("truth", "<i2"), ("answer", "<i2"), ("odds_bin", "<i2"), ("loss", "<u4"), ("mark", "<u4")]
)
Outcomes: TypeAlias = NDArray[np.void]

RECENT_ROWS = 1_000
RECENT_RARE_ROWS = 100  # which leaves average precision a standard error of about 0.04
MOST_RECENT_ROWS = 100_000
DAY = 86_400
LAST_DAY = 2_932_896  # 9999-12-31
FIRST_MONDAY = 4  # 1970-01-05
DAY_BINS = ODDS_BINS // 4
DAY_SUMS = 4  # rows, answered, right, loss


def is_of_pair(outcomes: Outcomes) -> NDArray[np.bool_]:
    """Which are answered rows of the first two classes: those that are ranked."""
    truth = outcomes["truth"]
    return (truth >= 0) & (truth < 2) & (outcomes["answer"] != NO_ANSWER)  # type: ignore[no-any-return]


def odds_counts(outcomes: Outcomes, bins: int = ODDS_BINS) -> NDArray[np.int64]:
    ranked = is_of_pair(outcomes)
    cells = (outcomes["truth"] * bins + outcomes["odds_bin"] // (ODDS_BINS // bins))[ranked]
    return np.bincount(cells, minlength=2 * bins).reshape(2, bins)


def outcome_sums(outcomes: Outcomes) -> tuple[int, int, int]:
    """The answers, the right ones, and their loss."""
    answered = np.count_nonzero(outcomes["answer"] != NO_ANSWER)
    right = np.count_nonzero(outcomes["answer"] == outcomes["truth"])
    return int(answered), int(right), int(outcomes["loss"].sum(dtype=np.int64))


class Recent:
    """The last 1,000 answered rows, or as many as hold 100 rows outside the commonest class."""

    def __init__(self, outcomes: Outcomes | None = None) -> None:
        self.outcomes = np.empty(0, OUTCOME) if outcomes is None else outcomes

    def add(self, answered: Outcomes) -> None:
        # As plain bytes, since numpy copies records a field at a time.
        kept = np.concatenate([self.outcomes.view(np.uint8), answered.view(np.uint8)]).view(OUTCOME)
        truth = kept["truth"]
        start = len(kept) - RECENT_ROWS
        if start > 0:
            classes, counts = np.unique(truth[start:], return_counts=True)
            rare = np.flatnonzero(truth != classes[counts.argmax()])
            start = min(start, rare[-RECENT_RARE_ROWS] if len(rare) >= RECENT_RARE_ROWS else 0)
        kept = kept[max(start, len(kept) - MOST_RECENT_ROWS, 0) :]
        self.outcomes = kept.view(np.uint8).copy().view(OUTCOME)

    def correct(self, before: Outcomes, after: Outcomes) -> None:
        outcomes, places = self.outcomes, defaultdict(list)
        found = np.flatnonzero(np.isin(outcomes["mark"], before["mark"]))
        for place, outcome in zip(found.tolist(), outcomes[found].tolist(), strict=True):
            places[outcome].append(place)
        for old, new in zip(before.tolist(), after.tolist(), strict=True):
            if places[old]:
                outcomes[place := places[old].pop()] = new
                places[new].append(place)


class Days:
    """Sums for each of the last `most` days (UTC) on which scored events happened."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.sums: dict[int, NDArray[np.int64]] = {}  # DAY_SUMS figures, then counts by odds

    def add(self, outcomes: Outcomes, times: Floats, sign: int = 1) -> None:
        dated = np.flatnonzero(np.abs(times) < LAST_DAY * DAY)
        days = (times[dated] // DAY).astype(np.int64)
        order = days.argsort(kind="stable")
        found, starts = np.unique(days[order], return_index=True)
        groups = list(zip(found.tolist(), np.split(dated[order], starts)[1:], strict=True))
        for day, rows in groups[-self.most :]:
            of_day = outcomes.take(rows)
            sums = [len(rows), *outcome_sums(of_day)]
            change = sign * np.concatenate([sums, odds_counts(of_day, DAY_BINS).ravel()])
            # A row that was scored before days were kept has nothing to take back.
            self.sums[day] = np.maximum(self.sums.get(day, 0) + change, 0)
        for day in sorted(self.sums)[: -self.most]:
            del self.sums[day]

    def report(self, positive: int | None, by: str = "day") -> list[Figures]:
        periods: dict[int, Any] = defaultdict(int)
        for day, sums in sorted(self.sums.items()):
            periods[day - (day - FIRST_MONDAY) % 7 if by == "week" else day] += sums
        figures = []
        for day, sums in periods.items():
            rows, answered, right, loss = sums[:DAY_SUMS].tolist()
            figures.append(
                {
                    "start": str(np.datetime64(day, "D")),
                    "rows": rows,
                    "unanswered": rows - answered,
                    "accuracy": ratio(right, answered),
                    "log_loss": ratio(loss / UNIT, answered),
                    **ranking_of_odds(sums[DAY_SUMS:].reshape(2, DAY_BINS), positive),
                }
            )
        return figures
