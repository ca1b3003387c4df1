"""Backtest SDClassifier on the practice streams: events with ids, text, times and late labels.

FOLDER holds the streams and `practice/peers.tsv`, which declares each one's columns and delay.
NAMES are streams, or kinds of stream (ids, text, table); all are run by default.
"""

import csv
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

from benchmarks.library.streams import LEAST_PROBABILITY, geometric_mean
from benchmarks.pages import machine, markdown_table, rewrite
from sdstream import SDClassifier
from sdstream.history.replay import Replay
from sdstream.inputs.examples import read_examples

PEERS = {"lightgbm": "LightGBM", "catboost": "CatBoost", "vw": "Vowpal Wabbit", "tfidf": "TF-IDF"}
REFITS = 5
CHUNK_ROWS = 16_384
DAY = 86_400


@dataclass
class Practice:
    name: str
    X: pd.DataFrame
    y: pd.Series
    declared: dict[str, str]  # the stream's line of peers.tsv

    def names(self, column: str) -> list[str]:
        return [name for name in self.declared[column].split(",") if name]

    @property
    def seconds(self) -> np.ndarray:
        return self.X[self.declared["time"]].to_numpy("datetime64[s]").astype(float)

    @property
    def arrived(self) -> np.ndarray:
        """For each row, how many labels have come when it is answered."""
        rows, delay = np.arange(len(self.X)), self.declared["delay"]
        if delay.endswith("d"):
            due = self.seconds + float(delay[:-1]) * DAY
            return np.minimum(due.searchsorted(self.seconds, "right"), rows)
        return np.maximum(rows - int(delay), 0)

    @property
    def best_peer(self) -> float:
        return min(float(self.declared[peer]) for peer in PEERS if self.declared[peer])


def declarations(folder: Path) -> dict[str, dict[str, str]]:
    lines = (folder / "practice" / "peers.tsv").read_text().splitlines()
    return {line["stream"]: line for line in csv.DictReader(lines, delimiter="\t")}


def load(folder: Path, name: str, most: int | None = None) -> Practice:
    declared = declarations(folder)[name]
    path = folder / "practice" / f"{name}.csv.gz"
    frame = pd.read_csv(
        path if path.exists() else folder / path.name,
        nrows=most,
        parse_dates=[declared["time"]] if declared["time"] else None,
        keep_default_na=False,
        na_values=[""],
        low_memory=False,
    )
    return Practice(name, frame.drop(columns="label"), frame["label"], declared)


def make_model(stream: Practice, **settings: Any) -> SDClassifier:
    declared = {
        "categorical": stream.names("categorical"),
        "entities": stream.names("entities"),
        "time": stream.declared["time"] or None,
    }
    return SDClassifier(**{"seed": 1, "background": False} | declared | settings)


