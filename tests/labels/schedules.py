"""Ways in which labels come, and a replay of a stream under each, on event time."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from sdstream.protocol.policy import DAY

NEVER = 10**6
START = 1.7e9


class Day(NamedTuple):
    """A day's rows, as those who label them see them."""

    number: int
    y: np.ndarray
    proba: np.ndarray  # as served; it has no columns while the model gives no answer
    answers: np.ndarray
    risk: np.ndarray
    rng: np.random.Generator

    def by_class(self, positive, negative):
        return np.where(self.y == 1, positive, negative)

    def top(self, share, score=None):
        """The rows of highest risk, or of another score. Ties fall at random."""
        score = self.risk if score is None else score
        ranks = np.lexsort((self.rng.random(len(self.y)), -score)).argsort()
        return ranks < share * len(self.y)

    def least_sure(self, share):
        return self.top(share, -self.proba.max(axis=1, initial=0))

    def random(self, share):
        return self.rng.random(len(self.y)) < share

    def between(self, soonest, latest):
        return self.rng.integers(soonest, latest + 1, len(self.y))


@dataclass(frozen=True)
class Schedule:
    """`delays` gives the days after which each row's label comes; 0 is the same evening."""

    delays: Callable[[Day], np.ndarray]
    policy: dict = field(default_factory=dict)
    first: int | None = None  # the day on which a positive is wrongly reported as a negative
    typo: bool = False  # one label of the fifth day is mistyped


def at_once(chosen):
    return np.where(chosen, 0, NEVER)


SCHEDULES = {
    "All the next day": Schedule(lambda d: d.by_class(1, 1)),
    "Positives next day, negatives after 60 days": Schedule(lambda d: d.by_class(1, 60)),
    "Positives next day, negatives monthly": Schedule(lambda d: d.by_class(1, 30 - d.number % 30)),
    "Positives next day, negatives never": Schedule(lambda d: d.by_class(1, NEVER)),
    "Positives next day, negatives stop on day 50": Schedule(
        lambda d: d.by_class(1, 1 if d.number < 50 else NEVER)
    ),
    "Negatives next day, positives after 1 to 40 days": Schedule(
        lambda d: d.by_class(d.between(1, 40), 1)
    ),
    "The top 3% at once, positives after 2 days, the rest after 21": Schedule(
        lambda d: np.where(d.top(0.03), 0, d.by_class(2, 21))
    ),
    "Only the top 5%": Schedule(lambda d: at_once(d.top(0.05))),
    "A random 5%": Schedule(lambda d: at_once(d.random(0.05))),
    "All good the next day, chargebacks a week later": Schedule(
        lambda d: d.by_class(8, 1), first=1
    ),
    "Positives within a week, `default_label` after 10 days": Schedule(
        lambda d: d.by_class(d.between(1, 7), NEVER), {"label_after": 10 * DAY, "default_label": 0}
    ),
    "Positives within 30 days, `default_label` after 7": Schedule(
        lambda d: d.by_class(d.between(1, 30), NEVER), {"label_after": 7 * DAY, "default_label": 0}
    ),
    "Only mistakes, with `default_label_from`": Schedule(
        lambda d: np.where(d.answers != d.y, 1, NEVER),
        {"label_after": 3 * DAY, "default_label_from": "prediction"},
    ),
    "Only mistakes, with no setting": Schedule(lambda d: np.where(d.answers != d.y, 1, NEVER)),
    "Negatives next day, positives after 45 days": Schedule(lambda d: d.by_class(45, 1)),
    "Negatives missing from day 40 to 60": Schedule(
        lambda d: d.by_class(1, NEVER if 40 <= d.number < 60 else 1)
    ),
    "A random 5% at once, all positives after 3 days": Schedule(
        lambda d: np.where(d.random(0.05), 0, d.by_class(3, NEVER))
    ),
    "A random 10% until day 50, then only positives": Schedule(
        lambda d: at_once(d.random(0.1) if d.number < 50 else d.y == 1)
    ),
    "A random half after 0 to 20 days": Schedule(
        lambda d: np.where(d.random(0.5), d.between(0, 20), NEVER)
    ),
    "A random 20%, with one mistyped label": Schedule(lambda d: at_once(d.random(0.2)), typo=True),
}

