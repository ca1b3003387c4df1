"""What a learner can say of itself: the votes behind one answer, its best rules and features."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sdstream.explain.explanation import Explanation, Rule
from sdstream.explain.wording import Wording
from sdstream.inputs.columns import Columns
from sdstream.inputs.rows import Label
from sdstream.native.state import F64, I64, U16, F64x2, U64x2
from sdstream.rectangles.index import EXTRA_LINES
from sdstream.rectangles.ring import last_rows
from sdstream.sd import layout
from sdstream.sd.answers import Learner, Rows, predict
from sdstream.sd.ballot import N_SCORES, SCORES
from sdstream.sd.texts import NO_TEXTS
from sdstream.sd.votes.neighbours import Neighbours
from sdstream.sd.votes.rectangles import COUNT_FLOOR

MOST_SHUFFLED = 64  # features whose importance is measured; the others' is taken as zero


def explain(
    model: Learner, columns: Columns, classes: Sequence[Label], proba: F64, shift: F64, top: int
) -> Explanation:
    """Of the row that was read last. `shift` is what balancing added to each class's score."""
    reading, n = model.reading, len(classes)
    scores = reading.scores.reshape(N_SCORES + 1, -1)[:, :n].astype(np.float64)
    best = int(proba.argmax())
    if n == 1:
        return Explanation(classes[best], 1.0, None, 0.0, [], {})
    final = scores[-1] + shift
    rival = int(np.where(np.arange(n) == best, -np.inf, final).argmax())
    leads = model.mix.weights[:N_SCORES] * (scores[:-1, best] - scores[:-1, rival])

    slots = reading.cover.ids[: reading.cover.size].astype(np.int64)
    counts, recent, settled = model.rectangles.votes_of(slots, len(classes))
    # The count vote is a log of summed counts. Each rectangle's part of that lead is its part of
    # the difference between the two sums.
    shares = counts.sum(axis=0) / (counts.sum() + 1e-30) + COUNT_FLOOR / n
    gap = shares[best] - shares[rival]
    slope = np.log(shares[best] / shares[rival]) / gap if abs(gap) > 1e-9 else 1 / shares[best]
    weights = model.mix.weights
    per_class = weights[SCORES.index("counts")] * slope * counts / (counts.sum() + 1e-30)
    per_class += (
        weights[SCORES.index("recent")] * recent + weights[SCORES.index("settled")] * settled
    )
    votes = per_class[:, best] - per_class[:, rival]

    # Growth makes many near copies, each with a small vote. Those that test the same features
    # and vote the same way are one rule, worded as the one that the counts best bear out.
    index = model.core.job.indexes[model.core.job.live]
    tested, alike = _tested(model, index, slots), dict[tuple[bytes, bool], list[int]]()
    for k in np.argsort(-abs(votes), kind="stable").tolist():
        alike.setdefault((tested[k].tobytes(), votes[k] > 0), []).append(k)
    chosen = sorted(alike.values(), key=lambda ks: -abs(votes[ks].sum()))[:top]
    chosen.sort(key=lambda ks: -votes[ks].sum())
    wording, rules = (
        Wording(model.core.bins, model.core.ring, columns, reading.row[0], model.core.pairs),
        [],
    )
    for ks in chosen:
        held = counts[ks] / model.rectangles.count_gains[slots[ks], None]
        favoured = held[:, best if votes[ks[0]] > 0 else rival]
        slot = slots[ks[np.argmax(favoured * (favoured / (held.sum(axis=1) + 1)) ** 2)]]
        text = wording.rectangle(index, slot)
        rules.append(
            Rule(
                text, classes[best], _counts(model, classes, slot), float(votes[ks].sum()), len(ks)
            )
        )

    score = float(final[best] - final[rival])
    rest = {
        "nearby rows": float(leads[: len(Neighbours.first_weights)].sum()),
        "the linear vote": float(leads[SCORES.index("linear")]),
        "single values and words": float(leads[SCORES.index("sparse")]),
        "the classes' base rates": float(model.mix.offsets[best] - model.mix.offsets[rival]),
        "balancing the classes": float(shift[best] - shift[rival]),
    }
    others = score - sum(rest.values()) - sum(rule.vote for rule in rules)
    n_others = len(slots) - sum(map(len, chosen))
    rest = {f"{n_others} other rectangles": others} | {k: v for k, v in rest.items() if v}
    return Explanation(classes[best], float(proba[best]), classes[rival], score, rules, rest)


