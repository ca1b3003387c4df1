"""Predictions with ids, their labels, and the record of both."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sdstream.explain.explanation import heaviest
from sdstream.history.settings import read_times
from sdstream.inputs.batches import Batch, Table
from sdstream.inputs.rows import Label, Moment, Row
from sdstream.protocol import codec, errors
from sdstream.protocol import operations as ops
from sdstream.protocol.codec import Message
from sdstream.protocol.limits import MAX_MESSAGE_BYTES
from sdstream_daemon.commands import handles
from sdstream_daemon.labels import events, lookup, order, upkeep
from sdstream_daemon.labels.ledger import State
from sdstream_daemon.models.model import Answered, Model
from sdstream_daemon.models.pace import in_thread
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.storage.transaction import Change, Transaction

KEPT_REASONS = 5
GATHERED_FEATURES = 256  # a wider row is a write of its own, so that a group stays small
QUICK_ROWS = 256  # that are packed without leaving the event loop
PACKED_CELLS = 1 << 12  # of a table, at a time
# A table names its columns once, and the stored rows each repeat them.
MAX_STORED_BYTES = 16 * MAX_MESSAGE_BYTES

_UNKNOWN_ID = "no prediction with the id {!r} is on record"
_LABEL_ERRORS = {
    errors.UnknownIdError.code: _UNKNOWN_ID,
    errors.ExpiredIdError.code: "the row with the id {!r} waited too long for its label",
}


@handles(ops.PredictWithId)
def predict(registry: Registry, request: ops.PredictWithId) -> asyncio.Future[Any]:
    gather = len(request.x) <= GATHERED_FEATURES
    return registry.write(request, _prepare_rows, create=True, gather=gather)


async def _prepare_rows(
    registry: Registry, model: Model, requests: list[ops.PredictWithId]
) -> Change:
    ids, rows = [request.id for request in requests], [request.x for request in requests]
    answers, change = await _serve(registry, model, ids, rows, max(r.reasons for r in requests))
    # As they were sent, so that a null differs from an absent name.
    model.monitor.served([r.sent for r in requests], answers.classes, answers.proba)
    classes = answers.classes
    for i, (request, proba) in enumerate(zip(requests, answers.proba.tolist(), strict=True)):
        label = classes[proba.index(max(proba))] if proba else None
        request.prediction = {"label": label, "classes": classes, "proba": proba}
        if request.reasons and answers.shares is not None:
            [reasons] = heaviest(answers.features, answers.shares[i : i + 1], request.reasons)
            request.prediction["reasons"] = reasons
    return lambda tx: change(tx) or [request.prediction for request in requests]


@handles(ops.PredictWithIds)
def predict_many(registry: Registry, request: ops.PredictWithIds) -> asyncio.Future[Any]:
    return registry.write(request, _prepare_batch, create=True)


async def _prepare_batch(
    registry: Registry, model: Model, requests: list[ops.PredictWithIds]
) -> Change:
    [request] = requests
    answers, change = await _serve(registry, model, request.ids, request.X, request.reasons)
    model.monitor.served(request.X, answers.classes, answers.proba)

    def pack() -> Message:
        reasons = None
        if request.reasons and answers.shares is not None:
            reasons = heaviest(answers.features, answers.shares, request.reasons)
        return codec.pack_predictions(answers.classes, answers.proba, request.proba, reasons)

    request.prediction = await _run(len(request.X), pack)
    return lambda tx: change(tx) or [request.prediction]


async def _run(n_rows: int, work: Callable[[], Any]) -> Any:
    return work() if n_rows <= QUICK_ROWS else await in_thread(work)


async def _serve(
    registry: Registry, model: Model, ids: list[str], batch: Batch, n_reasons: int
) -> tuple[Answered, Change]:
    """Observe and answer the rows. The change keeps them for their labels."""
    estimator = model.estimator
    if n_reasons and not estimator.has_shares:
        raise errors.UnsupportedError(f"a model of kind {estimator.kind!r} gives no reasons")
    column = getattr(estimator, "time", None)
    stamps = None if column is None else read_times(batch, column)
    served = batch if estimator.history is None else await _observe(registry, model, ids, batch)
    revision = model.revision
    is_informed = estimator.rows_learned >= events.INFORMED_ROWS and not estimator.balanced
    answers = await model.answer(served, votes=True, reasons=True)

    def pack() -> events.Events:
        reasons = None
        if answers.shares is not None:
            reasons = codec.encode_each(heaviest(answers.features, answers.shares, KEPT_REASONS))
        head = ids, _pack_rows(served), answers.classes, answers.proba
        informed = is_informed and len(answers.classes) > 1
        return events.Events(*head, informed, stamps, answers.votes, reasons, revision)

    new = await _run(len(batch), pack)

    def change(tx: Transaction) -> None:
        with upkeep.ledger_of(registry, model, tx) as ledger:
            events.remember(ledger, new)

    return answers, change


async def _observe(registry: Registry, model: Model, ids: list[str], batch: Batch) -> Batch:
    """The rows with their history features. A repeated id is not counted, and keeps its own."""
    history = model.estimator.history
    assert history is not None
    stored = await registry.store.run(lambda db: events.stored_rows(db, model.id, ids))
    if not stored and len(set(ids)) == len(ids):
        return await model.observe(batch)
    rows: list[Row] = await _run(len(batch), lambda: _rows_of(batch))
    new = await _run(len(rows), lambda: events.find_new(ids, rows, stored, history.is_feature))
    observed = await model.observe([rows[i] for i in new])

    def join() -> list[Row]:
        by_id = dict(zip([ids[i] for i in new], _rows_of(observed), strict=True))
        return [by_id[event] if event in by_id else codec.decode(stored[event]) for event in ids]

    joined: list[Row] = await _run(len(rows), join)
    return joined


def _rows_of(batch: Batch) -> list[Row]:
    if not isinstance(batch, Table):
        return batch
    names = batch.names
    rows: list[Row] = [dict(zip(names, values, strict=True)) for values in batch.numbers.tolist()]
    is_missing = np.isnan(batch.numbers)
    for name in batch.dates:
        for row in rows:
            row[name] = Moment(row[name])
    for j, column in batch.texts.items():
        is_missing[:, j] &= column.codes < 0
        for row, code in zip(rows, column.codes.tolist(), strict=True):
            if code >= 0:
                row[names[j]] = column.values[code]
    for i, j in np.argwhere(is_missing).tolist():
        del rows[i][names[j]]
    return rows


def _pack_rows(batch: Batch) -> list[bytes]:
    if not isinstance(batch, Table):
        return codec.encode_each(batch)
    packed, size, step = [], 0, max(PACKED_CELLS // (len(batch.names) + 1), 1)
    for start in range(0, len(batch), step):
        packed += (part := codec.encode_each(_rows_of(batch[start : start + step])))
        if (size := size + sum(map(len, part))) > MAX_STORED_BYTES:
            raise errors.OverLimitError("these rows are over 16 times the message_bytes limit")
    return packed


@handles(ops.GiveLabel)
def label(registry: Registry, request: ops.GiveLabel) -> asyncio.Future[Any]:
    return _caught_up(registry, request.model, registry.write(request, _prepare_label, gather=True))


async def _prepare_label(registry: Registry, model: Model, requests: list[ops.GiveLabel]) -> Change:
    def result(event: str, receipt: events.Receipt) -> Message | errors.DaemonError:
        if receipt.code == events.OK:
            return {"corrected": True} if receipt.corrected else {}
        message = _LABEL_ERRORS[receipt.code].format(event)
        return errors.error_from({"code": receipt.code, "message": message})

    labels = [(request.id, request.y, request.w) for request in requests]
    ids = [request.id for request in requests]
    return lambda tx: list(map(result, ids, _label(registry, model, tx, labels)))


@handles(ops.LabelMany)
def label_many(registry: Registry, request: ops.LabelMany) -> asyncio.Future[Any]:
    return _caught_up(registry, request.model, registry.write(request, _prepare_labels))


async def _prepare_labels(
    registry: Registry, model: Model, requests: list[ops.LabelMany]
) -> Change:
    [request] = requests
    weights = [1.0] * len(request.ids) if request.w is None else request.w.tolist()
    y = [request.y.values[code] for code in request.y.codes.tolist()]

    def change(tx: Transaction) -> list[Message]:
        receipts = _label(
            registry, model, tx, list(zip(request.ids, y, weights, strict=True)), request.more
        )
        results = [receipt.code for receipt in receipts]
        return [{"results": results, "corrected": sum(r.corrected for r in receipts)}]

    return change


def _label(
    registry: Registry,
    model: Model,
    tx: Transaction,
    labels: list[tuple[str, Label, float]],
    more: bool = False,
) -> list[events.Receipt]:
    if not tx.record.labels:
        return [events.Receipt(errors.UnknownIdError.code)] * len(labels)
    with upkeep.ledger_of(registry, model, tx) as ledger:
        receipts = events.label(ledger, labels)
        order.after_labels(ledger, more)
    return receipts


def _caught_up(registry: Registry, name: str, write: asyncio.Future[Any]) -> asyncio.Future[Any]:
    """The write's result, once the rows that it released beyond its own step are learned too."""
    reply = write.get_loop().create_future()

    def pass_on(_: object) -> None:
        if error := write.exception():
            reply.set_exception(error)
        elif (model := registry.models.get(name)) and not model.due:
            work = upkeep.start_work(registry, model)
            work.add_done_callback(lambda _: reply.set_result(write.result()))
        else:
            reply.set_result(write.result())

    write.add_done_callback(pass_on)
    return reply


