"""How soon the alerts name a breakage, how often they are false, and what they cost.

FOLDER holds the folder `practice`. A model learns each stream with its labels late, and the alerts
are checked after every 250 rows. Half-way, one feature at a time is broken, for a copy of
the monitor.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import click
import numpy as np
import pandas as pd

from benchmarks.library.practice import Practice, declarations, load
from benchmarks.pages import machine, markdown_table, rewrite
from sdstream import SDClassifier
from sdstream.alerts.monitor import Monitor
from sdstream.inputs.batches import read_batch
from sdstream.inputs.examples import read_examples

STEP = 250
WITHIN = 2_000
FEATURES_TRIED = 4  # for each breakage and stream
MOST_CATEGORIES = 200  # with more, a column is an id or a text
Frame = pd.DataFrame

# What each does to a frame's column, and the sort of column that it applies to.
BREAKAGES: dict[str, tuple[str, Callable[[Frame, str], Frame]]] = {
    "null": ("any", lambda X, c: X.assign(**{c: None})),
    "null in a third of the rows": (
        "any",
        lambda X, c: X.assign(**{c: X[c].mask(X.index % 3 == 0)}),
    ),
    "left out": ("any", lambda X, c: X.drop(columns=c)),
    "renamed": ("any", lambda X, c: X.rename(columns={c: f"{c}_v2"})),
    "numbers sent as text": ("number", lambda X, c: X.assign(**{c: "n" + X[c].astype(str)})),
    "100 times as large": ("number", lambda X, c: X.assign(**{c: X[c] * 100})),
    "one standard deviation higher": ("number", lambda X, c: X.assign(**{c: X[c] + X[c].std()})),
    "categories respelled": ("category", lambda X, c: X.assign(**{c: "v2:" + X[c].astype(str)})),
}


class Run:
    def __init__(self, stream: Practice, shuffle: bool) -> None:
        order = np.random.default_rng(0).permutation(len(stream.X)) if shuffle else slice(None)
        self.stream, self.X = stream, stream.X.iloc[order].reset_index(drop=True)
        self.examples = read_examples(self.X, stream.y.iloc[order])
        self.late = max(int(np.median(np.arange(len(self.X)) - stream.arrived)) // STEP * STEP, 0)
        self.late = min(self.late, len(self.X) // 8 // STEP * STEP)
        self.codes = stream.names("categorical") + stream.names("entities")
        self.model = SDClassifier(seed=1, size="small", background=False, categorical=self.codes)
        self.monitor, self.answers = Monitor(), {}
        self.raised: set[tuple[str, object, float]] = set()

    def serve(self, start: int, stop: int) -> None:
        for first in range(start, stop, STEP):
            rows = self.examples[first : first + STEP]
            answer = self.answers[first] = self.model.classes, self.model.predict_batch(rows.batch)
            self.monitor.served(rows.batch, *answer)
            if first >= self.late:
                due = self.examples[first - self.late : first - self.late + STEP]
                self.model.learn_examples(due)
                self.monitor.learned(due.batch)
                self.monitor.scores.update(*self.answers.pop(first - self.late), due.labels)
            self.raised.update(alert[:3] for alert in self.monitor.check(self.model))

    def features(self, sort: str) -> list[str]:
        """Some that have something to lose: not ids, times or text, and not nearly constant."""
        found = []
        for name, column in self.X.items():
            is_number = column.dtype.kind in "if" and name not in self.codes
            is_calendar = any(word in name for word in ("date", "month")) or name in ("day", "time")
            if column.notna().mean() < 0.5 or (sort != "any" and is_calendar):
                continue
            if sort == "number" and not (is_number and (column.fillna(0) != 0).mean() > 0.05):
                continue
            is_id = name in self.stream.names("entities") or column.nunique() > MOST_CATEGORIES
            if sort != "category" or not (is_number or is_id):
                found.append(name)
        return list(np.random.default_rng(0).permutation(found)[:FEATURES_TRIED])

    def trials(self, start: int) -> Iterator[tuple[str, str, int | None]]:
        """Each breakage and feature, with the rows that it took to be named."""
        state, later = self.monitor.state(), self.X[start : start + WITHIN]
        alerted = {alert.feature for alert in self.monitor.alerts}
        for breakage, (sort, broken) in BREAKAGES.items():
            for name in set(self.features(sort)) - alerted:
                monitor, batch = Monitor.from_state(state), read_batch(broken(later, name))
                monitor.served(self.examples.batch[start - WITHIN : start], [], [])
                monitor.check(self.model)
                needed = {name, f"{name}_v2"} if breakage == "renamed" else {name}
                for stop in range(STEP, WITHIN + 1, STEP):
                    monitor.served(batch[stop - STEP : stop], [], [])
                    if needed <= {alert.feature for alert in monitor.check(self.model)}:
                        break
                else:
                    stop = None
                yield breakage, name, stop
        yield from self._trials_of_answers(state, start)

    def _trials_of_answers(self, state: dict, start: int) -> Iterator[tuple[str, str, int | None]]:
        later, classes = self.examples[start : start + WITHIN], self.model.classes
        proba = self.model.predict_batch(later.batch)
        rarest = np.bincount(proba.argmax(axis=1), minlength=len(classes)).argmin()
        flagging = proba.copy()
        flagging[::3] = np.eye(len(classes))[rarest]
        for breakage, kind, given in (
            ("a third of the rows flagged", "flagged", flagging),
            ("answers that are wrong", "quality", np.roll(proba, 1, axis=1)),
        ):
            monitor = Monitor.from_state(state)
            for stop in range(STEP, WITHIN + 1, STEP):
                rows = later[stop - STEP : stop]
                monitor.served(rows.batch, classes, given[stop - STEP : stop])
                if kind == "quality":
                    monitor.scores.update(classes, given[stop - STEP : stop], rows.labels)
                if any(alert.kind == kind for alert in monitor.check(self.model)):
                    break
            else:
                stop = None
            yield breakage, "", stop


def cost(stream: Practice) -> str:
    rows = stream.X[:20_000].to_dict("records")
    model, monitor = SDClassifier(), Monitor()
    model.learn_many(rows[:1000], stream.y[:1000])
    monitor.learned(read_batch(rows))
    monitor.check(model)
    began = time.process_time()
    for row in rows:
        monitor.served([row], [0, 1], [[0.5, 0.5]])
    handed = time.process_time()
    monitor.check(model)
    return (
        f"On {machine()}, handing a row over takes {(handed - began) / len(rows) * 1e6:.1f} µs, "
        f"and a check of {stream.name}'s {len(rows[0])} features "
        f"{(time.process_time() - handed) * 1e3:.0f} ms."
    )


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1)
@click.option("--rows", default=60_000, show_default=True, help="The most rows of a stream.")
def main(folder: Path, names: tuple[str, ...], rows: int) -> None:
    delays, unasked = defaultdict(list), []
    for name in names or declarations(folder):
        stream = load(folder, name, rows)
        n_rows = len(stream.X) // STEP * STEP
        half = n_rows // 2 // STEP * STEP
        ordered, shuffled = Run(stream, shuffle=False), Run(stream, shuffle=True)
        ordered.serve(0, half)
        for breakage, feature, delay in ordered.trials(half):
            delays[breakage].append(delay)
            if delay is None:
                click.echo(f"{name}: missed {breakage} {feature}", err=True)
        ordered.serve(half, n_rows)
        shuffled.serve(0, n_rows)
        unasked.append((name, n_rows, len(shuffled.raised), len(ordered.raised)))
        for run in (shuffled, ordered):
            click.echo(f"{name}: {sorted(alert[:2] for alert in run.raised)}", err=True)

    named = [
        [what, str(len(all_)), str(len(found := list(filter(None, all_)))), f"{max(found):,}"]
        for what, all_ in delays.items()
    ]
    unasked.append(("all", *np.sum([line[1:] for line in unasked], axis=0)))
    text = "\n\n".join(
        [
            markdown_table(["Breakage", "Tried", "Named", "Most rows needed"], named),
            markdown_table(
                ["Stream", "Rows", "Alerts when shuffled", "Alerts in its own order"],
                [[name, *(f"{n:,}" for n in counts)] for name, *counts in unasked],
            ),
            cost(load(folder, "adult", rows)),
        ]
    )
    click.echo(text) if names else rewrite("monitoring.md", "alerts", text)


if __name__ == "__main__":
    main()
