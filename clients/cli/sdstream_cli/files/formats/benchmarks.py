"""The two formats in which benchmark data is published: Weka's ARFF, and LIBSVM's."""

import io
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from sdstream.errors import InputError
from sdstream.inputs.rows import check_width
from sdstream_cli.files.formats.base import (
    Format,
    Wanted,
    chunk_rows,
    lines,
    table_of,
    tables_of_rows,
)
from sdstream_cli.files.storage import Storage

# liac-arff knows no dates. As text they are read like those of any other file.
ARFF_DATE = re.compile(r"""^(\s*@attribute\s+('[^']*'|"[^"]*"|\S+)\s+)date\b.*""", re.I)


class Arff(Format):
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def tables(self, wanted: Wanted) -> Iterator[pa.Table]:
        import arff

        number = 0

        def source() -> Iterator[str]:
            nonlocal number
            for line in lines(self._storage):
                number += 1
                yield ARFF_DATE.sub(r"\1string", line)

        try:
            file = arff.load(source(), return_type=arff.DENSE_GEN)
            yield from tables_of_rows(file["data"], [a[0] for a in file["attributes"]], wanted)
        except arff.ArffException as error:
            error.line = number
            raise InputError(f"is not valid ARFF: {error}") from error


class Libsvm(Format):
    """A column is named by its index, and is 0 in the rows that do not mention it."""

    def __init__(self, storage: Storage, target: str, known: set[str]) -> None:
        self._storage, self._target = storage, target
        self._known = [int(name) for name in known if re.fullmatch("0|[1-9][0-9]{0,8}", name)]

    def tables(self, wanted: Wanted) -> Iterator[pa.Table]:
        from sklearn.datasets import load_svmlight_file

        try:
            text = io.BytesIO("\n".join(map(str.rstrip, lines(self._storage))).encode())
            values, labels = load_svmlight_file(text, zero_based=True)
        except (ValueError, OverflowError) as error:
            raise InputError(f"is not valid LIBSVM: {error}") from error
        used = np.union1d(values.indices, self._known).astype(np.int64)
        used = used[[str(j) != self._target and wanted(str(j)) for j in used.tolist()]]
        check_width(len(used))
        values.resize(len(labels), max(values.shape[1], used.max(initial=0) + 1))
        values, step = values[:, used], chunk_rows(len(used))
        for start in range(0, len(labels), step):
            dense = values[start : start + step].toarray(order="F")
            columns = {str(j): pa.array(column) for j, column in zip(used, dense.T, strict=True)}
            if wanted(self._target):
                columns[self._target] = pa.array(labels[start : start + step])
            yield table_of(columns, len(dense))
