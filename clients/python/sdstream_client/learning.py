"""The operations that learn and predict. They take and return what a model in the process does."""

from collections.abc import Callable, Iterable
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, Literal, TypeVar

from sdstream.errors import InputError
from sdstream.explain.explanation import Explanation, Rule
from sdstream.inputs.batches import Floats, read_batch, read_labels, read_weights
from sdstream.inputs.frames import labels_like, probabilities_like
from sdstream.inputs.nesting import flatten
from sdstream.inputs.rows import (
    Label,
    Name,
    check_classes,
    read_label,
    read_name,
    read_row,
    read_weight,
)
from sdstream.protocol.codec import Message
from sdstream.protocol.errors import DaemonError, UnknownModelError
from sdstream.protocol.values import USUAL_REASONS, read_id, read_reasons, read_top
from sdstream_client.base import BaseClient, operation
from sdstream_client.link import Plan
from sdstream_client.splitting import Rows, join_predictions, pipeline, read_ids

T = TypeVar("T")
Id = str | int
Reasons = dict[Name, float]

_label = itemgetter("label")


def _probabilities(result: Message) -> dict[Any, float]:
    return dict(zip(result["classes"], result["proba"], strict=True))


def _with_nulls(x: Any) -> dict[Name, Any]:
    """The checked row. Its missing values stay, since alerts tell them from absent names.

    >>> _with_nulls({"amount": "N/A", "shop": {"town": "Cork"}})
    {'amount': None, 'shop.town': 'Cork'}
    """
    row = read_row(x)
    if type(x) is dict and row.keys() == x.keys():
        return row
    return dict.fromkeys(map(read_name, flatten(x))) | row


def _event(result: Message) -> Message:
    event = result | {"proba": _probabilities(result)}
    del event["classes"]
    return event


def _importances(result: Message) -> dict[Name, float]:
    return dict(zip(map(_tuples, result["names"]), result["importances"], strict=True))


def _neighbours(result: Message) -> list[SimpleNamespace]:
    return [
        SimpleNamespace(**near | {"x": {_tuples(name): value for name, value in near["x"]}})
        for near in result["neighbours"]
    ]


def _tuples(name: Any) -> Any:
    return tuple(map(_tuples, name)) if isinstance(name, list) else name


def _join_reasons(results: list[Message]) -> list[Reasons]:
    return [
        reasons
        for result in results
        for reasons in result.get("reasons") or [{} for _ in range(result["rows"])]
    ]


class Outcomes(list[str]):
    """What became of each label. `corrected` counts those that replaced another."""

    corrected = 0


