"""Backtest SDClassifier on the practice streams: events with ids, text, times and late labels.

FOLDER holds the streams and `practice/peers.tsv`, which declares each one's columns and delay.
"""

import csv
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

from benchmarks.library.streams import LEAST_PROBABILITY, geometric_mean
from sdstream import SDClassifier
from sdstream.inputs.batches import read_batch, read_labels

PEERS = "lightgbm", "catboost", "vw", "tfidf"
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


def backtest(stream: Practice, **settings: Any) -> pd.DataFrame:
    """Each row's probabilities, from a model that knows only the labels that have come."""
    model = SDClassifier(
        seed=1,
        background=False,
        categorical=stream.names("categorical") + stream.names("entities"),
        **settings,
    )
    batch, labels = read_batch(stream.X), read_labels(stream.y, len(stream.y))
    if stream.declared["delay"] == "0":
        proba = model.learn_batch(batch, labels, predict=True)
        return pd.DataFrame(proba, columns=model.classes)
    arrived, learned, parts = stream.arrived, 0, []
    step = max(int((np.arange(len(arrived)) - arrived).max()) // 16, 1)
    for start in range(0, len(batch), step):
        due = slice(learned, learned := arrived[start])
        model.learn_batch(batch[due], labels[due])
        proba = model.predict_batch(batch[start : start + step])
        parts.append(pd.DataFrame(proba, columns=model.classes))
    return pd.concat(parts, ignore_index=True).fillna(0.0)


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


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1)
@click.option("--rows", type=int, help="Only the first rows; the peers' figures then do not apply.")
def main(folder: Path, names: tuple[str, ...], rows: int | None) -> None:
    """NAMES are streams or kinds of stream (ids, text, table); all by default."""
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
