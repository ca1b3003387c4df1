"""Accuracy and log loss on every stream, beside the peers."""

from pathlib import Path
from typing import Any

import numpy as np
from river import compose, forest, preprocessing, tree

from benchmarks.library.streams import Run, Stream, geometric_mean, load, prequential, settings
from benchmarks.pages import markdown_table
from sdstream import SDClassifier

PEER_SECONDS = 30


def peers(stream: Stream) -> dict[str, Any]:
    texts = stream.texts or None
    mondrian: Any = forest.AMFClassifier(seed=1)
    if texts:
        one_hot = compose.Select(*texts) | preprocessing.OneHotEncoder(drop_zeros=False)
        mondrian = (compose.Discard(*texts) + one_hot) | mondrian
    if stream.X.isna().any(axis=None):  # it needs every feature in every row
        blanks = {name: "?" if name in stream.texts else 0.0 for name in stream.X}
        mondrian = compose.FuncTransformer(lambda x: blanks | x) | mondrian
    return {
        "ARF": forest.ARFClassifier(seed=1, nominal_attributes=texts),
        "AMF": mondrian,
        "tree": tree.HoeffdingTreeClassifier(nominal_attributes=texts),
    }


def attempt(model: Any, stream: Stream, delay: int) -> Run | None:
    try:
        return prequential(model, stream, delay, PEER_SECONDS)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        print(f"  {type(model).__name__} failed: {error!r}")
        return None


def report(folder: Path) -> str:
    lines, ratios, behind = [], {False: [], True: []}, []
    streams = list(dict.fromkeys(setting["stream"] for setting in settings(folder)))
    for setting in settings(folder):
        stream, delay = load(folder, setting["stream"]), int(setting["delay"])
        title = stream.name + f", {delay} late" * (delay > 0)
        repeated = 100 * (stream.y == stream.y.shift(delay + 1)).mean()
        print(f"{title}: repeating the last label scores {repeated:.2f}%", flush=True)
        runs = {}
        for name, model in {"sdstream": SDClassifier(seed=1), **peers(stream)}.items():
            if run := attempt(model, stream, delay):
                runs[name] = run
                print(
                    f"  {name:9}{run.accuracy:6.2f}%  log loss {run.losses.mean():6.3f}  "
                    f"{run.rate:9,.0f} rows/s  {model._raw_memory_usage / 1e6:6.1f} MB",
                    flush=True,
                )
        ours, n = runs.pop("sdstream"), len(stream.y)
        scores = {name: run.accuracy for name, run in runs.items() if len(run.hits) == n}
        scores |= {k: float(v) for k, v in setting.items() if k.startswith(("river", "moa")) and v}
        best = max(scores, key=scores.__getitem__)
        is_held_out = streams.index(stream.name) % 3 == 2
        ratio = (100 - ours.accuracy) / (100 - scores[best])
        ratios[is_held_out].append(ratio)
        losses = [_loss(runs.get(name), ours) for name in ("ARF", "AMF")]
        behind += [title] * any(
            ours.losses[: len(run.losses)].mean() >= run.losses.mean()
            for name, run in runs.items()
            if name != "tree"
        )
        lines.append(
            [
                title + " †" * is_held_out,
                f"{repeated:.2f}",
                f"**{ours.accuracy:.2f}**" if ratio < 1 else f"{ours.accuracy:.2f}",
                f"{scores[best]:.2f}",
                best.split("_")[-1].lower().replace("ht", "tree"),
                f"{ratio:.2f}",
                f"{ours.losses.mean():.3f}",
                *losses,
            ]
        )
    header = ["Stream", "Repeat last", "sdstream", "Best peer", "Which", "Error ratio"]
    both = np.array(ratios[False] + ratios[True])
    return (
        f"{markdown_table([*header, 'Log loss', 'of ARF', 'of AMF'], lines)}\n\n"
        f"Errors are **{geometric_mean(both):.3f}** of the best peer's, as a geometric mean: "
        f"{geometric_mean(ratios[False]):.3f} on the streams used for tuning and "
        f"{geometric_mean(ratios[True] or [np.nan]):.3f} on those kept out of it (†). "
        f"sdstream is the most accurate on {(both < 1).sum()} of {len(both)}, and its worst "
        f"ratio is {both.max():.2f}. Its log loss is below that of both forests "
        + (f"except on {'; '.join(behind)}." if behind else "on every stream.")
    )


def _loss(run: Run | None, ours: Run) -> str:
    if run is None:
        return "failed"
    n = len(run.losses)
    cut = f" (ours {ours.losses[:n].mean():.3f} on its {n:,} rows)" if n < len(ours.losses) else ""
    return f"{run.losses.mean():.3f}{cut}"
