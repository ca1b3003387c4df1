"""The operations that learn and predict. They take and return what a model in the process does."""

import contextlib
from collections.abc import Callable, Iterable
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, TypeVar

from sdstream.explain.explanation import Explanation, Rule
from sdstream.inputs.batches import Floats, read_batch, read_labels, read_weights
from sdstream.inputs.frames import labels_like, probabilities_like
from sdstream.inputs.rows import Label, Name, check_classes, read_label, read_row, read_weight
from sdstream.protocol import codec
from sdstream.protocol.codec import Message
from sdstream.protocol.errors import DaemonError, UnknownModelError
from sdstream_client.base import BaseClient, operation
from sdstream_client.link import Link, Plan
from sdstream_client.splitting import Rows, join_predictions, pipeline, read_ids

T = TypeVar("T")
Id = str | int


_label = itemgetter("label")


def _probabilities(result: Message) -> dict[Any, float]:
    return dict(zip(result["classes"], result["proba"], strict=True))


def _importances(result: Message) -> dict[Name, float]:
    return dict(zip(map(_tuples, result["names"]), result["importances"], strict=True))


def _neighbours(result: Message) -> list[SimpleNamespace]:
    return [
        SimpleNamespace(**near | {"x": {_tuples(name): value for name, value in near["x"]}})
        for near in result["neighbours"]
    ]


def _tuples(name: Any) -> Any:
    return tuple(map(_tuples, name)) if isinstance(name, list) else name


