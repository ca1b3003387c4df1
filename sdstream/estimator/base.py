"""The base class of every estimator: `Hooks`, `Schema`, `Saving`, `Learning` and `Replaying`."""

from typing import Any

from sdstream.errors import InputError
from sdstream.estimator.answers import Answers as Answers
from sdstream.estimator.hooks import Classes as Classes
from sdstream.estimator.kinds import KINDS, loads
from sdstream.estimator.replay import Replaying
from sdstream.explain.notebook import model_html
from sdstream.inputs.batches import read_batch


class Estimator(Replaying):
    """A classifier that is a pure function of its settings and of what it was told."""

    @property
    def _multiclass(self) -> bool:
        return True

    def room(self) -> int:
        """How many rows can be learned now without waiting for background work."""
        return 1 << 30

    @property
    def _raw_memory_usage(self) -> int:
        return int(self.describe()["memory_bytes"])

    def _repr_html_(self) -> str:
        return model_html(type(self).__name__, self.describe())

    def describe(self) -> dict[str, Any]:
        """The model's kind, settings and size, as plain data."""
        return {
            "kind": self.kind,
            "settings": self.settings,
            "rows_learned": self.rows_learned,
            "classes": list(self.classes),
            "features": len(self._columns.slots),
            "memory_bytes": self._memory_bytes() if self.classes else 0,
        }

    def clone(self, new_params: Any = None, include_attributes: bool = False) -> Any:
        """A new model with the same settings; with `include_attributes`, a copy of this one."""
        if include_attributes and new_params:
            raise InputError("a model's settings cannot change once it has learned")
        return (
            loads(self.to_bytes(), type(self)) if include_attributes else super().clone(new_params)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        cls = type(self)
        is_subclass = f"{cls.__module__}:{cls.__name__}" != KINDS[self.kind]
        return loads, (self.to_bytes(), cls if is_subclass else None)

    @classmethod
    def warm_up(cls) -> None:
        """Compile, or load from the cache, every kernel that this kind of model calls."""
        model = cls(balanced=True)
        rows = [{"a": i % 7, "b": "xyz"[i % 3], "c": i % 11} for i in range(160)]
        model.predict_then_learn_many(rows, [i % 3 for i in range(160)], w=range(160))
        model.learn_one(rows[0], 3)
        model.predict_one(rows[0])
        model.predict_many(rows)
        model.answer_batch(read_batch(rows), votes=True, reasons=True)
        model.erase("b", ["x"])
        loads(model.to_bytes(), cls)
