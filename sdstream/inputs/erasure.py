"""The one rule for whether an event holds a value that is to be erased."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdstream.errors import InputError
from sdstream.inputs.cells import shortened
from sdstream.inputs.nesting import is_nested, tag_name
from sdstream.inputs.rows import Row, read_name, read_value
from sdstream.inputs.tables import Batch, Table


class Erasure:
    """Some values of one feature. They are read as in a row, so 17 and "17" are one value.

    >>> Erasure("card", [17, "red"]).rows([{"card": 17.0}, {"card": "blue"}, {"card.red": 1.0}])
    array([ True, False,  True])
    """

    def __init__(self, feature: Any, values: Any) -> None:
        if isinstance(values, Mapping):
            raise InputError(f"the values to erase must be a list, not {reprlib.repr(values)}")
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            values = [values]
        self.feature = read_name(feature)
        self.values: set[float | str] = set()
        self.tags: set[str] = set()  # the features that these values are, as items of a list
        for value in values:
            if is_nested(value) or (read := read_value(self.feature, value)) != read:
                raise InputError(f"{reprlib.repr(value)} is no value that can be erased")
            self.values |= {read, shortened(read)} if isinstance(read, str) else {read}
            if isinstance(value, int | np.integer):  # long digits are text when sent as text
                self.values.add(read_value(self.feature, str(value)))
            elif isinstance(value, str):
                self.tags.add(tag_name(self.feature, value))

    def holds(self, row: Row) -> bool:
        return row.get(self.feature) in self.values or not self.tags.isdisjoint(row)

    def rows(self, batch: Batch) -> NDArray[np.bool_]:
        """Which rows hold one of the values."""
        if not isinstance(batch, Table):
            return np.fromiter(map(self.holds, batch), np.bool_, len(batch))
        found = np.zeros(len(batch), np.bool_)
        for j, name in enumerate(batch.names):
            if name in self.tags:
                found |= ~np.isnan(batch.numbers[:, j])
            elif name == self.feature:
                numbers = [value for value in self.values if not isinstance(value, str)]
                found |= np.isin(batch.numbers[:, j], numbers)
                if column := batch.texts.get(j):
                    is_erased = [text in self.values for text in column.values]
                    found |= np.array([*is_erased, False])[column.codes]
        return found