class Learning(BaseClient):
    # One row

    @operation
    def learn_one(self, x: Any, y: Any, w: float = 1.0) -> Plan[None]:
        """Learn that row `x` has class `y`. Returns once the row is on the daemon's disk."""
        return self._call(
            "write", {"op": "learn", "x": read_row(x), "y": read_label(y), "w": read_weight(w)}
        )

    @operation
    def predict_one(self, x: Any, *, id: Id | None = None, reasons: int = 0) -> Plan[Any]:
        """The likeliest class, or None before anything is learned.

        With an `id` the daemon keeps the row, until `label` gives its class. With `reasons`, the
        result is a pair: the answer, and that many features with their signed shares in it.
        """
        return self._predict_one(x, id, reasons, _label)

    @operation
    def predict_proba_one(self, x: Any, *, id: Id | None = None, reasons: int = 0) -> Plan[Any]:
        """The probability of every class seen so far. The options are those of `predict_one`."""
        return self._predict_one(x, id, reasons, _probabilities)

    @operation
    def reasons_one(self, x: Any, top: int = USUAL_REASONS) -> Plan[Reasons]:
        """The features that weigh most in the answer for `x`, with their signed shares."""
        message = {"op": "predict", "x": read_row(x), "reasons": read_top(top)}
        return self._call("ask", message, lambda result: dict(result.get("reasons") or {}))

    def _predict_one(
        self, x: Any, id: Id | None, reasons: int, plain: Callable[[Message], Any]
    ) -> Plan[Any]:
        message: Message = {"op": "predict", "x": _with_nulls(x)}
        answer = plain
        if reasons:
            message["reasons"] = read_reasons(reasons)

            def answer(result: Message) -> Any:
                return plain(result), result.get("reasons") or {}

        if id is None:
            return self._call("ask", message, answer)
        message["id"] = read_id(id)
        return self._keep(message, answer)

    def _keep(self, message: Message, answer: Callable[[Message], T]) -> Plan[T]:
        try:
            return (yield from self._call("write", message, answer))
        except DaemonError as error:
            if error.prediction is not None:
                error.details["prediction"] = answer(error.prediction)
            raise

    @operation
    def label(self, id: Id, y: Any, w: float = 1.0) -> Plan[None]:
        """Give the class of the row that was predicted with this `id`, or correct it."""
        return self._call(
            "write",
            {"op": "label", "id": read_id(id), "y": read_label(y), "w": read_weight(w)},
        )

    @operation
    def lookup(self, id: Id) -> Plan[Message]:
        """The decision on record for an id: `x`, `proba`, `reasons`, `labels`, `state` and more."""
        return self._call("read", {"op": "lookup", "id": read_id(id)}, _event)

    @operation
    def review(self, top: int = 100, by: Literal["risk", "doubt"] = "risk") -> Plan[list[Message]]:
        """The waiting events that are most worth a person's time, each as `lookup` gives it."""
        if by not in ("risk", "doubt"):
            raise InputError(f"by must be 'risk' or 'doubt', not {by!r}")
        message = {"op": "review", "top": read_top(top), "by": by}
        return list(map(_event, (yield from self._call("read", message, itemgetter("events")))))

    # Many rows

    @operation
    def learn_many(self, X: Any, y: Any, w: Any = None, *, once: str | None = None) -> Plan[None]:
        """Learn a dataframe, 2-D array or list of rows, of any length.

        All of it is checked before any is sent. If the call is cut off, the error's
        `acknowledged` says how many leading rows are stored.

        `once` names this batch. Any process can repeat the call at any time, and only the rows
        that the model lacks are learned. Other rows under the same name are refused.
        """
        rows = _labelled(X, y, w)
        yield from self._send({"op": "learn_many"}, rows, once)

    @operation
    def predict_then_learn_many(self, X: Any, y: Any, w: Any = None) -> Plan[Any]:
        """Learn the rows, and return each one's label as predicted just before learning it."""
        results = yield from self._send({"op": "predict_then_learn"}, _labelled(X, y, w))
        return labels_like(X, *join_predictions(results))

    @operation
    def predict_many(
        self, X: Any, *, ids: Iterable[Id] | None = None, reasons: int = 0
    ) -> Plan[Any]:
        """Each row's likeliest class: a series like `X`'s columns, or an array.

        With `reasons`, the result is a pair: that, and a list with each row's reasons.
        """
        return self._predict_many(
            X, ids, False, reasons, lambda *answer: (labels_like(X, *answer),)
        )

    @operation
    def predict_proba_many(
        self, X: Any, *, ids: Iterable[Id] | None = None, reasons: int = 0
    ) -> Plan[Any]:
        """A column per class: a frame like `X`, or an array in the order of `classes()`."""
        return self._predict_many(
            X, ids, True, reasons, lambda *answer: (probabilities_like(X, *answer),)
        )

    @operation
    def predict_batch(
        self, X: Any, *, ids: Iterable[Id] | None = None, reasons: int = 0
    ) -> Plan[Any]:
        """The classes, an array of probabilities with a column for each, and any reasons."""
        return self._predict_many(X, ids, True, reasons, lambda *answer: answer)

    @operation
    def reasons_many(self, X: Any, top: int = USUAL_REASONS) -> Plan[list[Reasons]]:
        """`reasons_one` for each row."""
        batch = read_batch(X)
        request = {"op": "predict_many", "reasons": read_top(top)}
        return _join_reasons((yield from self._send(request, Rows(len(batch), batch))))

    def _predict_many(
        self,
        X: Any,
        ids: Iterable[Id] | None,
        proba: bool,
        reasons: int,
        answer: Callable[[list[Label], Floats], tuple[Any, ...]],
    ) -> Plan[Any]:
        batch = read_batch(X)
        rows = Rows(len(batch), batch, ids=None if ids is None else read_ids(ids, batch))
        request = {"op": "predict_many", "proba": proba, "reasons": read_reasons(reasons)}
        try:
            results = yield from self._send(request, rows)
        except DaemonError as error:
            if error.prediction is not None:  # it covers one chunk, and the caller needs them all
                error.details["prediction"] = yield from self._predict_many(
                    batch, None, proba, reasons, answer
                )
            raise
        parts = answer(*join_predictions(results)) + ((_join_reasons(results),) if reasons else ())
        return parts[0] if len(parts) == 1 else parts

    @operation
    def label_many(self, ids: Iterable[Id], y: Any, w: Any = None) -> Plan[Outcomes]:
        """Label many rows. Returns for each id `ok`, or why not as an error code."""
        checked = read_ids(ids)
        n = len(checked)
        rows = Rows(n, None, read_labels(y, n), read_weights(w, n), checked)
        results = yield from self._send({"op": "label_many"}, rows)
        outcomes = Outcomes(outcome for result in results for outcome in result["results"])
        outcomes.corrected = sum(result.get("corrected", 0) for result in results)
        return outcomes

    def _send(self, request: Message, rows: Rows, once: str | None = None) -> Plan[list[Message]]:
        chunks = rows.cut()
        if rows.labels is not None and len(chunks) > 1:
            # The daemon checks each chunk alone, so a late one's labels could be refused too late.
            check_classes([*(yield from self._classes()), *rows.labels.values])
        writes = rows.labels is not None or rows.ids is not None
        route = self._router.to_writer if writes else self._router.to_any
        request["model"] = self.model
        if once is not None:
            request["once"] = {"name": str(once), "digest": rows.digest(chunks)}
        return (
            yield from route(self.model, lambda link: pipeline(link, request, rows, chunks, writes))
        )

    # What the model knows

    @operation
    def classes(self) -> Plan[list[Label]]:
        """The classes seen so far, sorted. A model that does not exist has none."""
        return self._classes()

    def _classes(self) -> Plan[list[Label]]:
        try:
            return list((yield from self._call("read", {"op": "classes"}, itemgetter("classes"))))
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