SAMPLES = {
    "A random 10%": Schedule(lambda d: at_once(d.random(0.1))),
    "A random 90%": Schedule(lambda d: at_once(d.random(0.9))),
    "The least sure 10%": Schedule(lambda d: at_once(d.least_sure(0.1))),
}


class Replay(NamedTuple):
    risk: np.ndarray  # the probability served for class 1, or NaN if there was no answer
    answers: np.ndarray
    reported: np.ndarray  # the day on which each row's last label came
    n_given: np.ndarray  # rows with a label, by the end of each day
    n_learned: np.ndarray
    stalled: list

    @property
    def prompt_share(self):
        """The share of labels that were learned within a day, taking them in their order."""
        late = np.minimum(
            self.n_given[:-1] - self.n_learned[1:], np.diff(self.n_given, prepend=0)[:-1]
        )
        return 1 - late.clip(0).sum() / max(self.n_given[-2], 1)


def timed(X, day_rows, first_row=0):
    """The rows as a frame with a column of times."""
    frame = pd.DataFrame(X).add_prefix("x")
    return frame.assign(time=START + (first_row + np.arange(len(X))) * DAY / day_rows)


def replay(client, X, y, day_rows, schedule, n_warm=0, singly=False):
    """Predict each day's rows with ids, and then send the labels that are due, positives first."""
    frame, rng = timed(X, day_rows, -n_warm), np.random.default_rng(0)
    if n_warm:
        client.learn_many(frame[:n_warm], y[:n_warm])
    frame, y = frame[n_warm:], y[n_warm:]
    risk, answers, reported = np.full(len(y), np.nan), np.full(len(y), -1), np.zeros(len(y), int)
    due, seen, days = defaultdict(list), set(), []
    for today, start in enumerate(range(0, len(y), day_rows)):
        rows = np.arange(start, min(start + day_rows, len(y)))
        classes, proba = client.predict_batch(frame.iloc[rows], ids=rows.tolist())
        if classes:
            risk[rows] = proba[:, classes.index(1)] if 1 in classes else 0
            answers[rows] = np.array(classes)[proba.argmax(axis=1)]
        day = Day(today, y[rows], proba, answers[rows], np.nan_to_num(risk[rows]), rng)
        reported[rows] = today + schedule.delays(day)
        for row, label in zip(rows.tolist(), y[rows].tolist(), strict=True):
            due[reported[row]].append((row, label))
            if schedule.first is not None and label == 1:
                due[today + schedule.first].append((row, 0))
        labels = sorted(due.pop(today, []), key=lambda pair: pair[1] != 1)
        if schedule.typo and today == 4:
            labels[-1] = labels[-1][0], 10
        if singly:
            for row, label in labels:
                client.label(row, label)
        elif labels:
            client.label_many(*map(list, zip(*labels, strict=True)))
        seen.update(row for row, _ in labels)
        stats = client.stats()
        days.append((len(seen), stats["rows_released"], stats["stalled"]))
    n_given, n_learned, stalled = zip(*days, strict=True)
    return Replay(risk, answers, reported, np.array(n_given), np.array(n_learned), list(stalled))


def in_order(model, X, y, day_rows, reported, n_warm=0):
    """The risks served by a model that learns the same labels in order, on the next day."""
    frame = timed(X, day_rows, -n_warm)
    model.learn_many(frame[:n_warm], y[:n_warm])
    frame, y = frame[n_warm:], y[n_warm:]
    risk, answers = np.full(len(y), np.nan), np.full(len(y), -1)
    for start in range(0, len(y), day_rows):
        rows = np.arange(start, min(start + day_rows, len(y)))
        if model.classes:
            proba = model.predict_proba_many(frame.iloc[rows]).to_numpy()
            risk[rows] = proba[:, model.classes.index(1)] if 1 in model.classes else 0
            answers[rows] = np.array(model.classes)[proba.argmax(axis=1)]
        rows = rows[reported[rows] < NEVER]
        model.learn_many(frame.iloc[rows], y[rows])
    return risk, answers


def mean_range(risk, rate, period_rows):
    """The lowest and the highest mean probability of a period, over the true rate."""
    periods = np.array_split(risk, max(len(risk) // period_rows, 1))
    means = [np.nanmean(period) / rate for period in periods if not np.isnan(period).all()]
    return (min(means), max(means)) if means else (np.nan, np.nan)
