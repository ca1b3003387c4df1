"""The collection of rectangles, and the rounds in which it is renewed.

A job runs during each round and is installed at its end. Its plan follows from what is saved, so a
loaded model simply posts it again.
"""

import math
from dataclasses import dataclass

import numpy as np

from sdstream.inputs.batches import Floats
from sdstream.kleinberg import plan
from sdstream.kleinberg.admit import PLANES, Job, work
from sdstream.kleinberg.discriminant import VACANT, make_discriminant, make_sums
from sdstream.kleinberg.learner import COMPARE, COUNT, KEEP, SHARPEN, Learner, observe
from sdstream.native.floats import padded
from sdstream.native.state import F64, I32, I64, I32x2, aligned, enlarged
from sdstream.rectangles import workers
from sdstream.rectangles.bins import bin_rows, binned_rows, blank_bins
from sdstream.rectangles.grow import make_sketch
from sdstream.rectangles.handover import IDLE, POSTED
from sdstream.rectangles.index import BLOCK, make_cover, make_index
from sdstream.rectangles.recut import move_cells, recut
from sdstream.rectangles.ring import Ring
from sdstream.rectangles.sample import make_sample

FAINTEST = 1e-3  # the least enrichment that may be asked for
RING_ROWS = 16_384
RATE_ROWS = 1_024  # a class rate follows about this many of the class's latest rows
LONGEST_ROUND = 256
PACE = 0.5  # new rectangles per row; four times as many until the collection is nearly full
RECENT_ODDS = 0.5  # that a job looks only at each class's latest rows
SWEEP = 128  # rectangles per pair that `fit` finds on one sample
RECUT_ROWS = 4_096
CLEAR_LEAD = 0.01  # in accuracy, for which the paper's mean is given up
PRIOR_FADE = 0.9999  # per row

_NO_ROWS = np.empty((0, 0))


@dataclass(frozen=True)
class Recipe:
    n_rectangles: int
    enrichment: float | None
    depth: int
    tries: int
    combine: str | None
    is_type_u: bool
    background: bool


