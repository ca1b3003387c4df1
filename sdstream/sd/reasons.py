"""One answer taken apart into rectangles, values, words and the other votes."""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import islice

import numpy as np

from sdstream.explain.explanation import Explanation, Rule, class_counts
from sdstream.explain.values import excerpt
from sdstream.explain.wording import Wording
from sdstream.inputs.rows import Label
from sdstream.native.jit import kernel
from sdstream.native.state import F64, I64, U8, U32, opened
from sdstream.rectangles.bins import MISSING
from sdstream.sd.answers import Learner
from sdstream.sd.ballot import SCORES, VOTES
from sdstream.sd.layout import room_of
from sdstream.sd.votes.neighbours import Neighbours, Search, share
from sdstream.sd.votes.rectangles import COUNT_FLOOR, Rectangles
from sdstream.sd.votes.sparse import Sparse

MOST_FACTS = 5  # features named in the summary, and behind the nearby rows
DIGITS = 7  # to which their values are rounded


class Explainer:
    """For the row that the learner has just answered, with its shares.

    `cells`, `letters` and `row` (its values by column) are that row's. `facts` words some columns.
    """

    def __init__(
        self,
        model: Learner,
        labels: list[Label],
        cells: F64,
        letters: U32,
        wording: Callable[[U8], Wording],
        row: dict[int, float | str],
        facts: dict[int, str],
    ) -> None:
        self._model, self._labels, self._letters = model, labels, letters
        self._row, self._facts = row, facts
        reading, pairs = model.reading, model.core.pairs
        self._best, self._rival = reading.best, reading.rival
        self._weights = dict(zip(SCORES, model.mix.weights.tolist(), strict=False))
        # Where a feature is unknown the answer is a mean over stand-ins, and the last was read.
        is_lent = reading.cells[0, : len(cells)].view(np.int64) != cells.view(np.int64)
        self._unknown = np.flatnonzero(is_lent).tolist()
        self._is_lent = np.concatenate([is_lent, is_lent[pairs[:, :2]].any(axis=1)])
        self._wording = wording(np.where(self._is_lent, MISSING, reading.row[0]))

    def explain(self, proba: F64, shares: F64, shift: F64, top: int) -> Explanation:
        """`shift` is what balancing added to each class's score."""
        model, best, rival = self._model, self._best, self._rival
        scores = model.reading.scores.reshape(len(SCORES) + 1, -1).astype(np.float64)
        *gaps, lead = (scores[:, best] - scores[:, rival]).tolist()
        leads = {name: self._weights[name] * gap for name, gap in zip(SCORES, gaps, strict=True)}

        slots = model.reading.cover.ids[: model.reading.cover.size].astype(np.int64)
        votes, tested = self._rectangle_votes(slots), self._tested(slots)
        lent = set(np.flatnonzero(self._is_lent).tolist())
        is_known = np.array(list(map(lent.isdisjoint, tested)), np.bool_)
        # Growth makes many near copies, each with a small vote. Those that test the same features
        # and vote the same way are one rule.
        alike = defaultdict(list)
        for k in np.flatnonzero(is_known).tolist():
            alike[tested[k], votes[k] > 0].append(k)
        found: list[tuple[float, list[int] | str]]
        found = [(float(votes[ks].sum()), ks) for ks in alike.values()]
        found += [(vote, text) for text, vote in self._term_votes().items() if vote]
        chosen = sorted(found, key=lambda item: -abs(item[0]))[:top]
        rules = [
            Rule(what, self._labels[best], {}, vote, 0)
            if isinstance(what, str)
            else self._rule(slots[what], vote)
            for vote, what in sorted(chosen, key=lambda item: -item[0])
        ]

        of_terms = sum(rule.vote for rule in rules if not rule.rectangles)
        rest = {
            "nearby rows": sum(leads[name] for name in Neighbours.first_weights),
            "the linear vote": leads["linear"],
            "other values and words": leads["sparse"] - of_terms,
            "the classes' base rates": float(model.mix.offsets[best] - model.mix.offsets[rival]),
            "balancing the classes": float(shift[best] - shift[rival]),
        }
        score = lead + rest["balancing the classes"]
        others = score - math.fsum([*rest.values(), *(rule.vote for rule in rules)])
        if self._unknown:
            names = ", ".join(map(self._wording.name, self._unknown))
            of_known = float(votes[is_known].sum()) - sum(rule.vote for rule in rules) + of_terms
            rest[f"the usual values of what is unknown ({names})"] = others - of_known
            others = of_known
        n_others = int(is_known.sum()) - sum(rule.rectangles for rule in rules)
        return Explanation(
            self._labels[best],
            float(proba[best]),
            self._labels[rival],
            score,
            rules,
            {f"{n_others} other rectangles": others} | {k: v for k, v in rest.items() if v},
            features=self._heaviest(shares),
            nearby=self._heaviest(self._nearby_shares()),
        )

    def _rectangle_votes(self, slots: I64) -> F64:
        """Each covering rectangle's part of the lead."""
        best, rival, n = self._best, self._rival, len(self._labels)
        counts, recent, settled = self._model.rectangles.votes_of(slots, n)
        # The count vote is a log of summed counts. Each rectangle's part of that lead is its part
        # of the difference between the two sums.
        counts /= counts.sum() + np.finfo(np.float32).tiny
        ours, theirs = counts[:, [best, rival]].sum(axis=0) + COUNT_FLOOR / n
        slope = 1 / ours if math.isclose(ours, theirs) else np.log(ours / theirs) / (ours - theirs)
        parts = {"counts": slope * counts, "recent": recent, "settled": settled}
        votes = [self._weights[name] * (v[:, best] - v[:, rival]) for name, v in parts.items()]
        return np.asarray(np.sum(votes, axis=0))

    def _tested(self, slots: I64) -> list[frozenset[int]]:
        """The columns that each of these rectangles tests, as listed for the shares."""
        room = room_of(self._model.reading, Rectangles)
        lists = zip(room.tested[slots].tolist(), room.n_tested[slots].tolist(), strict=True)
        return [frozenset(columns[:n]) for columns, n in lists]

    def _rule(self, slots: I64, vote: float) -> Rule:
        """Rectangles that are alike, worded as the one that the counts best bear out."""
        job, rectangles, labels = self._model.core.job, self._model.rectangles, self._labels
        counts = rectangles.table[slots, : len(labels)] / rectangles.count_gains[slots, None]
        favoured = counts[:, self._best if vote > 0 else self._rival]
        k = np.argmax(favoured * (favoured / (counts.sum(axis=1) + 1)) ** 2)
        text = self._wording.rectangle(job.indexes[job.live], slots[k])
        return Rule(text, labels[self._best], class_counts(labels, counts[k]), vote, len(slots))

    def _term_votes(self) -> dict[str, float]:
        """The sparse vote's categories, pairs of values and words. Pieces count as their word."""
        model, votes = self._model, defaultdict[str, float](float)
        room = room_of(model.reading, Sparse)
        origins, leads = model.sparse.leads(room, self._best, self._rival)
        for (f, other, begin, end), lead in zip(origins.tolist(), leads.tolist(), strict=True):
            columns = [f] if other < 0 else [f, other]
            if self._is_lent[columns].any():
                continue
            if end > begin:
                words = self._letters[begin:end].tobytes().decode("utf-32-le")
                text = self._wording.word(f, words)
            else:
                text = " and ".join(map(self._test, columns))
            votes[text] += self._weights["sparse"] * lead
        return votes

    def _nearby_shares(self) -> F64:
        model, place = self._model, VOTES.index(Neighbours)
        model.reading.shares[:] = 0
        _share_neighbours(model.address, place, SCORES.index(next(iter(Neighbours.first_weights))))
        return np.where(self._is_lent, 0, model.reading.shares.astype(np.float64))

    def _heaviest(self, shares: F64) -> dict[str, float]:
        order = np.argsort(-abs(shares), kind="stable").tolist()
        return {self._fact(f): float(shares[f]) for f in islice(order, MOST_FACTS) if shares[f]}

    def _test(self, f: int) -> str:
        """A condition that this row's value in a column meets."""
        if isinstance(value := self._row.get(f), str) and f not in self._facts:
            return f"{self._wording.name(f)} in {{{excerpt(value)}}}"
        return self._fact(f, is_exact=True)

    def _fact(self, f: int, is_exact: bool = False) -> str:
        """What the row holds in a column."""
        name, value = self._wording.name(f), self._row.get(f, self._model.reading.cells[0, f])
        if f in self._facts:
            return self._facts[f]
        if isinstance(value, str):
            return f"{name} = {excerpt(value)}"
        if value != value:
            return f"{name} is missing"
        if not is_exact and abs(value) < 10**DIGITS:
            value = float(f"{value:.{DIGITS}g}")
        return f"{name} = {self._wording.value(f, value)}"


@kernel
def _share_neighbours(address: int, place: int, row: int) -> None:
    model = opened(Learner, address)
    vote, room = model.core.votes[place], model.reading.rooms[place]
    share(opened(Neighbours, vote), opened(Search, room), model.core, model.reading, row)
