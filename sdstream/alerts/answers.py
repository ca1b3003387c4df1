"""Alerts about a model's answers: a jump in how often a class is given, and falling scores."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple

from sdstream.alerts.blocks import BLOCK_ROWS, SERVED_BLOCKS
from sdstream.alerts.features import BLOCKS, CLEARING, GLARING, NEWEST_BLOCKS, SWING, settled
from sdstream.inputs.rows import Label
from sdstream.scoring.figures import Figures
from sdstream.scoring.scores import Scoreboard
from sdstream.scoring.windows import RECENT_ROWS

Shares = dict[Label, float]

LEAST_ODDS_RATIO = 1.75
LASTING_ODDS = 1.5  # times that again, for a jump that only its length sets apart from bursts
ABOVE_LABELS = 1.25  # a young model that comes to flag a class as often as it occurs is not broken
LEAP = 0.25  # a rise in share that the learning of a grown model does not explain
SAME_AGE, GROWN_ROWS = 0.9, 5_000
FEW_POSITIVES = 30
LEAST_FALLS = {"average_precision": 0.15, "roc_auc": 0.08, "accuracy": 0.08}
SCORE_Z = 4.5  # standard errors
SHARE_Z = 4.5  # in each of two blocks


class Served(NamedTuple):
    shares: Shares
    rows_learned: int
    jumped: bool


class AnswerShares:
    """How often each class was the answer in the latest blocks of served rows."""

    def __init__(self, state: Any = ()) -> None:
        self._blocks = deque((Served(dict(pairs), *rest) for pairs, *rest in state), maxlen=BLOCKS)
        self._latest: list[Label] = []
        self._unchecked = self._unlearned = 0

    def state(self) -> list[Any]:
        return [[list(shares.items()), *rest] for shares, *rest in self._blocks]

    def add(self, answers: list[Label]) -> None:
        self._latest = (self._latest + answers)[-SERVED_BLOCKS * BLOCK_ROWS :]
        self._unchecked += len(answers)

    def check(
        self, board: Scoreboard, rows_learned: int, message: str | None, has_cause: bool
    ) -> str | None:
        """The message, if a class is the answer far more often than it was.

        Unless an alert about a feature explains it, a new level becomes the usual one in time, and
        so does the like of a mild jump that is over.
        """
        if not self._unchecked or len(self._latest) < 2 * BLOCK_ROWS:
            return message
        starts = range(len(self._latest) % BLOCK_ROWS, len(self._latest), BLOCK_ROWS)
        latest = [_shares(Counter(self._latest[i : i + BLOCK_ROWS])) for i in starts]
        now, scores = latest[-1], board.summary()
        usual = self._usual(scores, rows_learned)
        # A jump must pass the highest single block twice, or the highest run of blocks throughout.
        brief = [_jump(shares, usual, scores, 1) for shares in latest[-2:]]
        lasting = [_jump(s, usual, scores, SERVED_BLOCKS, odds=LASTING_ODDS) for s in latest]
        if message:
            found = _jump(now, usual, scores, SERVED_BLOCKS, CLEARING)
        else:
            is_proven = all(brief) or (len(lasting) == SERVED_BLOCKS and all(lasting))
            found = (brief[-1] or lasting[-1]) if is_proven else None
        jumped = bool(found or brief[-1])
        self._unlearned, self._unchecked = self._unlearned + self._unchecked, 0
        if self._unlearned >= BLOCK_ROWS and not (jumped and has_cause):
            self._blocks.append(Served(now, rows_learned, jumped))
            self._unlearned = 0
        if message and not found:
            self._blocks = deque((_forgiven(block, now) for block in self._blocks), maxlen=BLOCKS)
        return found

    def _usual(self, scores: Figures, rows_learned: int) -> list[Served]:
        """A young model's answers change as it learns, so they are usual only for its own age."""
        least_rows = min(SAME_AGE * rows_learned, GROWN_ROWS)
        blocks = settled([block for block in self._blocks if block.rows_learned >= least_rows])
        given = Counter({c["label"]: c["answered_as"] for c in scores["per_class"]})
        if given.total() >= max(BLOCK_ROWS, least_rows):
            # The answers to the learned rows stand in until enough rows have been served.
            blocks += [Served(_shares(given), rows_learned, False)] * (NEWEST_BLOCKS - len(blocks))
        return blocks


def _forgiven(block: Served, now: Shares) -> Served:
    """A mild jump, drawn in so that the next one need only go further than it went."""
    most = GLARING * LEAST_ODDS_RATIO
    is_mild = all(
        share < 1 / math.sqrt(BLOCK_ROWS) or _odds(share) < most * _odds(now.get(label, 0))
        for label, share in block.shares.items()
    )
    if not (block.jumped and is_mild):
        return block
    levels = ((label, now.get(label, 0), share) for label, share in block.shares.items())
    shares = {label: level + (share - level) / SWING for label, level, share in levels}
    return Served(shares, block.rows_learned, False)


