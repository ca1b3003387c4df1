"""Predictions as CSV or JSON Lines."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import click
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sdstream.inputs.rows import Label
from sdstream.inputs.tables import Floats
from sdstream.scoring.columns import aligned
from sdstream_cli.failures import printable
from sdstream_cli.files.cells import FORMULA, text_bytes

OTHER_FORMATS = (".bz2", ".gz", ".parquet", ".tsv", ".xls", ".xlsx", ".xz", ".zip", ".zst")

Reasons = list[dict[Any, float]]


def is_json(path: Path | None, form: str | None) -> bool:
    """Whether to write JSON Lines: as `--format` says, or else the file's name."""
    if path and path.suffix.lower() in OTHER_FORMATS:
        raise click.UsageError(f"--output is plain CSV or JSON Lines, not {path.suffix}")
    return form == "jsonl" if form else str(path).lower().endswith(("json", "jsonl"))


@contextmanager
def open_writer(
    path: Path | None,
    form: str | None,
    id_name: str | None,
    classes: list[Label],
    n_reasons: int = 0,
) -> Iterator["PredictionWriter"]:
    """A writer to this file, or to standard output."""
    as_json = is_json(path, form)
    with click.open_file(path or "-", "w", "utf-8") as stream:
        yield PredictionWriter(stream, as_json, id_name, classes, n_reasons)


def write_json_lines(stream: IO[str], objects: Sequence[Any]) -> None:
    if stream.isatty():  # which must not be sent the control characters that JSON allows
        stream.writelines(f"{json.dumps(item)}\n" for item in objects)
    else:
        stream.write(msgspec.json.Encoder().encode_lines(objects).decode())
    stream.flush()


class PredictionWriter:
    """Writes each row's id, its likeliest class and that class's probability, then all of them.

    A row of zeros is one that the model had no answer for, and its cells are left empty.
    """

    def __init__(
        self,
        stream: IO[str],
        as_json: bool,
        id_name: str | None,
        classes: list[Label],
        n_reasons: int = 0,
    ) -> None:
        self.stream, self._as_json = stream, as_json
        self._id_names = [id_name] if id_name else []
        self._columns = classes  # one that the model meets meanwhile gets no column
        self._n_reasons = n_reasons
        if not as_json:
            header = [*self._id_names, "prediction", "probability", *(f"p_{c}" for c in classes)]
            header += [f"{part}_{n + 1}" for n in range(n_reasons) for part in ("reason", "share")]
            self._write_cells([self._cells([name]) for name in header])

    def write(
        self, ids: list[str], classes: list[Label], proba: Floats, reasons: Reasons | None = None
    ) -> None:
        # A first column of zeros stands for "no answer", and wins only where all are zero.
        padded = np.hstack([np.zeros((len(proba), 1)), proba])
        best = padded.argmax(axis=1)
        top = padded[np.arange(len(best)), best]
        if self._as_json:
            keys = [c if isinstance(c, str) else json.dumps(c) for c in classes]
            shares = [dict(zip(keys, row, strict=True)) for row in proba.tolist()]
            columns = dict.fromkeys(self._id_names, ids) | {
                "prediction": np.array([None, *classes], object)[best],
                "probability": np.where(best > 0, top.astype(object), None),
                "probabilities": [row if b else None for row, b in zip(shares, best, strict=True)],
            }
            if reasons is not None:
                columns["reasons"] = [{str(k): v for k, v in own.items()} for own in reasons]
            rows = zip(*columns.values(), strict=True)
            write_json_lines(self.stream, [dict(zip(columns, row, strict=True)) for row in rows])
            return
        cells = [self._cells(ids)] if self._id_names else []
        cells.append(self._cells(["", *map(str, classes)]).take(best))
        shares_by_class = aligned(proba, classes, self._columns).T
        cells += [_figures(share, best == 0) for share in (top, *shares_by_class)]
        pairs = [list(own.items()) for own in reasons or ()]
        for n in range(self._n_reasons):
            nth = [own[n] if n < len(own) else ("", np.nan) for own in pairs]
            weights = np.array([share for _, share in nth])
            cells += [self._cells([str(k) for k, _ in nth]), _figures(weights, np.isnan(weights))]
        self._write_cells(cells)

    def _write_cells(self, columns: list[pa.Array]) -> None:
        rows = pc.binary_join_element_wise(*columns, ",", null_handling="replace")
        self.stream.write(text_bytes(pc.binary_join_element_wise(rows, "", "\n")).decode())
        self.stream.flush()

    def _cells(self, texts: Sequence[str]) -> pa.Array:
        """Text as CSV that neither a spreadsheet nor a terminal will run."""
        if self.stream.isatty():
            cells = pa.array(map(printable, texts), pa.string())
        else:
            cells = pc.replace_substring_regex(
                pa.array(texts, pa.string()), f"^({FORMULA})", r"'\1"
            )
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
        return pc.if_else(pc.match_substring_regex(cells, '[",\r\n]'), quoted, cells)


def _figures(numbers: Floats, is_empty: Any) -> pa.Array:
    return pa.array(numbers.astype(np.float32), mask=is_empty).cast(pa.string())
