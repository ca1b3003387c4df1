"""Makes the files in `released/` that show what a release saved. It uses only public names.

Run it with that release's Python, from outside the project. It never replaces a file.
"""

import datetime as dt
import json
import lzma
import pickle
from pathlib import Path

import numpy as np

import sdstream

FOLDER = Path(__file__).parent / "released"
NOTES = ["short", "A note that goes on. " * 20, "A note that goes on. " * 20 + "And ends."]


def orders(n, seed=0):
    """Rows whose class needs a pair, a category, a very long category and one with a unit."""
    rng = np.random.default_rng(seed)
    rows, labels = [], []
    for i in range(n):
        a, b, town, note, load, code = rng.integers([40, 40, 12, 3, 4, 5]).tolist()
        rows.append(
            {
                "a": a,
                "b": None if i % 17 == 0 else b,
                "town": f"t{town}",
                "note": NOTES[note],
                "load": f"{5 * load} kg",
                "code": code,
                "day": (dt.date(2024, 1, 1) + dt.timedelta(i % 28)).isoformat(),
            }
        )
        is_odd = (note == 2 and town < 6) or (load == 3 and code < 2)
        labels.append("odd" if is_odd else 7 if a > b else False)
    return rows, labels


def small():
    """Past the end of its ring of 8,192 rows."""
    model = sdstream.SDClassifier(size="small", seed=1, categorical=["code"])
    model.learn_many(*orders(9_000))
    return model


def wide():
    """Three rows with many features shorten its ring to 2,048 rows, which it is well past."""
    model, (rows, labels) = sdstream.SDClassifier(seed=1, balanced=True), orders(3_000)
    for row in rows[100:103]:
        row.update(dict.fromkeys(range(2_100), 1))
    model.learn_many(rows, labels, [1, 2] * 1_500)
    return model


def pickled():
    models = [sdstream.create(kind, seed=1) for kind in sdstream.KINDS]
    for model in models:
        model.learn_many(*orders(60))
    return models


def freeze(name, data, models):
    if not (path := FOLDER / f"{name}.xz").exists():
        path.write_bytes(lzma.compress(data, preset=9 | lzma.PRESET_EXTREME))
        answers = [[list(m.predict_proba_one(x).items()) for x in QUERIES] for m in models]
        path.with_suffix(".json").write_text(json.dumps(answers) + "\n")


QUERIES = [x for x in orders(13, seed=1)[0] if x["b"] is not None]

if __name__ == "__main__":
    release = sdstream.SDClassifier().to_bytes()[8]
    for make in small, wide:
        model = make()
        freeze(f"{make.__name__}.{release}", model.to_bytes(), [model])
    models = pickled()
    freeze(f"pickled.{release}", pickle.dumps(models), models)
