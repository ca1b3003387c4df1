"""Predicting, learning and labelling."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from sdstream.errors import InputError
from sdstream.inputs.batches import Batch, Table
from sdstream.inputs.rows import Label, check_classes, read_label, read_row, read_weight
from sdstream.protocol import codec, errors
from sdstream_daemon.labels import events, order
from sdstream_daemon.models.model import Model, breathe
from sdstream_daemon.models.registry import Change, Commit, Registry
from sdstream_daemon.request import Request
from sdstream_daemon.storage import records
from sdstream_daemon.storage.entries import Lesson
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.store import Db

ROWS_PER_BREATH = 128
MAX_TOP = 1000

_LABEL_ERRORS = {
    errors.UnknownIdError.code: "no prediction was made with the id {!r}",
    errors.ExpiredIdError.code: "the row with the id {!r} waited too long for its label",
    errors.AlreadyLearnedError.code: "the row with the id {!r} has already been learned",
}

# The result of a prediction, the classes it knew, and each id with its row and probabilities.
Answer = tuple[codec.Message, Sequence[Label], list[tuple[str, bytes, bytes]]]


def predict(registry: Registry, request: Request) -> codec.Message:
    return _predict(registry.find(request.model), codec.field(request.fields, "x", dict))


def _predict(model: Model, x: Any) -> codec.Message:
    answer = model.estimator.predict_proba_one(x)
    classes, proba = list(answer), list(answer.values())
    label = classes[proba.index(max(proba))] if proba else None
    return {"label": label, "classes": classes, "proba": proba}


async def predict_many(registry: Registry, request: Request) -> codec.Message:
    full = codec.field(request.fields, "proba", bool, False)
    batch = codec.unpack_batch(request.fields.get("X"))
    return codec.pack_predictions(*await registry.find(request.model).predict(batch), full)


async def predict_with_id(registry: Registry, request: Request) -> Any:
    event, x = codec.read_id(request.fields["id"]), read_row(codec.field(request.fields, "x", dict))

    async def answer(model: Model) -> Answer:
        result = _predict(model, x)
        proba = np.array(result["proba"], "<f8").tobytes()
        return result, result["classes"], [(event, codec.encode(x), proba)]

    return await _remember(registry, request, answer)


async def predict_with_ids(registry: Registry, request: Request) -> Any:
    full = codec.field(request.fields, "proba", bool, False)
    ids, batch = codec.unpack_ids(request.fields), codec.unpack_batch(request.fields.get("X"))
    if len(ids) != len(batch):
        raise InputError(f"there are {len(batch):,} rows but {len(ids):,} ids")

    async def answer(model: Model) -> Answer:
        classes, proba = await model.predict(batch)
        given = [row.tobytes() for row in proba.astype("<f8")]
        rows = list(zip(ids, await _pack_rows(batch), given, strict=True))
        return codec.pack_predictions(classes, proba, full), classes, rows

    return await _remember(registry, request, answer)


async def _pack_rows(batch: Batch) -> list[bytes]:
    packed, size = [], 0
    for i in range(len(batch)):
        packed.append(codec.encode(batch.row(i) if isinstance(batch, Table) else batch[i]))
        # A table names its columns once, and the stored rows each repeat them.
        if (size := size + len(packed[-1])) > 16 * codec.MAX_MESSAGE_BYTES:
            raise errors.OverLimitError("these rows are over 16 times the message_bytes limit")
        if i % ROWS_PER_BREATH == ROWS_PER_BREATH - 1:
            await breathe()
    return packed


async def _remember(
    registry: Registry, request: Request, answer: Callable[[Model], Awaitable[Answer]]
) -> Any:
    result = None

    async def prepare(model: Model) -> Change:
        nonlocal result
        result, classes, rows = await answer(model)
        now, packed = time.time(), codec.encode(classes)

        def change(db: Db) -> Commit:
            events.remember(db, model.id, now, packed, rows)
            return Commit(result, due_by=now + model.policy.horizon)

        return change

    try:
        return await registry.write(request, prepare, create=True)
    except errors.DaemonError as error:
        if result:
            error.details["prediction"] = result
        raise


async def learn(registry: Registry, request: Request) -> Any:
    codec.field(request.fields, "proba", bool, False)
    lesson = Lesson.read(request.fields)
    result = None if lesson.asked_by else {"rows": len(lesson.batch)}

    async def prepare(model: Model) -> Change:
        labels = lesson.named()
        known = set(model.estimator.classes).issuperset(labels)

        def change(db: Db) -> Commit:
            if not known:
                record = Record.load(db, model.id)
                check_classes(list(dict.fromkeys([*record.classes, *labels])))
                record.claim(lesson.taught())
                record.save(db)
            position = records.append(db, model.id, request.data)
            return Commit(result, [(position, request.data)], parsed=lesson)

        return change

    return await registry.write(request, prepare, create=True)


async def label(registry: Registry, request: Request) -> Any:
    fields = request.fields
    event, weight = codec.read_id(fields.get("id")), 1 if fields.get("w") is None else fields["w"]

    def result(codes: list[str]) -> codec.Message:
        if (code := codes[0]) != events.OK:
            raise errors.error_from({"code": code, "message": _LABEL_ERRORS[code].format(event)})
        return {}

    labels = [(event, read_label(fields.get("y")), read_weight(weight))]
    return await _label(registry, request, labels, result)


async def label_many(registry: Registry, request: Request) -> Any:
    ids = codec.unpack_ids(request.fields)
    y = codec.unpack_labels(request.fields, len(ids))
    w = codec.unpack_weights(request.fields, len(ids))
    weights = [1.0] * len(ids) if w is None else w.tolist()
    labels = list(zip(ids, [y.values[code] for code in y.codes.tolist()], weights, strict=True))
    return await _label(registry, request, labels, lambda codes: {"results": codes})


async def _label(
    registry: Registry,
    request: Request,
    labels: list[tuple[str, Label, float]],
    result: Callable[[list[str]], codec.Message],
) -> Any:
    async def prepare(model: Model) -> Change:
        def change(db: Db) -> Commit:
            record, now = Record.load(db, model.id), time.time()
            answer = result(events.label(db, record, now, labels))
            release = order.advance(db, record, now)
            return Commit(answer, release.lessons, release.due)

        return change

    answer = await registry.write(request, prepare, create=False)
    await registry.catch_up(request.model)
    return answer


def explain(registry: Registry, request: Request) -> Any:
    x = codec.field(request.fields, "x", dict)
    return _method(registry, request, "explain_one")(x, top=_top(request, 5)).to_dict()


async def neighbours(registry: Registry, request: Request) -> codec.Message:
    x = codec.field(request.fields, "x", dict)
    found = _method(registry, request, "neighbours")(x, top=_top(request, 5))
    return {"neighbours": [vars(near) | {"x": list(near.x.items())} for near in found]}


async def importances(registry: Registry, request: Request) -> codec.Message:
    found = _method(registry, request, "feature_importances")()
    return {"names": list(found), "importances": list(found.values())}


async def rules(registry: Registry, request: Request) -> codec.Message:
    found = _method(registry, request, "strongest_rules")(_top(request, 10))
    return {"rules": [rule.to_dict() for rule in found]}


def _method(registry: Registry, request: Request, name: str) -> Any:
    estimator = registry.find(request.model).estimator
    if not hasattr(estimator, name):
        raise errors.UnsupportedError(f"a model of kind {estimator.kind!r} has no {name}")
    return getattr(estimator, name)


def _top(request: Request, default: int) -> int:
    top: int = codec.field(request.fields, "top", int, default)
    if not 0 <= top <= MAX_TOP:
        raise InputError(f"top must be from 0 to {MAX_TOP:,}")
    return top
