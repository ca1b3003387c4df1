"""Labels that come grouped by class, against the same rows learned in order."""

import time

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import sdstream
from benchmarks.pages import markdown_table
from sdstream_client import Client
from tests.daemons import Daemon

SEED = 1
NEVER = 10**9
DAY_SECONDS = 0.1  # the clock of the trial in which negatives take the default label

# The days after which a positive is reported, from and to, and a negative.
SCHEDULES = {
    "Positives the next day, negatives after 3 weeks": (1, 1, 21),
    "Positives after 1 to 40 days, negatives after 3 weeks": (1, 40, 21),
    "Positives after 1 to 7 days, negatives never (`label_after` 30 days)": (1, 7, NEVER),
}


def files(y, day_rows, schedule):
    """For each day: its rows, then the rows of that day's file of positives and of negatives."""
    soonest, latest, negatives = schedule
    day = np.arange(len(y)) // day_rows
    delays = np.random.default_rng(0).integers(soonest, latest + 1, len(y))
    reported = day + np.where(y == 1, delays, negatives)
    for today in range(day[-1] + 1):
        due = reported == today
        yield [np.flatnonzero(rows) for rows in (day == today, due & (y == 1), due & (y == 0))]


def served(client, X, y, day_rows, schedule):
    """The probabilities that the daemon gave, with labels joined by id."""
    on_a_clock = schedule[2] == NEVER
    policy = {"label_after": 30 * DAY_SECONDS, "default_label": 0} if on_a_clock else {}
    client.create_model(settings={"seed": SEED}, **policy)
    given = np.zeros(len(y))
    for rows, *groups in files(y, day_rows, schedule):
        tomorrow = time.monotonic() + DAY_SECONDS * on_a_clock
        classes, proba = client.predict_batch(X[rows], ids=rows.tolist())
        given[rows] = proba[:, classes.index(1)] if 1 in classes else 0
        for group in groups:
            client.label_many(group.tolist(), y[group])
        time.sleep(max(tomorrow - time.monotonic(), 0))
    return given


def in_process(X, y, days):
    """The probabilities of a model that learns each group of rows as it comes."""
    model, given = sdstream.create("sd", seed=SEED), np.zeros(len(y))
    for rows, *groups in days:
        if 1 in model.classes:
            given[rows] = model.predict_proba_many(X[rows])[:, model.classes.index(1)]
        for group in groups:
            model.learn_many(X[group], y[group])
    return given


def in_order(X, y):
    return in_process(X, y, ((rows, rows) for rows in np.array_split(range(len(y)), len(y) // 50)))


def score(y, given):
    """AUC and mean probability over the second half, when every schedule is under way."""
    half = len(y) // 2
    return roc_auc_score(y[half:], given[half:]), given[half:].mean()


def report(folder, options):
    frame = pd.read_csv(options.data / "gmsc.csv.gz")
    y = frame.pop("label").to_numpy()
    X = frame.to_numpy(float)
    rows = []

    def add(name, given):
        auc, mean = score(y, given)
        rows.append([name, f"{auc:.3f}", f"{mean:.4f}"])

    add("Learned in order, in process, 50 rows at a time", in_order(X, y))
    with Daemon(folder) as daemon:
        for number, (name, schedule) in enumerate(SCHEDULES.items()):
            with Client(daemon.endpoint, str(number)) as client:
                add(name, served(client, X, y, 1000, schedule))
    unordered = in_process(X, y, files(y, 1000, (1, 1, 21)))
    add("The first schedule with no reordering: each file learned as it comes", unordered)
    return markdown_table(["Labels", "AUC", "Mean probability"], rows)
