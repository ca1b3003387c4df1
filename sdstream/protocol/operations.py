"""The table of operations. Checks, access rules and the OpenAPI document all come from it.

To add one, write its class here, its handler under `@handles` in the daemon, and a client method.
"""

from typing import Any, Literal

import msgspec

from sdstream.errors import InputError
from sdstream.inputs.examples import Examples
from sdstream.inputs.rows import read_value
from sdstream.protocol import results
from sdstream.protocol.codec import Message
from sdstream.protocol.errors import BadRequestError
from sdstream.protocol.request import POLICY_FIELDS, Form, Request, WithPolicy
from sdstream.protocol.values import (
    Batch,
    Count,
    Id,
    Ids,
    Label,
    Labels,
    Name,
    Reasons,
    Row,
    ShortText,
    Top,
    Values,
    Weight,
    Weights,
    Wire,
)


class Hello(Request):
    """Describe the daemon: its version, role, shard and limits."""

    op, result = "hello", results.Greeting


class Predict(Request, kw_only=True):
    """Predict a row's class. `reasons` asks for that many of the features that weighed most."""

    op, result = "predict", results.Prediction
    x: Row
    reasons: Reasons = 0


class PredictWithId(Predict, kw_only=True):
    """With an `id` this is a write: the daemon keeps the row and the answer for its label."""

    writes = True
    id: Id


class PredictMany(Request, kw_only=True):
    """Predict many rows. `proba` asks for their probabilities, and `reasons` for their reasons."""

    op, result, bulky = "predict_many", results.Predictions, True
    X: Batch
    proba: bool = False
    reasons: Reasons = 0


class PredictWithIds(PredictMany, kw_only=True):
    """With `ids` this is a write: the daemon keeps the rows and the answers for their labels."""

    writes, bulky = True, False
    ids: Ids

    def __post_init__(self) -> None:
        _check_lengths(len(self.X), ids=self.ids)


class Learn(Request, kw_only=True):
    """Learn that row `x` has class `y`."""

    op, result, writes = "learn", results.Rows, True
    x: Row
    y: Label
    w: Weight = 1.0


class Once(msgspec.Struct, frozen=True):
    """Says that a request's rows start at row `offset` of a named batch.

    `digest` stands for the batch's whole content. The model learns no part of the batch twice.
    """

    name: ShortText
    digest: ShortText
    offset: Count = 0


class LabelledRows(Request, kw_only=True):
    writes = True
    X: Batch
    y: Labels
    w: Weights | None = None

    def __post_init__(self) -> None:
        _check_lengths(len(self.X), labels=self.y, weights=self.w)

    @property
    def examples(self) -> Examples:
        return Examples(self.X, self.y, self.w)


class LearnMany(LabelledRows, kw_only=True):
    """Learn many rows, in order."""

    op, result = "learn_many", results.Rows
    once: Once | None = None


class PredictThenLearn(LabelledRows, kw_only=True):
    """Learn many rows, and return what was predicted for each just before it was learned."""

    op, result = "predict_then_learn", results.Predictions
    proba: bool = False


class GiveLabel(Request, kw_only=True):
    """Give the class of the row that was predicted with this id, or correct it."""

    op, result, writes = "label", results.Labelled, True
    id: Id
    y: Label
    w: Weight = 1.0


class LabelMany(Request, kw_only=True):
    """Give or correct many labels.

    `more` says that further labels of the same batch follow, so the daemon waits for them before
    it decides what to learn.
    """

    op, result, writes = "label_many", results.Outcomes, True
    ids: Ids
    y: Labels
    w: Weights | None = None
    more: bool = False

    def __post_init__(self) -> None:
        _check_lengths(len(self.ids), labels=self.y, weights=self.w)


class Release(Request):
    """Learn now the labelled rows that are held back, as far as that is safe."""

    op, result, writes, slow = "release", results.Rows, True, True


class Lookup(Request, kw_only=True):
    """Show what was served for an id, why, and the labels that it has had since."""

    op, result, bulky = "lookup", results.Event, True
    id: Id


class Review(Request, kw_only=True):
    """List the unlabelled events that are most worth a person's time."""

    op, result, bulky = "review", results.Events, True
    top: Top = 100
    by: Literal["risk", "doubt"] = "risk"


class Erase(Request, kw_only=True):
    """Remove every trace of the events in which a feature has one of these values."""

    op, result, writes, slow = "erase", results.Erased, True, True
    feature: Name
    values: Values

    def __post_init__(self) -> None:
        for value in self.values:
            read_value(self.feature, value)


class Classes(Request):
    """List the classes that the model has learned, sorted."""

    op, result = "classes", results.Classes