@handles(ops.Release)
def release(registry: Registry, request: ops.Release) -> asyncio.Task[Message]:
    async def run() -> Message:
        async with registry.gate(request.model):
            model = registry.find(request.model)

        before = State.of(model.record).n_learned
        await upkeep.catch_up(registry, model)

        def step(tx: Transaction) -> int:
            with upkeep.ledger_of(registry, model, tx) as ledger:
                return order.release(ledger)

        total = max(State.of(model.record).n_learned - before, 0)
        while model.record.labels and (n_rows := await registry.transact(model, step)):
            total += n_rows
        async with registry.gate(request.model):
            await registry.edit(request, registry.find(request.model), result={"rows": total})
        return {"rows": total}

    return registry.in_order(request.model, run())


@handles(ops.Lookup)
async def look_up(registry: Registry, request: ops.Lookup) -> Message:
    async with registry.gate(request.model):  # so that the record agrees with the tables
        record = registry.find(request.model, sound=False).record
        pending = registry.store.run(lambda db: lookup.find(db, record, request.id))
    if (found := await pending) is None:
        raise errors.UnknownIdError(_UNKNOWN_ID.format(request.id))
    return found


@handles(ops.Review)
async def review(registry: Registry, request: ops.Review) -> Message:
    model = registry.find(request.model, sound=False)
    state, top = State.of(model.record), request.top
    per_class = model.monitor.scores.summary()["per_class"]
    usual = lookup.usual_class(model.record, {row["label"]: row["rows"] for row in per_class})
    keys, scores = np.zeros(0, np.int64), np.zeros(0)
    for after in range(state.settled, state.last if top else 0, lookup.REVIEW_STEP):
        last = min(after + lookup.REVIEW_STEP, state.last)
        step = partial(lookup.scored, after=after, last=last, by=request.by, usual=usual)
        new_keys, new_scores = await registry.store.run(step)
        keys, scores = np.append(keys, new_keys), np.append(scores, new_scores)
        best = np.argsort(-scores, kind="stable")[:top]
        keys, scores = keys[best], scores[best]
    async with registry.gate(request.model):
        if registry.find(request.model, sound=False) is not model:
            raise errors.UnknownModelError(f"model {request.model!r} has been dropped")
        record = model.record
        pending = registry.store.run(lambda db: lookup.describe(db, record, keys.tolist()))
    return {"events": [event for event in await pending if event["state"] == "waiting"]}
