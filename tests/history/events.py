"""Small streams of events."""

import random

from sdstream.history.batches import as_rows
from sdstream.inputs.batches import read_batch, read_labels
from sdstream.inputs.examples import read_examples
from sdstream.inputs.rows import read_row

DAY = 86_400.0
START = 20_000 * DAY


def stream(n, seed=0, classes=(False, True), numbers=("amount",), cards=40, disorder=0.0):
    """Rows an hour or so apart, some with a field missing, and labels that depend on the shop."""
    rng, rows, labels = random.Random(seed), [], []
    for i in range(n):
        shop = rng.randrange(9)
        row = {"card": rng.randrange(cards), "shop": f"shop-{shop}"}
        row |= {name: round(rng.lognormvariate(3, 1), 2) for name in numbers}
        row = {name: value for name, value in row.items() if rng.random() > 0.05}
        rows.append(read_row(row | {"time": START + 3_600 * (i + rng.uniform(-disorder, 0.9))}))
        labels.append(rng.choice(classes) if rng.random() < 0.4 else classes[shop % len(classes)])
    return rows, labels


def observe(history, *rows):
    return as_rows(history.observe(read_batch(list(rows))))


def read(history, row):
    return history.read([read_row(row)])[0]


def hear(history, event, label, replaced=None):
    before = None if replaced is None else read_labels([replaced], 1)
    history.hear([event], read_labels([label], 1), before)


def backfill(history, rows, labels):
    return as_rows(history.backfill(read_examples(rows, labels)).batch)