class Collection:
    def __init__(self, recipe: Recipe, key: int) -> None:
        self.recipe, self.key = recipe, key
        n, bins = recipe.n_rectangles, blank_bins(0)
        self.learner = Learner(
            bins=bins,
            index=make_index(bins, np.zeros((0, 0), np.uint64), padded(n, BLOCK), 0),
            ring=Ring(bins=binned_rows(0, 0)),
            pairs=np.full((n, 2), VACANT, np.int32),
            hits=np.zeros((n, 2)),
            sums=make_sums(n),
            sharpness=1.0,
        )
        self.job = Job(status=np.zeros(1, np.int64), ring=self.learner.ring, sums=make_sums(n))
        self.job.units = np.zeros(2)
        self.job.depth, self.job.tries = recipe.depth, recipe.tries
        self.rates = np.zeros((n, 2))  # as of the last install
        self.born = np.zeros(n, np.int64)  # each slot's rectangle, by serial number from 1
        self.visits = np.zeros((0, 0), np.int64)  # the last job that looked at each pair
        self._classes: list[int] = []  # those of the posted job
        self.n_jobs = self.round_start = self.round_end = 0
        self.next_recut = 1

    @property
    def n_live(self) -> int:
        return int(np.count_nonzero(self.learner.pairs[:, 0] != VACANT))

    @property
    def _per_pair(self) -> float:
        return self.recipe.n_rectangles / max(math.comb(len(self.visits), 2), 1)

    @property
    def quota(self) -> int:
        """The most rectangles that a pair of classes should have."""
        return math.ceil(self._per_pair)

    @property
    def enrichment(self) -> float:
        """By Theorem 1 the variance of Y goes as 1 / (d² t), so more rectangles may be fainter.

        So they may with more rows, which tell a faint difference from chance.
        """
        plenty = min(self.quota, 1 + self.round_start // 3)
        return self.recipe.enrichment or min(max(1.5 / math.sqrt(plenty), 0.05), 0.15)

    def next_round(self, n_classes: int, kept: I32 | None = None) -> None:
        """End this round and start the next. With `kept`, recut in between."""
        known = len(self.learner.priors)
        if known:
            self.end_round()
        if kept is not None:
            self.lay_out(kept)
        if kept is not None or n_classes != known:
            self.make_room(n_classes)
        self.start_round()

    def lay_out(self, kept: I32) -> None:
        """Choose bins afresh. `kept` is the old column that each continues, or -1."""
        model = self.learner
        if model.ring.rows >= self.next_recut:
            self.next_recut = model.ring.rows + min(model.ring.rows, RECUT_ROWS)
        n_used, n_slots = int(np.count_nonzero(self.born)), 64 * model.index.shape[1]
        move_cells(model.ring, kept, self.next_recut)
        new = recut(
            model.ring,
            model.bins,
            model.index,
            kept,
            n_live=n_used,
            n_slots=n_slots,
            most_rows=RING_ROWS,
            wanted=self.next_recut,
        )
        model.bins, model.index = new.bins, new.index

    def make_room(self, n_classes: int) -> None:
        """Size all that depends on the bins or the classes."""
        model, job = self.learner, self.job
        model.masses = enlarged(model.masses, (n_classes,))
        model.priors = enlarged(model.priors, (n_classes,))
        self.visits = enlarged(self.visits, (n_classes, n_classes))
        model.scores, model.other_scores, model.p = np.zeros((3, n_classes))
        width, n_slots = len(model.bins.numbers), 64 * model.index.shape[1]
        model.row = binned_rows(1, width)
        model.cover, job.cover = make_cover(n_slots, width), make_cover(n_slots, width)
        size = plan.SAMPLE + BLOCK  # a class's last vector may reach past the sample
        job.bins, job.sample = model.bins, make_sample(size, model.bins, n_classes)
        job.sketch = make_sketch(size, width)
        job.needs, job.levels = aligned(size, np.float32), aligned(size, np.uint8)
        job.planes = aligned((2, PLANES + 1, size // 64), np.uint64)
        job.new = aligned(model.index.shape, np.uint64)
        model.discriminant = make_discriminant(model.pairs, self.rates, self.recipe.is_type_u)

    def start_round(self) -> None:
        rows = self.round_start = self.learner.ring.rows
        self.round_end = rows + max(min(LONGEST_ROUND, 1 + rows // 16, self.next_recut - rows), 1)
        self.post_round()

    def post_round(self) -> None:
        ring, n = self.learner.ring, self.recipe.n_rectangles
        # The round's rows will overwrite the oldest while the job runs.
        ring.oldest = max(ring.oldest, self.round_end - len(ring.classes))
        pace = PACE if self.n_live >= 0.9 * n else 4 * PACE
        budget = int(pace * (self.round_end - self.round_start)) + 1
        # A full pair is renewed by an eighth at a time, and no job replaces more than that in all.
        self._post(math.ceil(self.quota / 8), n, min(budget, math.ceil(n / 8)), RECENT_ODDS)
        if self.recipe.background and workers.n_threads() and not self.job.has_worker:
            workers.pool.call(work, self.job)

    def end_round(self) -> None:
        self._install()
        model = self.learner
        model.priors *= PRIOR_FADE ** (model.ring.rows - self.round_start)
        fade = RATE_ROWS / np.maximum(model.masses, RATE_ROWS)
        model.masses *= fade
        model.hits *= fade[model.pairs]
        self._refresh()

    def fit(self, cells: Floats, classes: I32, weights: F64) -> None:
        """Build the whole collection from a table. The class rates end as the table's own."""
        model, n_classes = self.learner, int(classes.max()) + 1
        order = np.random.default_rng(self.key).permutation(len(cells))
        cells, classes, weights = cells[order], classes[order], weights[order]
        self.round_start, self.next_recut = len(cells), len(cells) + 1
        self.lay_out(np.full(cells.shape[1], -1, np.int32))
        self.make_room(n_classes)
        # The ring holds only the last rows, which a class must be among to get rectangles.
        order = plan.rare_classes_last(classes, len(model.ring.classes))
        observe(model.address, cells[order], classes[order], weights[order], _NO_ROWS, KEEP)
        self.lay_out(np.arange(cells.shape[1], dtype=np.int32))
        self.make_room(n_classes)
        # The ring was filled before there were bins.
        ring = model.ring
        ring.oldest = max(len(cells) - len(ring.classes), 0)
        exact = binned_rows(len(cells) - ring.oldest, cells.shape[1])
        bin_rows(model.bins.address, cells[order[ring.oldest :]], exact)
        held = np.arange(ring.oldest, len(cells))
        ring.bins[held % len(ring.classes)] = exact[: len(held)]

        # A sweep visits every pair. The last few refill what exact rates showed to be too faint.
        for _ in range(-(-self.quota // SWEEP) + 3):
            start = self.n_jobs
            while (vacant := len(self.born) - self.n_live) and self._has_unvisited(start):
                self._post(0, SWEEP, vacant, 0.0)
                self._install()
                self._refresh()
            if self.n_jobs > start:
                model.hits[:], model.masses[:] = 0, 0
                observe(model.address, cells, classes, weights, _NO_ROWS, COUNT)
                self._refresh()
        for what in COMPARE, SHARPEN:
            observe(model.address, cells, classes, weights, _NO_ROWS, what)
            self._refresh()
        self.start_round()

    def _has_unvisited(self, since: int) -> bool:
        present = np.unique(self._held()[1])
        return bool(np.triu(self.visits[np.ix_(present, present)] <= since, 1).any())

    def _held(self) -> tuple[I64, I32]:
        """The rows that a job may use, and their classes."""
        ring = self.learner.ring
        rows = np.arange(ring.oldest, self.round_start)
        return rows, ring.classes[rows & (len(ring.classes) - 1)]

    def _post(self, least: int, most: int, budget: int, recent_odds: float) -> None:
        """Post a job for `least` to `most` rectangles per pair, and at most `budget` in all."""
        model, job, rng = self.learner, self.job, np.random.default_rng([self.key, self.n_jobs])
        rows, classes = self._held()
        self._classes = plan.choose_classes(self.visits, np.bincount(classes))
        if not self._classes:
            return
        first = -plan.CLASS_SAMPLE if rng.random() < recent_odds else 0
        drawn = [plan.draw_rows(model.ring, rows[classes == c][first:], rng) for c in self._classes]
        job.sizes = np.array([len(part) for part in drawn], np.int32)
        job.starts = np.cumulative_sum(
            plan.whole_words(job.sizes), dtype=np.int32, include_initial=True
        )
        job.rows = np.zeros(plan.SAMPLE, np.int64)
        for start, part in zip(job.starts, drawn, strict=False):
            job.rows[start : start + len(part)] = part
        job.members = np.full(len(self.visits), -1, np.int32)
        job.members[self._classes] = np.arange(len(drawn))
        # Where there are more pairs than rectangles, the first jobs must not take them all.
        budget = min(budget, math.ceil(self._per_pair * math.comb(len(drawn), 2)))
        job.tasks = plan.share_out(self._classes, model.pairs, self.quota, least, most, budget, rng)
        job.slots = plan.spare_slots(model.pairs, self.born, int(job.tasks[:, 2].sum()))
        staying: I32x2 = model.pairs.copy()
        staying[job.slots] = VACANT
        job.discriminant = make_discriminant(staying, self.rates, self.recipe.is_type_u)
        job.old, job.fresh = model.index, aligned(model.index.shape[1], np.uint64)
        job.rng = rng.integers(2**64, size=1, dtype=np.uint64)
        job.margins = aligned((len(drawn), plan.SAMPLE), np.float32)
        job.norms = np.zeros((len(drawn),) * 2)
        job.found, job.rates = np.zeros_like(job.slots), np.zeros((len(job.slots), 2))
        job.n_new, job.enrichment = 0, self.enrichment
        job.status[0] = POSTED

    def _install(self) -> None:
        model, job = self.learner, self.job
        if job.status[0] == IDLE:
            return
        workers.finish_here(work, job)
        job.status[0] = IDLE
        self.n_jobs += 1
        self.visits[np.ix_(self._classes, self._classes)] = self.n_jobs
        slots, found = job.slots[: job.n_new], job.found[: job.n_new]
        model.index, job.new = job.new, model.index
        model.pairs[slots] = np.array(self._classes)[job.tasks[found, :2]]
        self.rates[slots] = job.rates[: job.n_new]
        model.hits[slots] = self.rates[slots] * model.masses[model.pairs[slots]]
        self.born[slots] = self.born.max() + 1 + np.arange(len(slots))

    def _refresh(self) -> None:
        """Take over the live class rates, and drop the rectangles that are no longer enriched."""
        model = self.learner
        masses = model.masses[model.pairs]
        np.divide(model.hits, masses, out=self.rates, where=masses > 0)
        model.pairs[abs(self.rates[:, 0] - self.rates[:, 1]) < self.enrichment] = VACANT
        model.discriminant = make_discriminant(model.pairs, self.rates, self.recipe.is_type_u)
        combine = self.recipe.combine
        model.by_least = int(combine == "least" if combine else model.least_lead > CLEAR_LEAD)
