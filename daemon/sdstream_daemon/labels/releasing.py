"""Turns stored events into entries of the log for the model to learn."""

from collections.abc import Collection, Sequence

import numpy as np

from sdstream.inputs.examples import Examples, Votes
from sdstream_daemon.labels import events
from sdstream_daemon.labels.ledger import Labelled, Ledger, stacked
from sdstream_daemon.labels.tables import Taught
from sdstream_daemon.storage.entries import Learn, Served
from sdstream_daemon.storage.store import select


def log_rows(ledger: Ledger, keys: Sequence[int], in_turn: Collection[int] = ()) -> int:
    """Log these held rows in this order, each with its last label. Returns how many they are."""
    if not keys:
        return 0
    query = """SELECT key, x, proba, votes, shown, outcome, code, state
        FROM labels CROSS JOIN events USING (key) WHERE key"""
    found = {row[0]: row for row in select(ledger.db, query, keys)}
    _, rows, proba, votes, times, *stored = zip(*(found[key] for key in keys), strict=True)
    labelled = dict(zip(keys, map(Labelled.read, *stored), strict=True))
    undone, position = ledger.record.undone, ledger.tx.position + 1
    codes, weights, replaced = [], [], []
    for key, (outcome, _, _) in labelled.items():
        label = outcome.labels(undone)[-1]
        codes.append(label.code)
        weights.append(label.weight)
        replaced.append(outcome.to_take_back(undone))
        outcome.taught.append(Taught(position, label.code, label.weight, key in in_turn))
    examples = Examples(
        events.read_rows(rows),
        events.coded(ledger, codes),
        None if set(weights) == {1} else np.array(weights, np.float64),
        _votes(votes),
        events.coded(ledger, replaced) if max(replaced) >= 0 else None,
        observed=True,
    )
    # NaN stands for a class that was not known, and `fmax` turns it into 0.
    answers = stacked(proba, "<f8", len(ledger.figures), np.nan)
    columns = np.flatnonzero(~np.isnan(answers).all(axis=0))
    classes = [ledger.state.classes[code] for code in columns.tolist()]
    served = Served(classes, np.fmax(answers[:, columns], 0), np.array(times, np.float64))
    ledger.tx.append(Learn(examples, served))
    ledger.put(labelled)
    return len(keys)


def _votes(stored: Sequence[bytes]) -> Votes | None:
    """Votes of another width than the newest row's came from another model, and are unknown."""
    if not (size := len(stored[-1]) or max(map(len, stored))):
        return None
    return stacked([row if len(row) == size else b"" for row in stored], "<f4", size // 4, np.nan)