class Explain(Request, kw_only=True):
    """Explain the present answer for a row, by its `top` strongest rules."""

    op, result = "explain", results.Explanation
    x: Row
    top: Top = 5


class Neighbours(Request, kw_only=True):
    """List the stored rows behind the answer of a neighbour rule."""

    op, result, bulky = "neighbours", results.Neighbours, True
    x: Row
    top: Top = 5


class Importances(Request):
    """Say how much the model relies on each feature."""

    op, result, bulky = "importances", results.Importances, True


class Rules(Request, kw_only=True):
    """List each class's strongest rules."""

    op, result, bulky = "rules", results.Rules, True
    top: Top = 10


class Stats(Request):
    """Report the model's figures and alerts, and the daemon's figures."""

    op, result, bulky = "stats", results.Stats, True


class Models(Request):
    """List the daemon's models."""

    op, result, bulky = "models", results.Models, True


class Create(WithPolicy, kw_only=True):
    """Create a model. `settings` are the parameters of its kind, such as `entities` and `time`."""

    op, writes, slow = "create", True, True
    kind: str | None = None
    settings: dict[str, Any] | None = None


class Configure(WithPolicy):
    """Change the given fields of the model's policy. Null returns a field to its default."""

    op, writes = "configure", True


class Drop(Request):
    """Delete the model, its snapshots and its events."""

    op, writes, slow = "drop", True, True


class Pause(Request):
    """Stop learning. Writes are still stored, and predictions go on."""

    op, writes = "pause", True


class Resume(Request, kw_only=True):
    """Learn again, starting with what arrived during the pause unless that is discarded."""

    op, writes, slow = "resume", True, True
    discard: bool = False


class Snapshot(Request):
    """Take a snapshot now."""

    op, result, writes, slow = "snapshot", results.SnapshotNumber, True, True


class Snapshots(Request):
    """List the kept snapshots, oldest first."""

    op, result, bulky = "snapshots", results.Snapshots, True


class Rollback(Request, kw_only=True):
    """Return the model to a kept snapshot."""

    op, writes, slow = "rollback", True, True
    snapshot: int


class Export(Request, kw_only=True):
    """Return the model's file. With `pieces`, keep it ready for `download` instead."""

    op, result, bulky, slow, transfer = "export", results.ModelFile, True, True, True
    pieces: bool = False


class Upload(Request, kw_only=True):
    """Send a piece of a model file. Each piece starts where the last one ended."""

    op, result, writes, bulky, transfer = "upload", results.Size, True, True, True
    offset: Count
    data: bytes


class Import(WithPolicy, kw_only=True):
    """Serve the uploaded file, of `size` bytes in all, as this model."""

    op, writes, bulky, slow = "import", True, True, True
    size: Count
    replace: bool = False


class Backup(Request):
    """Make a tar archive of the daemon's state, and keep it ready for `download`."""

    op, result, writes, bulky, slow, transfer = "backup", results.Size, True, True, True, True


class Download(Request, kw_only=True):
    """Fetch a piece of the file that `backup` or `export` has kept ready."""

    op, result, bulky, transfer = "download", results.Piece, True, True
    offset: Count


class Follow(Request, kw_only=True):
    """For replicas: fetch what the model's log holds after `position`."""

    op, slow, transfer = "follow", True, True
    lineage: str | None = None
    position: Count = 0


def _check_lengths(n_rows: int, **columns: Any) -> None:
    for name, column in columns.items():
        if column is not None and len(column) != n_rows:
            raise InputError(f"there are {n_rows:,} rows but {len(column):,} {name}")


OPERATIONS = {
    kind.op: Form(kind)
    for kind in list(globals().values())
    if isinstance(kind, type) and issubclass(kind, Request) and "op" in vars(kind)
}
# A request that has this field is of another kind.
VARIANTS = {"predict": ("id", Form(PredictWithId)), "predict_many": ("ids", Form(PredictWithIds))}


def all_fields(op: str) -> dict[str, Wire]:
    """The fields that an operation takes in any of its kinds.

    >>> list(all_fields("predict"))
    ['x', 'reasons', 'id']
    """
    form = VARIANTS[op][1] if op in VARIANTS else OPERATIONS[op]
    return form.fields | (POLICY_FIELDS if form.has_policy else {})


def form_of(message: Message) -> Form:
    """Which kind of request a message is.

    >>> form_of({"op": "predict", "x": {}, "id": 17}).kind.writes
    True
    """
    op = message.get("op")
    if type(op) is not str or op not in OPERATIONS:
        raise BadRequestError(f"{op!r:.60} is not one of the operations: {', '.join(OPERATIONS)}")
    if (variant := VARIANTS.get(op)) and message.get(variant[0]) is not None:
        return variant[1]
    return OPERATIONS[op]
