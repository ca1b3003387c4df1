"""One model from several that were grown apart."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from sdstream.errors import InputError, LimitError
from sdstream.estimator.base import Estimator
from sdstream.inputs.rows import MAX_FEATURES, check_classes
from sdstream.native.state import I64
from sdstream.rectangles.recut import RING_BYTES
from sdstream.sd.answers import Rows
from sdstream.sd.classifier import SDClassifier
from sdstream.sd.runs import Held, HeldRow, Runs
from sdstream.sd.sizes import SIZES
from sdstream.sd.texts import Texts

_CHUNK_CELLS = 1 << 20


def merge(models: Iterable[Estimator]) -> SDClassifier:
    """An `SDClassifier` of ordinary size that knows what these know, and goes on learning.

    Features and classes are matched by name. The result takes the first model's seed and
    `background`, and counts the rows of all; the models themselves are left as they are.

    Each model remembers its latest rows, and the new one is grown on those, interleaved. So the
    cost does not grow with the rows that the models have seen.

    >>> shards = [SDClassifier(seed=seed) for seed in range(2)]
    >>> shards[0].learn_many([{"x": 1}, {"x": 2}] * 50, ["low", "middle"] * 50)
    >>> shards[1].learn_many([{"x": 2}, {"x": 3}] * 50, ["middle", "high"] * 50)
    >>> merge(shards).predict_many([{"x": 1}, {"x": 3}]).tolist()
    ['low', 'high']
    """
    if not isinstance(models, Iterable):
        raise InputError("merge takes a list of models")
    shards = _checked(list(models))
    with ExitStack() as locks:
        for shard in shards:
            locks.enter_context(shard._lock)
        return _merged(shards)


def _merged(shards: list[SDClassifier]) -> SDClassifier:
    merged = SDClassifier(**shards[0].settings)
    if merged.history is not None:
        merged.history.merge([shard.history for shard in shards if shard.history is not None])
    shards = [shard for shard in shards if shard.classes]
    if not shards:
        return merged
    names = list(dict.fromkeys(name for shard in shards for name in shard.features))
    if len(names) > MAX_FEATURES:
        raise LimitError(f"the models have {len(names):,} features; the limit is {MAX_FEATURES:,}")
    labels = list(dict.fromkeys(label for shard in shards for label in shard._labels))
    check_classes(labels)

    columns = merged._columns
    columns.adopt(names)
    for shard in shards:
        columns.words |= shard._columns.words
        columns.dates |= shard._columns.dates
        columns.units = shard._columns.units | columns.units
    for label in labels:
        merged._meet({}, label)

    owners, rows = _interleaved(shards, len(names))
    step = _CHUNK_CELLS // (len(names) + 1)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        merged._run(told := _gather(merged, shards, owners[part], rows[part]))
        if merged.balanced:
            merged._totals += np.bincount(told.classes, told.weights, len(labels))
    for shard in shards:
        merged._held.add(*_queued(merged, shard))
    merged._weights.join([(shard._weights, shard.rows_learned) for shard in shards])
    merged.rows_learned = sum(shard.rows_learned for shard in shards)
    return merged


def _checked(models: list[Any]) -> list[SDClassifier]:
    if not models:
        raise InputError("there are no models to merge")
    for model in models:
        if not isinstance(model, SDClassifier):
            raise InputError(f"only SDClassifier can be merged, not {type(model).__name__}")
    for setting in "size", "balanced", "categorical", "entities", "time", "label_delay":
        values = [getattr(model, setting) for model in models]
        for value in values:
            if set(value) != set(values[0]) if isinstance(value, list) else value != values[0]:
                raise InputError(
                    f"models with {setting}={values[0]!r} and {value!r} cannot be merged"
                )
    return models


def _interleaved(shards: list[SDClassifier], width: int) -> tuple[I64, I64]:
    """Which shard and row come at each step. Shards give rows in proportion to all they saw."""
    most = 4 * min(SIZES[shards[0].size].ring, RING_BYTES // (width + 1))
    seen = np.array([shard.rows_learned for shard in shards])
    rings = [shard._learner.core.ring for shard in shards]
    counts = np.minimum(
        [ring.rows - ring.oldest for ring in rings], np.ceil(seen / seen.sum() * most)
    )
    spans = [
        np.arange(ring.rows - int(n), ring.rows) for ring, n in zip(rings, counts, strict=True)
    ]
    order = np.argsort(np.concatenate([np.linspace(0, 1, len(s)) for s in spans]), kind="stable")
    owners = np.repeat(np.arange(len(shards)), counts.astype(int))
    is_kept = [
        ring.weights[s % len(ring.classes)] > 0 for ring, s in zip(rings, spans, strict=True)
    ]
    order = order[np.concatenate(is_kept)[order]]
    return owners[order], np.concatenate(spans)[order]


def _gather(merged: SDClassifier, shards: list[SDClassifier], owners: I64, rows: I64) -> Rows:
    cells = np.full((len(rows), merged._columns.width), np.nan)
    classes, weights = np.empty(len(rows), np.int32), np.empty(len(rows))
    terms = []
    for k, shard in enumerate(shards):
        core, mine = shard._learner.core, np.flatnonzero(owners == k)
        ring, bins = core.ring, core.bins
        counts, keys, values = shard._learner.sparse.terms_of(core, rows[mine])
        terms.append((np.repeat(mine, counts), keys, values))
        slots, width = rows[mine] % len(ring.classes), len(shard.features)
        # Older rows are known only by their bins, whose typical values stand in for them.
        held = bins.middles[bins.first[:width] + ring.bins[slots, :width]]
        is_exact = rows[mine] >= ring.rows - len(ring.cells)
        held[is_exact] = ring.cells[rows[mine][is_exact] % len(ring.cells), :width]
        columns = np.array([merged._columns.slots[name] for name in shard.features], np.intp)
        cells[np.ix_(mine, columns)] = held
        classes[mine] = np.array([merged._numbers[c] for c in shard._labels])[ring.classes[slots]]
        weights[mine] = ring.weights[slots]
    # Text is not kept, so the rows bring the terms that it gave.
    places, keys, values = map(np.concatenate, zip(*terms, strict=True))
    order = np.argsort(places, kind="stable")
    starts = places[order].searchsorted(np.arange(len(rows) + 1))
    texts = Texts(starts=starts, keys=keys[order], values=values[order])
    return Rows(cells=cells, classes=classes, weights=weights, texts=texts, is_released=1)


def _queued(merged: SDClassifier, shard: SDClassifier) -> list[HeldRow]:
    """A shard's rows that wait to be mixed in, by the merged model's columns and classes."""
    slots, held = shard._columns.slots, Held(Runs())
    held.add(*shard._held.rows)
    held.move_columns(np.array([slots.get(name, -1) for name in merged.features], np.int32))
    return [row._replace(label=merged._numbers[shard._labels[row.label]]) for row in held.rows]
