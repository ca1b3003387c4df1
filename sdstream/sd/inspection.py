"""What an `SDClassifier` can say of itself: why it answers so, and its best rules and features."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdstream.estimator.settings import whole
from sdstream.explain.explanation import MOST_RULES, Explanation, Rule, class_counts, heaviest
from sdstream.explain.values import feature_name
from sdstream.explain.wording import RECENT_ROWS, Wording
from sdstream.history.layout import READ
from sdstream.history.observing import Observing
from sdstream.history.wording import phrase, sentence
from sdstream.inputs.cells import are_categories, are_present
from sdstream.inputs.rows import MAX_FEATURES, Label, Name
from sdstream.native.state import F32, F64, U8, U16, F32x2, F64x2
from sdstream.rectangles.bins import MISSING
from sdstream.rectangles.ring import last_rows
from sdstream.sd.answers import Learner, Rows
from sdstream.sd.importance import importances, recent_rows
from sdstream.sd.reasons import Explainer
from sdstream.sd.texts import pack_texts, row_texts

PRIOR_ROWS = 4  # at the base rates, added to a rule's counts so that a few rows prove little
CANDIDATES = 8  # rectangles looked at for each rule wanted, since many read alike
LEAST_WORD_ROWS = 8  # of the recent ones, for a word to be a rule

_WORD = re.compile(r"[\u2e80-\U0010ffff]|[^\W_\u2e80-\U0010ffff]+")  # an ideograph is a word


class Inspecting(Observing):
    _learner: Learner
    _asked: Rows  # the single row
    _text_columns: dict[Name, int]

    def reasons_one(self, x: Any, top: int = 5) -> dict[Name, float]:
        """The `top` features that weigh most in the answer for `x`, with their signed shares."""
        top = whole("top", top, 0, MAX_FEATURES)
        with self._lock:
            asked, shares = self._asked, np.zeros((1, len(self._columns.slots)))
            try:
                asked.shift, asked.shares = self._shift(), shares
                self._answer(x)
            finally:
                asked.shares = shares[:0]
            return heaviest(self.features, shares, top)[0]

    def _shift(self) -> F64:
        """What balancing adds to each class's score; all zero unless the model is balanced."""
        return -np.log(self._totals + 1)

    def explain_one(self, x: Any, top: int = 5) -> Explanation:
        """The `top` rules that weigh most in the answer for `x`, and the rest of its score."""
        top, row = whole("top", top, 0, MOST_RULES), self._read_row(x)
        with self._lock:
            if len(self.classes) < 2:
                only = next(iter(self.classes), None)
                return Explanation(only, float(len(self.classes)), None, 0.0, [], {})
            if self.history is not None:
                row = self.history.take_row(row, READ)
            answers, columns = self._answer_all([row], reasons=True), self._columns
            assert answers.shares is not None
            texts, cells = row_texts(row, self._text_columns), self._encode([row])[0]
            facts = [self._fact(name, row.get(name)) for name in columns.slots if name in row]
            explainer = Explainer(
                self._learner,
                self._labels,
                cells,
                pack_texts([len(texts)], texts).letters,
                self._wording,
                row={columns.slots[name]: row[name] for name in columns.slots if name in row},
                facts={slot: fact for slot, fact in facts if fact},
            )
            return explainer.explain(answers.proba[0], answers.shares[0], self._shift(), top)

    def strongest_rules(self, top: int = 10) -> list[Rule]:
        """Up to `top` rules per class. A vote is the log of the class's lift inside the rule."""
        top = whole("top", top, 0, MOST_RULES)
        with self._lock:
            if not self.classes:
                return []
            job, vote = self._learner.core.job, self._learner.rectangles
            counts = vote.table[: job.n_live, : len(self.classes)]
            counts = counts / vote.count_gains[: job.n_live, None]
            index, wording = job.indexes[job.live].copy(), self._wording(None)
            labels, order, slots = self._labels, self._order, list(self._text_columns.values())
            cells, classes = recent_rows(self._learner, RECENT_ROWS if slots else 0)
            cells = np.ascontiguousarray(cells[:, slots])
            texts = self._columns.texts(cells)
        words, word_counts = _count_words(cells, classes, texts, len(labels))
        # The first rectangle is the whole space.
        usable = np.flatnonzero(~wording.anecdotes(index)[1 : len(counts)]) + 1

        def text_of(k: int) -> str:
            if k < len(usable):
                return wording.rectangle(index, int(usable[k]))
            column, word = words[k - len(usable)]
            return wording.word(slots[column], word)

        priors = (counts[0] + 1) / (counts[0] + 1).sum()
        counts = np.vstack([counts[usable], word_counts])
        return _strongest(counts, priors, text_of, labels, order, top)

    def feature_importances(self) -> dict[Name, float]:
        """Each feature's share of what is lost when it is shuffled among recent rows."""
        losses = importances(self) if self.classes else {}
        whole_loss = sum(losses.values()) or 1
        return {
            name: losses[name] / whole_loss for name in sorted(losses, key=lambda n: -losses[n])
        }

    @classmethod
    def warm_up(cls) -> None:
        super().warm_up()
        model = cls()  # type: ignore[call-arg]
        dated = [{"a": day % 2, "t": f"2024-01-{day:02}"} for day in range(1, 29)]
        model.learn_many(dated, [0, 1] * 14)  # a date brings derived columns
        model.explain_one({"a": 0})

    def _held_features(self) -> NDArray[np.bool_]:
        """Also of the rows that are known only by their bins, and of those that wait."""
        ring, n = self._learner.core.ring, len(self._columns.slots)
        slots = last_rows(ring, len(ring.classes)) % len(ring.classes)
        in_ring = (ring.bins[slots[ring.weights[slots] > 0], :n] != MISSING).any(axis=0)
        *_, waiting = self._held_cells()
        return np.asarray(in_ring | are_present(waiting[:, :n]).any(axis=0))

    def _wording(self, row: U8 | None) -> Wording:
        core = self._learner.core
        return Wording(core.bins, core.ring, self._columns, row, core.pairs, self._phrase)

    def _phrase(self, name: Name) -> str:
        said = phrase(name) if self._is_added(name) else None
        return _printable(said) or feature_name(name)

    def _fact(self, name: Name, value: Any) -> tuple[int, str | None]:
        """A column, and what it says of an event if it comes from the history."""
        said = sentence(name, value) if self._is_added(name) else None
        return self._columns.slots[name], _printable(said)


