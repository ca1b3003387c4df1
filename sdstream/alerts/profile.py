"""What the rows of a stream have been like, feature by feature."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sdstream.alerts.blocks import BLOCK_ROWS, MOST_FEATURES, NO_ROWS, NULL, Block
from sdstream.alerts.features import Reference, Role
from sdstream.history.wording import EVENT_NUMBER
from sdstream.inputs.rows import Name, read_name

if TYPE_CHECKING:
    from sdstream.estimator.base import Estimator

LEAST_PRESENCE = 0.02  # of a name in a block, to be watched; rarer ones may be people's names
NEW_PRESENCE = 0.2


class Profile:
    def __init__(self) -> None:
        self.n_blocks = 0
        self.references: dict[Name, Reference] = {}
        self.unfinished = NO_ROWS  # rows short of a block

    def learn(self, rows: Block, model: "Estimator") -> None:
        rows = Block.joined([self.unfinished, rows])
        references, n_whole = self.references, len(rows) - len(rows) % BLOCK_ROWS
        for start in range(0, n_whole, BLOCK_ROWS):
            block = rows[start : start + BLOCK_ROWS]
            for name in _common_names(block, LEAST_PRESENCE, model):
                if name not in references and len(references) < MOST_FEATURES:
                    references[name] = Reference(blocks_without=self.n_blocks)
            order = np.random.default_rng(self.n_blocks).permutation(BLOCK_ROWS)
            for name, kinds, values in _lines(block, list(references)):
                references[name].learn(kinds, values, order)
                if references[name].is_empty:
                    del references[name]
            self.n_blocks += 1
        self.unfinished = rows[n_whole:]

    def faults(
        self, served: Block, model: "Estimator", alerted: Collection[Name | None]
    ) -> Iterator[tuple[str, Name | None, str]]:
        """The kind, feature and message of each alert that these rows deserve."""
        roles: dict[Name | None, Role] = dict.fromkeys(getattr(model, "entities", ()), "entity")
        roles[model.time] = "time"
        known = {name: seen for name, seen in self.references.items() if not seen.is_new}
        for name, kinds, values in _lines(served, list(known)):
            if fault := known[name].fault(name, kinds, values, roles.get(name), name in alerted):
                yield fault[0], name, f"{name!r} {fault[1]}"
        if known and max(len(self.references), len(model.features)) < MOST_FEATURES:
            for name in _common_names(served[-BLOCK_ROWS:], NEW_PRESENCE, model):
                if name not in known:
                    yield "new", name, f"{name!r} is new: the rows that were learned lack it"

    def erase(self, rows: Block) -> None:
        for name, kinds, values in _lines(rows, [n for n in rows.names if n in self.references]):
            self.references[name].erase(kinds, values)

    def state(self) -> list[Any]:
        return [self.n_blocks, [[name, seen.state()] for name, seen in self.references.items()]]

    @classmethod
    def from_state(cls, state: list[Any]) -> Self:
        profile = cls()
        profile.n_blocks, features = state
        profile.references = {saved_name(name): Reference.from_state(s) for name, s in features}
        return profile


def saved_name(saved: Any) -> Name:
    """msgpack gives a tuple back as a list."""
    return read_name(tuple(map(saved_name, saved)) if isinstance(saved, list) else saved)


def _lines(block: Block, names: list[Name]) -> Iterator[tuple[Name, Any, Any]]:
    lines = dict(zip(block.names, zip(block.kinds, block.values, strict=True), strict=True))
    blank = Block.blank([""], len(block))
    return ((name, *lines.get(name, (blank.kinds[0], blank.values[0]))) for name in names)


def _common_names(block: Block, presence: float, model: "Estimator") -> list[Name]:
    """Those that the caller sent: the history's own features are not in every row."""
    history = model.history
    shares = (block.kinds > NULL).mean(axis=1).tolist()
    return [
        name
        for name, share in zip(block.names, shares, strict=True)
        if share >= presence and name != EVENT_NUMBER and not (history and history.is_feature(name))
    ]