def _jump(
    now: Shares,
    blocks: list[Served],
    scores: Figures,
    run: int,
    part: float = 1.0,
    odds: float = 1.0,
) -> str | None:
    if not blocks:
        return None
    labelled = _shares(Counter({c["label"]: c["rows"] for c in scores["per_class"]}))

    def usual(label: Label) -> float:
        return median(block.shares.get(label, 0) for block in blocks)

    for label in sorted(now, key=lambda label: _angle(usual(label)) - _angle(now[label])):
        share, before = now[label], usual(label)
        leaps = blocks[0].rows_learned >= GROWN_ROWS and share - before > part * LEAP
        calm = [block.shares.get(label, 0) for block in blocks if not block.jumped]
        highest = max((min(calm[i : i + run]) for i in range(len(calm) - run + 1)), default=before)
        if (
            _angle(share) - _angle(before) > part * SHARE_Z / math.sqrt(BLOCK_ROWS)
            and share - before > part * SWING * (highest - before)
            and _odds(share) > part * odds * LEAST_ODDS_RATIO * _odds(before)
            and (leaps or _odds(share) > ABOVE_LABELS * _odds(labelled.get(label, 0)))
        ):
            named = label if scores["positive_class"] is None else scores["positive_class"]
            shares = f"{now.get(named, 0):.1%} of the rows, against {usual(named):.1%} usually"
            return f"the answer is {named!r} for {shares}"
    return None


class Quality:
    """Whether a recent score is below the earlier rows' by more than chance and dips give.

    Rows near in time err together, so many streams have dips: mild falls that end by themselves,
    with no alert about a feature to explain them. The like of a dip is usual for a while.
    """

    def __init__(self, state: Any = ({}, 0)) -> None:
        self._dips: dict[str, float] = dict(state[0])  # the deepest fall of each score
        self._usual_until: int = state[1]  # in rows scored
        self._deepest: dict[str, float] = {}  # while the alert is on

    def state(self) -> list[Any]:
        return [dict(self._dips), self._usual_until]

    def check(self, board: Scoreboard, is_on: bool, has_cause: bool) -> str | None:
        message, n_scored, falls = None, board.summary()["rows"], list(_falls(board))
        if n_scored > self._usual_until:
            self._dips = {}
        for key, n_rows, old, new, chance in falls:
            dip = min(SWING * self._dips.get(key, 0), GLARING * LEAST_FALLS[key])
            if old - new > max(LEAST_FALLS[key], chance, dip) * (CLEARING if is_on else 1):
                title = "ROC AUC" if key == "roc_auc" else key.replace("_", " ")
                message = (
                    f"{title} is {new:.2f} over the last {n_rows:,} labels, down from {old:.2f}"
                )
                break
        if message:
            for key, _, old, new, _ in falls:
                fall = math.inf if has_cause else old - new
                self._deepest[key] = max(self._deepest.get(key, 0), fall)
        elif deepest := self._deepest:
            self._deepest = {}
            if all(fall < GLARING * LEAST_FALLS[key] for key, fall in deepest.items()):
                self._dips |= {k: max(fall, self._dips.get(k, 0)) for k, fall in deepest.items()}
                self._usual_until = n_scored + BLOCKS * BLOCK_ROWS
        return message


def _falls(board: Scoreboard) -> Iterator[tuple[str, int, float, float, float]]:
    """Each score, the recent rows, its earlier and recent values, and what chance can take."""
    for n_rows in dict.fromkeys([board.summary()["recent_rows"], RECENT_ROWS]):
        earlier, recent = parts = board.split(n_rows)
        if min(earlier["rows"], recent["rows"]) < RECENT_ROWS:
            continue
        for key in LEAST_FALLS:
            old, new, sizes = earlier[key], recent[key], [part["rows"] for part in parts]
            if old is None or new is None:
                continue
            if key != "accuracy":
                sizes = [min(p["positives"], p["rows"] - p["positives"]) for p in parts]
                # Average precision also falls when positives only become rarer.
                if min(sizes) < FEW_POSITIVES or recent["roc_auc"] >= earlier["roc_auc"]:
                    continue
            mean = (old + new) / 2
            chance = SCORE_Z * math.sqrt(mean * (1 - mean) * sum(1 / size for size in sizes))
            yield key, n_rows, old, new, chance


def _shares(counts: Counter[Label]) -> Shares:
    total = counts.total()
    return {label: n / total for label, n in counts.items() if n}


def _angle(share: float) -> float:
    """On this scale a share of n rows has a standard error of 1 / sqrt(n), whatever its size."""
    return 2 * math.asin(math.sqrt(share))


def _odds(share: float) -> float:
    return share / max(1 - share, 1e-9)
