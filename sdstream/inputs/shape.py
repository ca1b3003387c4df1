"""Refuses the frames and arrays that cannot be meant for a model. Rows as dicts always can."""

import reprlib
from collections.abc import Sequence

from sdstream.errors import InputError
from sdstream.inputs.rows import Name
from sdstream.inputs.tables import Batch, DeclaredRows, Table


class Shape:
    def __init__(self) -> None:
        # Of the arrays learned. It does not follow from the features if some columns stay empty.
        self.array_width = 0
        self.follow([])

    def follow(self, features: list[Name]) -> None:
        self._features, self._known = features, set(features)
        self._positions = sorted(name for name in features if type(name) is int and name >= 0)

    def learn(self, batch: Batch) -> None:
        if isinstance(names := _declared_names(batch), range):
            self.array_width = len(names)

    def check(self, batch: Batch) -> None:
        names = _declared_names(batch)
        if not names or not self._features or not len(batch):
            return
        if isinstance(names, range) and self._positions:
            wanted = max(self.array_width, self._positions[-1] + 1)
            is_exact = self.array_width or wanted == len(self._positions)
            if len(names) < wanted or (is_exact and len(names) > wanted):
                raise InputError(
                    f"the array has {len(names):,} columns, but the model has learned "
                    f"{wanted:,}; to add or leave out features, give each row as a dict"
                )
        elif not self._knows_any(names, batch):
            given = "0, 1 and so on" if isinstance(names, range) else reprlib.repr(list(names))
            raise InputError(
                f"the model knows none of these columns: they are {given}, "
                f"and its features are {reprlib.repr(self._features)}"
            )

    def state(self) -> int:
        """The width only where it adds something, so that rows and arrays give the same file."""
        return 0 if self.array_width == len(self._positions) else self.array_width

    def _knows_any(self, names: Sequence[Name], batch: Batch) -> bool:
        if not isinstance(names, range) and not self._known.isdisjoint(names):
            return True
        return not isinstance(batch, Table) and not all(map(self._known.isdisjoint, batch))


def _declared_names(batch: Batch) -> Sequence[Name]:
    """The columns of a frame, those of an array as a range, or none for a list of rows."""
    if not (isinstance(batch, DeclaredRows) or (isinstance(batch, Table) and batch.declared)):
        return ()
    names = batch.names
    if not isinstance(names, range) and names[:1] == (0,) and names == tuple(range(len(names))):
        return range(len(names))
    return names
