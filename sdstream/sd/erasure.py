"""Forget the remembered rows that hold some values, and the values' own weights."""

from sdstream.inputs.cells import are_among, are_categories
from sdstream.native.state import F64
from sdstream.rectangles.erase import erase_rows
from sdstream.rectangles.ring import last_rows
from sdstream.sd.answers import Learner


def erase(model: Learner, column: int, cells: F64) -> None:
    """No job may be running, and the learner must be laid out anew afterwards."""
    core, ring = model.core, model.core.ring
    exact = last_rows(ring, len(ring.cells))
    found = exact[are_among(ring.cells[exact % len(ring.cells), column], cells)]
    # The sparse vote knows the categories of rows so old that the ring has only their bins.
    rows = model.sparse.erase(core, column, cells[are_categories(cells)], found)
    erase_rows(ring, core.bins, column, cells)
    ring.weights[rows % len(ring.classes)] = 0