def strongest_rules(
    model: Learner, columns: Columns, classes: Sequence[Label], top: int
) -> list[Rule]:
    """For each class, the rectangles that hold many of its recent rows and few others."""
    slots = np.arange(model.core.job.n_live)
    counts = (
        model.rectangles.votes_of(slots, len(classes))[0]
        / model.rectangles.count_gains[slots, None]
    )
    priors = (counts[0] + 1) / (counts[0] + 1).sum()
    rates = (counts + 4 * priors) / (counts.sum(axis=1, keepdims=True) + 4)
    lifts = np.log(rates / priors)
    strengths = np.sqrt(counts) * rates * lifts
    wording = Wording(model.core.bins, model.core.ring, columns, None, model.core.pairs)
    index, rules = model.core.job.indexes[model.core.job.live], list[Rule]()
    for c in range(len(classes)):
        found: dict[str, Rule] = {}
        for slot in np.argsort(-strengths[:, c], kind="stable")[: 8 * top].tolist():
            if strengths[slot, c] <= 0 or len(found) == top:
                break
            text = wording.rectangle(index, slot)
            rule = Rule(text, classes[c], _counts(model, classes, slot), float(lifts[slot, c]))
            found.setdefault(text, rule)
        rules += sorted(found.values(), key=lambda rule: -rule.vote)
    return rules


def importances(model: Learner, width: int) -> F64:
    """Each column's share of the accuracy (by Brier score) lost when it is shuffled."""
    relevance = layout.relevance(model)
    for side in range(2):
        np.add.at(relevance, model.core.pairs[:, side], relevance[width:])
    features = np.argsort(-relevance[:width], kind="stable")[:MOST_SHUFFLED]
    cells, classes = recent_rows(model, max(16_384 // max(len(features), 1), 512))
    reading, truth = layout.make_reading(model), np.eye(model.core.n_classes)[classes]
    reading.margin = 0  # these rows would be their own nearest neighbours

    def loss(rows: F64x2) -> float:
        batch = Rows(cells=rows, out=np.empty(truth.shape), texts=NO_TEXTS)
        predict(model.address, reading.address, batch.address)
        return float(np.square(batch.out - truth).sum())

    base, losses = loss(cells), np.zeros(width)
    order = np.random.default_rng(0).permutation(len(cells))
    for f in features.tolist():
        column = cells[:, f].copy()
        cells[:, f] = column[order]
        losses[f], cells[:, f] = max(loss(cells) - base, 0), column
    return losses / (losses.sum() or 1)


def recent_rows(model: Learner, most: int) -> tuple[F64x2, U16]:
    """The cells and classes of the latest rows, oldest first."""
    ring = model.core.ring
    rows = last_rows(ring, len(ring.cells), ring.rows - ring.oldest, most)
    cells = ring.cells[rows % len(ring.cells), : ring.cells.shape[1] - len(model.core.pairs)]
    return np.ascontiguousarray(cells), ring.classes[rows % len(ring.classes)]


def _counts(model: Learner, classes: Sequence[Label], slot: int) -> dict[Label, float]:
    counts = model.rectangles.table[slot, : len(classes)] / model.rectangles.count_gains[slot]
    return dict(zip(classes, counts.tolist(), strict=True))


def _tested(model: Learner, index: U64x2, slots: I64) -> NDArray[np.bool_]:
    """For each of these rectangles and each feature, whether it rejects some bin."""
    tested = np.bitwise_or.reduceat(index[:-EXTRA_LINES], model.core.bins.first[:-1])
    return (tested[:, slots // 64] >> (slots % 64).astype(np.uint64) & 1).T.astype(np.bool_)
