"""Predicting, learning, and asking a model about itself."""

import asyncio
import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sdstream.errors import InputError
from sdstream.estimator.base import Estimator
from sdstream.explain.explanation import heaviest
from sdstream.history.settings import read_times
from sdstream.inputs.batches import Coded, Floats
from sdstream.inputs.examples import Examples
from sdstream.inputs.rows import Label, Name, check_classes
from sdstream.protocol import codec, errors
from sdstream.protocol import operations as ops
from sdstream.protocol.codec import Message
from sdstream.protocol.request import Request
from sdstream_daemon.commands import handles
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.pace import in_thread
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.storage import receipts
from sdstream_daemon.storage.entries import Asker, Learn
from sdstream_daemon.storage.transaction import Change, Transaction

GATHERED_FEATURES = 256  # a wider row is a write of its own, so that a group stays small
QUICK_CELLS = 1 << 16  # probabilities that are packed without leaving the event loop


@handles(ops.Predict)
def predict(registry: Registry, request: ops.Predict) -> Message | asyncio.Task[Message]:
    model = registry.find(request.model)
    answer = model.answer_now(_predict, model.estimator, request)

    def watched(result: Message) -> Message:
        model.monitor.served([request.sent], result["classes"], [result["proba"]])
        return result

    async def later(pending: asyncio.Task[Message]) -> Message:
        return watched(await pending)

    return watched(answer) if isinstance(answer, dict) else asyncio.create_task(later(answer))


def _predict(estimator: Estimator, request: ops.Predict) -> Message:
    answer = estimator.predict_proba_one(request.x)
    classes, proba = list(answer), list(answer.values())
    label = classes[proba.index(max(proba))] if proba else None
    result = {"label": label, "classes": classes, "proba": proba}
    if request.reasons:
        result["reasons"] = _method(estimator, "reasons_one")(request.x, request.reasons)
    return result


@handles(ops.PredictMany)
async def predict_many(registry: Registry, request: ops.PredictMany) -> Message:
    model = registry.find(request.model)
    if request.reasons:
        _method(model.estimator, "reasons_one")
    answers = await model.answer(request.X, reasons=bool(request.reasons))
    model.monitor.served(request.X, answers.classes, answers.proba)

    def pack() -> Message:
        shares = answers.shares
        reasons = None if shares is None else heaviest(answers.features, shares, request.reasons)
        return codec.pack_predictions(answers.classes, answers.proba, request.proba, reasons)

    is_quick = answers.proba.size <= QUICK_CELLS and not request.reasons
    return pack() if is_quick else await in_thread(pack)


@handles(ops.Learn)
def learn(registry: Registry, request: ops.Learn) -> asyncio.Future[Any]:
    gather = len(request.x) <= GATHERED_FEATURES
    return registry.write(request, _prepare_rows, create=True, gather=gather)


async def _prepare_rows(registry: Registry, model: Model, requests: list[ops.Learn]) -> Change:
    weights = [request.w for request in requests]
    examples = Examples(
        [request.x for request in requests],
        Coded.of([request.y for request in requests]),
        None if set(weights) == {1} else np.array(weights, np.float64),
    )
    append = await _sequence(model, examples)

    def change(tx: Transaction) -> list[Message]:
        append(tx)
        return [{"rows": 1}] * len(requests)

    return change


@handles(ops.LearnMany, ops.PredictThenLearn)
def learn_many(registry: Registry, request: ops.LabelledRows) -> asyncio.Future[Any]:
    return registry.write(request, _prepare_batch, create=True)


async def _prepare_batch(
    registry: Registry, model: Model, requests: list[ops.LearnMany | ops.PredictThenLearn]
) -> Change:
    [request], asker = requests, None
    result: Message | None = {"rows": len(request.X)}
    if isinstance(request, ops.LearnMany):
        undone = model.record.undone
        has_learned = partial(receipts.has_learned, model=model.id, request=request, undone=undone)
        if request.once is not None and await registry.store.run(has_learned):
            return lambda tx: [{"rows": 0}]
    elif model.paused:
        answers = await model.answer(request.X)
        result = codec.pack_predictions(answers.classes, answers.proba, request.proba)
    else:
        asker, result = Asker(request.client, request.seq, request.proba), None
    append = await _sequence(model, request.examples, asker)

    def change(tx: Transaction) -> list[Message | None]:
        position = append(tx)
        if isinstance(request, ops.LearnMany):
            receipts.note_learned(tx.db, tx.record.id, request, position)
        return [result]

    return change


async def _sequence(model: Model, examples: Examples, asker: Asker | None = None) -> Change:
    """Refuse what the learner would refuse. The change logs the rows, and gives their position."""
    taught = []
    await model.check_columns(examples.batch, to_learn=True)
    if isinstance(examples.batch, list):  # as the log will give them back
        examples = replace(examples, batch=list(examples.batch))
    if not set(model.record.classes).issuperset(examples.labels.values):
        check_classes(list(dict.fromkeys([*model.record.classes, *_used(examples.labels)])))
        # The label of a row of weight 0 is checked like any other, but becomes no class.
        weights = examples.weights
        taught = _used(examples.labels if weights is None else examples.labels[weights > 0])
    score_at = _times(examples, model.estimator.time) if model.policy.score or asker else None
    entry = Learn(await model.backfill(examples), None, score_at, asker)

    def append(tx: Transaction) -> int:
        tx.record.claim(taught)
        return tx.append(entry)

    return append


def _times(examples: Examples, column: Name | None) -> Floats:
    """When the rows happened, for the scores by day. Only a history insists on knowing that."""
    if column is None:
        return np.full(len(examples), time.time())
    try:
        return read_times(examples.batch, column)
    except InputError:
        return np.full(len(examples), np.nan)


def _used(labels: Coded[Label]) -> list[Label]:
    return [labels.values[code] for code in np.unique(labels.codes).tolist()]


@handles(ops.Classes)
def classes(registry: Registry, request: ops.Classes) -> Message:
    return {"classes": list(registry.find(request.model).estimator.classes)}


@handles(ops.Explain)
async def explain(registry: Registry, request: ops.Explain) -> Any:
    return (await _ask(registry, request, "explain_one", request.x, request.top)).to_dict()


@handles(ops.Neighbours)
async def neighbours(registry: Registry, request: ops.Neighbours) -> Message:
    found = await _ask(registry, request, "neighbours", request.x, request.top)
    listed = (vars(near) | {"x": list(near.x.items())} for near in found)
    return {"neighbours": await in_thread(list, listed)}


@handles(ops.Importances)
async def importances(registry: Registry, request: ops.Importances) -> Message:
    found = await _ask(registry, request, "feature_importances")
    return {"names": list(found), "importances": list(found.values())}


@handles(ops.Rules)
async def rules(registry: Registry, request: ops.Rules) -> Message:
    found = await _ask(registry, request, "strongest_rules", request.top)
    return {"rules": await in_thread(list, (rule.to_dict() for rule in found))}


async def _ask(registry: Registry, request: Request, name: str, *args: Any) -> Any:
    model = registry.find(request.model)
    return await model.call(_method(model.estimator, name), *args)


def _method(estimator: Estimator, name: str) -> Any:
    if not hasattr(estimator, name):
        raise errors.UnsupportedError(f"a model of kind {estimator.kind!r} has no {name}")
    return getattr(estimator, name)