def _printable(text: str | None) -> str | None:
    return text if text is None or text.isprintable() else repr(text)


def _count_words(
    cells: F64x2, classes: U16, texts: dict[int, str], n_classes: int
) -> tuple[list[tuple[int, str]], F32x2]:
    """The frequent words in these cells, each with its column, and their rows in each class."""
    holders = defaultdict(list)
    rows, columns = np.nonzero(are_categories(cells))
    codes = cells.view(np.int64)[rows, columns].tolist()
    for label, column, code in zip(classes[rows].tolist(), columns.tolist(), codes, strict=True):
        for word in dict.fromkeys(_WORD.findall(texts.get(code, "").lower())):
            holders[column, word].append(label)
    words = [word for word, labels in holders.items() if len(labels) >= LEAST_WORD_ROWS]
    counts = [np.bincount(holders[word], minlength=n_classes) for word in words]
    return words, np.array(counts, np.float32).reshape(-1, n_classes)


def _strongest(
    counts: F32x2,
    priors: F32,
    text_of: Callable[[int], str],
    labels: list[Label],
    order: list[int],
    top: int,
) -> list[Rule]:
    """For each class, the rules that hold many of its recent rows and few others."""
    sizes = counts.sum(axis=1) + PRIOR_ROWS
    worded: dict[int, tuple[str, dict[Label, float]]] = {}
    rules = []
    for c, own in zip(order, counts.T[order], strict=True):
        rates = (own + PRIOR_ROWS * priors[c]) / sizes
        lifts = np.log(rates / priors[c])
        strengths = np.sqrt(own) * rates * lifts
        strong = np.flatnonzero(strengths > 0)
        found: dict[str, Rule] = {}
        for k in strong[np.argsort(-strengths[strong], kind="stable")[: CANDIDATES * top]].tolist():
            if k not in worded:
                worded[k] = text_of(k), class_counts(labels, counts[k])
            text, held = worded[k]
            if text not in found:
                held = held | {labels[c]: float(own[k])}
                found[text] = Rule(text, labels[c], held, float(lifts[k]))
            if len(found) == top:
                break
        rules += sorted(found.values(), key=lambda rule: -rule.vote)
    return rules
