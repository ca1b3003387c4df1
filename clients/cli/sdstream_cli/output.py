"""Predictions as CSV or JSON Lines."""

import csv
import json
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sdstream.inputs.batches import Floats
from sdstream.inputs.rows import Label
from sdstream_cli.failures import printable
from sdstream_cli.files.cells import FORMULA


class PredictionWriter:
    """Writes each row's id, its likeliest class and that class's probability, then all of them."""

    def __init__(
        self, stream: IO[str], as_json: bool, id_name: str | None, classes: list[Label]
    ) -> None:
        self._stream, self._as_json = stream, as_json
        self._id_names = [id_name] if id_name else []
        self._columns = classes  # one that the model meets meanwhile gets no column
        if not as_json:
            header = [*self._id_names, "prediction", "probability", *(f"p_{c}" for c in classes)]
            self._write_columns([[name] for name in self._inert(header)])

    def write(self, ids: list[str], classes: list[Label], proba: Floats) -> None:
        # A first column of zeros stands for "no answer", and wins only where all are zero.
        padded = np.hstack([np.zeros((len(proba), 1)), proba])
        id_columns = [ids] if self._id_names else []
        if self._as_json:
            self._write_json(id_columns, classes, padded)
        else:
            self._write_csv(id_columns, classes, padded)

    def _write_json(self, ids: list[list[str]], classes: list[Label], padded: Floats) -> None:
        keys = [*self._id_names, "prediction", "probability", "probabilities"]
        answers = np.array([None, *classes], object)[padded.argmax(axis=1)]
        shares = (dict(zip(classes, row, strict=True)) for row in padded[:, 1:].tolist())
        rows = zip(*ids, answers, padded.max(axis=1).tolist(), shares, strict=True)
        self._stream.writelines(
            json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows
        )

    def _write_csv(self, ids: list[list[str]], classes: list[Label], padded: Floats) -> None:
        answers = np.array(self._inert(["", *map(str, classes)]), object)[padded.argmax(axis=1)]
        number = {label: j for j, label in enumerate(classes, 1)}
        shares = [padded.max(axis=1), *(padded[:, number.get(c, 0)] for c in self._columns)]
        texts = (pa.array(share.astype(np.float32)).cast(pa.string()) for share in shares)
        columns = [*map(self._inert, ids), answers, *(text.to_pylist() for text in texts)]
        self._write_columns(columns)

    def _write_columns(self, columns: list[Any]) -> None:
        # Python 3.11 leaves a carriage return unquoted, where it would start a row of its own.
        quote_all = any("\r" in "".join(column) for column in columns)
        writer = csv.writer(
            self._stream,
            lineterminator="\n",
            quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL,
        )
        writer.writerows(zip(*columns, strict=True))

    def _inert(self, texts: Sequence[str]) -> list[Any]:
        """Text that neither a spreadsheet nor a terminal will run."""
        if self._stream.isatty():
            return [printable(text) for text in texts]
        cells = pa.array(texts, pa.string())
        return list(pc.replace_substring_regex(cells, f"^({FORMULA})", r"'\1").to_pylist())