def backtest(stream: Practice, **settings: Any) -> pd.DataFrame:
    """Each row's probabilities, from a model that knows only the labels that have come."""
    model, examples = make_model(stream, **settings), read_examples(stream.X, stream.y)
    replay, arrived, parts = Replay(model), stream.arrived, []
    for start in range(0, len(examples), CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        proba = replay.feed(examples[rows], arrived[rows])
        parts.append(pd.DataFrame(proba, columns=model.classes))
    return pd.concat(parts, ignore_index=True).fillna(0.0)


def refitted_lightgbm(stream: Practice) -> pd.DataFrame:
    """Fitted on all the labels that have come, five times during the second half."""
    import lightgbm

    X, classes, n = _for_boosting(stream), sorted(stream.y.unique()), len(stream.y)
    y, proba = stream.y.map(classes.index).to_numpy(), np.zeros((n, len(classes)))
    for start, end in pairwise(np.linspace(n // 2, n, REFITS + 1).astype(int)):
        known = np.random.default_rng(0).permutation(stream.arrived[start])
        held, taught = known[: len(known) // 10], known[len(known) // 10 :]
        model = lightgbm.LGBMClassifier(
            num_leaves=63, learning_rate=0.05, n_estimators=1_000, n_jobs=1, verbose=-1
        )
        stop = lightgbm.early_stopping(30, verbose=False)
        model.fit(X.iloc[taught], y[taught], eval_X=X.iloc[held], eval_y=y[held], callbacks=[stop])
        proba[start:end, model.classes_] = model.predict_proba(X.iloc[start:end])
    return pd.DataFrame(proba, columns=classes)


def _for_boosting(stream: Practice) -> pd.DataFrame:
    """Declared columns become categories, and the time its hour and weekday."""
    X = handbook_features(stream) if stream.name == "handbook" else stream.X.copy()
    if name := stream.declared["time"]:
        times = X.pop(name).dt
        X["hour"], X["weekday"] = times.hour, times.day_of_week
    codes = {*stream.names("categorical"), *stream.names("entities")}
    codes |= set(X.select_dtypes(exclude=["number", "bool"]))
    return X.astype(dict.fromkeys(codes.intersection(X), "category"))


def handbook_features(stream: Practice) -> pd.DataFrame:
    """The book's windowed counts, means and fraud shares, in place of the two ids."""
    X, days = stream.X[["time", "TX_AMOUNT"]].copy(), stream.seconds / DAY
    delay = float(stream.declared["delay"][:-1])
    for name, values, lag in ("CUSTOMER_ID", X["TX_AMOUNT"], 0), ("TERMINAL_ID", stream.y, delay):
        # On one axis, with the ids far apart, every window is a range of the sorted rows.
        places = stream.X[name].to_numpy() * 1_000 + (days - days[0])
        order = places.argsort(kind="stable")
        sums = np.append(0, values.to_numpy()[order].cumsum())
        end = places[order].searchsorted(places - lag, "right")
        for window in 1, 7, 30:
            start = places[order].searchsorted(places - lag - window, "right")
            X[f"{name}_count_{window}"] = end - start
            X[f"{name}_mean_{window}"] = (sums[end] - sums[start]) / np.maximum(end - start, 1)
    return X


def log_loss(stream: Practice, proba: pd.DataFrame) -> float:
    """On the second half."""
    given = proba.to_numpy()[np.arange(len(proba)), proba.columns.get_indexer(stream.y)]
    return float(-np.log(given[len(given) // 2 :].clip(LEAST_PROBABILITY)).mean())


def remark(stream: Practice, proba: pd.DataFrame) -> str:
    """The figure that the stream is known by."""
    if stream.name == "handbook":
        last = stream.seconds // DAY > stream.seconds[-1] // DAY - 14
        return f"average precision {average_precision_score(stream.y[last], proba[1][last]):.3f}"
    if stream.name == "banking77":
        hits = proba.idxmax(axis=1) == stream.y
        return f"accuracy {hits[len(hits) // 2 :].mean():.1%}"
    return ""


def report(folder: Path) -> str:
    lines, ratios = [], []
    for name, declared in declarations(folder).items():
        stream, cells = load(folder, name), []
        for run in backtest, refitted_lightgbm:
            if run is refitted_lightgbm and not declared["lightgbm"]:  # it takes no text
                cells += ["", ""]
                continue
            began = time.process_time()
            proba = run(stream)
            seconds, loss = time.process_time() - began, log_loss(stream, proba)
            known_by = remark(stream, proba)
            cells += [f"{loss:.4f} ({known_by})" if known_by else f"{loss:.4f}", f"{seconds:.1f}"]
            if run is backtest:
                ratios.append(loss / stream.best_peer)
        best = next(p for p in PEERS if declared[p] and float(declared[p]) == stream.best_peer)
        peer = f"{stream.best_peer:.4f} ({PEERS[best]})"
        lines.append([name, declared["delay"], *cells, peer, f"{ratios[-1]:.3f}"])
    header = "Stream", "Delay", "sdstream", "Seconds", "LightGBM", "Seconds", "Best peer", "Ratio"
    return (
        f"{markdown_table(header, lines)}\n\n"
        f"The geometric mean of the ratios is {geometric_mean(ratios):.3f}, and the worst is "
        f"{max(ratios):.3f}. Seconds are processor time on one thread, on {machine()}."
    )


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1)
@click.option("--rows", type=int, help="Only the first rows; the peers' figures then do not apply.")
@click.option("--write", is_flag=True, help="Run LightGBM too, and rewrite docs/benchmarks.md.")
def main(folder: Path, names: tuple[str, ...], rows: int | None, write: bool) -> None:
    if write:
        return rewrite("benchmarks.md", "practice", report(folder))
    ratios = []
    for name, declared in declarations(folder).items():
        if names and name not in names and declared["kind"] not in names:
            continue
        stream = load(folder, name, rows)
        began = time.process_time()
        proba = backtest(stream)
        seconds, loss = time.process_time() - began, log_loss(stream, proba)
        ratios.append(loss / stream.best_peer)
        line = f"{name:17} {loss:.5f}  {ratios[-1]:.3f} of the best peer's  {seconds:5.1f} s"
        click.echo(f"{line}  {remark(stream, proba)}")
    click.echo(f"geometric mean {geometric_mean(ratios):.3f}, worst {max(ratios):.3f}")


if __name__ == "__main__":
    main()