class Learning(BaseClient):
    # One row

    @operation
    def learn_one(self, x: Any, y: Any, w: float = 1.0) -> Plan[None]:
        """Learn that row `x` has class `y`. Returns once the row is on the daemon's disk."""
        return self._call(
            "write", {"op": "learn", "x": read_row(x), "y": read_label(y), "w": read_weight(w)}
        )

    @operation
    def predict_one(self, x: Any, *, id: Id | None = None) -> Plan[Any]:
        """The likeliest class, or None before anything is learned.

        With an `id` the daemon keeps the row, until `label` gives its class.
        """
        return self._predict_one(x, id, _label)

    @operation
    def predict_proba_one(self, x: Any, *, id: Id | None = None) -> Plan[dict[Any, float]]:
        """The probability of every class seen so far. An `id` works as in `predict_one`."""
        return self._predict_one(x, id, _probabilities)

    def _predict_one(self, x: Any, id: Id | None, answer: Callable[[Message], T]) -> Plan[T]:
        message = {"op": "predict", "x": read_row(x)}
        if id is None:
            return self._call("ask", message, answer)
        return self._keep(message | {"id": codec.read_id(id)}, answer)

    def _keep(self, message: Message, answer: Callable[[Message], T]) -> Plan[T]:
        try:
            return (yield from self._call("write", message, answer))
        except DaemonError as error:
            if error.prediction is not None:
                error.details["prediction"] = answer(error.prediction)
            raise

    @operation
    def label(self, id: Id, y: Any, w: float = 1.0) -> Plan[None]:
        """Give the class of the row that was predicted with this `id`."""
        return self._call(
            "write",
            {"op": "label", "id": codec.read_id(id), "y": read_label(y), "w": read_weight(w)},
        )

    # Many rows

    @operation
    def learn_many(self, X: Any, y: Any, w: Any = None, *, once: str | None = None) -> Plan[None]:
        """Learn a dataframe, 2-D array or list of rows, of any length.

        All of it is checked before any is sent. If the call is cut off, the error's
        `acknowledged` says how many leading rows are stored.

        `once` is a unique name for this batch. For a day, any process can repeat the call with the
        same name and rows, and only the rows not yet stored are learned.
        """
        rows = _labelled(X, y, w)
        yield from self._send({"op": "learn_many"}, rows, once)

    @operation
    def predict_then_learn_many(self, X: Any, y: Any, w: Any = None) -> Plan[Any]:
        """Learn the rows, and return each one's label as predicted just before learning it."""
        results = yield from self._send({"op": "predict_then_learn"}, _labelled(X, y, w))
        return labels_like(X, *join_predictions(results))

    @operation
    def predict_many(self, X: Any, *, ids: Iterable[Id] | None = None) -> Plan[Any]:
        """Each row's likeliest class: a series like `X`'s columns, or an array."""
        return self._predict_many(X, ids, False, lambda *answer: labels_like(X, *answer))

    @operation
    def predict_proba_many(self, X: Any, *, ids: Iterable[Id] | None = None) -> Plan[Any]:
        """A column per class: a frame like `X`, or an array in the order of `classes()`."""
        return self._predict_many(X, ids, True, lambda *answer: probabilities_like(X, *answer))

    @operation
    def predict_batch(
        self, X: Any, *, ids: Iterable[Id] | None = None
    ) -> Plan[tuple[list[Label], Floats]]:
        """The classes, and an array of probabilities with a column for each."""
        return self._predict_many(X, ids, True, lambda classes, proba: (classes, proba))

    def _predict_many(
        self,
        X: Any,
        ids: Iterable[Id] | None,
        proba: bool,
        answer: Callable[[list[Label], Floats], T],
    ) -> Plan[T]:
        batch = read_batch(X)
        rows = Rows(len(batch), batch, ids=None if ids is None else read_ids(ids, batch))
        try:
            results = yield from self._send({"op": "predict_many", "proba": proba}, rows)
        except DaemonError as error:
            if error.prediction is not None:  # it covers one chunk, and the caller needs them all
                error.details["prediction"] = yield from self._predict_many(
                    batch, None, proba, answer
                )
            raise
        return answer(*join_predictions(results))

    @operation
    def label_many(self, ids: Iterable[Id], y: Any, w: Any = None) -> Plan[list[str]]:
        """Label many rows. Returns for each id `ok`, or why not as an error code."""
        checked = read_ids(ids)
        n = len(checked)
        rows = Rows(n, None, read_labels(y, n), read_weights(w, n), checked)
        results = yield from self._send({"op": "label_many"}, rows)
        return [outcome for result in results for outcome in result["results"]]

    def _send(self, request: Message, rows: Rows, once: str | None = None) -> Plan[list[Message]]:
        chunks = rows.cut()
        if rows.labels is not None and len(chunks) > 1:
            # The daemon checks each chunk alone, so a late one's labels could be refused too late.
            check_classes([*(yield from self._classes()), *rows.labels.values])
        writes = rows.labels is not None or rows.ids is not None
        route = self._router.to_writer if writes else self._router.to_any
        request["model"] = self.model

        def work(link: Link) -> Plan[list[Message]]:
            token = None if once is None else codec.encode([self.model, once, rows.n_rows])
            with link.posing_as(token) if token else contextlib.nullcontext():
                return (yield from pipeline(link, request, rows, chunks, writes))

        return (yield from route(self.model, work))

    # What the model knows

    @operation
    def classes(self) -> Plan[list[Label]]:
        """The classes seen so far, first seen first. A model that does not exist has none."""
        return self._classes()

    def _classes(self) -> Plan[list[Label]]:
        try:
            message = {"op": "predict", "x": {}}
            return list((yield from self._call("read", message, itemgetter("classes"))))
        except UnknownModelError:
            return []

    @operation
    def explain_one(self, x: Any, top: int = 5) -> Plan[Explanation]:
        """Why the model predicts what it does for `x`."""
        message = {"op": "explain", "x": read_row(x), "top": top}
        return self._call("ask", message, Explanation.from_dict)

    @operation
    def neighbours(self, x: Any, top: int = 5) -> Plan[list[SimpleNamespace]]:
        """The stored rows with most say in a neighbour rule's answer for `x`.

        Each has the `row_number`, `x`, `y`, `distance` and `share` that the rule itself gives.
        """
        return self._call("ask", {"op": "neighbours", "x": read_row(x), "top": top}, _neighbours)

    @operation
    def feature_importances(self) -> Plan[dict[Name, float]]:
        """How much the model relies on each feature."""
        return self._call("ask", {"op": "importances"}, _importances)

    @operation
    def strongest_rules(self, top: int = 10) -> Plan[list[Rule]]:
        """Up to `top` rules for each class."""
        result = yield from self._call("ask", {"op": "rules", "top": top}, itemgetter("rules"))
        return [Rule.from_dict(rule) for rule in result]


def _labelled(X: Any, y: Any, w: Any) -> Rows:
    batch = read_batch(X)
    return Rows(len(batch), batch, read_labels(y, len(batch)), read_weights(w, len(batch)))
