"""What each operation returns, as HTTP shows it. A result may have further fields."""

from typing import Any, Literal, NotRequired, TypedDict

Label = bool | int | str
Reasons = dict[str, float]


class Nothing(TypedDict):
    """An empty map."""


class Rows(TypedDict):
    rows: int


class Size(TypedDict):
    """A file's size in bytes."""

    size: int


class Piece(TypedDict):
    data: bytes


class Greeting(TypedDict):
    protocol: int
    version: str
    role: Literal["writer", "replica"]
    shard: list[int]  # its index, and the number of shards
    limits: dict[str, int]


class Classes(TypedDict):
    classes: list[Label]


class Prediction(TypedDict):
    """`proba` follows `classes`. `label` is null until the model has an answer.

    `reasons` maps the features that weighed most to their signed shares.
    """

    label: Label | None
    classes: list[Label]
    proba: list[float]
    reasons: NotRequired[Reasons]


class Predictions(TypedDict):
    """For each row, its label, that label's index in `classes` (or -1), and what was asked for."""

    rows: int
    classes: list[Label]
    labels: list[Label | None]
    best: list[int]
    proba: NotRequired[list[list[float]]]
    reasons: NotRequired[list[Reasons]]


class Labelled(TypedDict):
    """`corrected` says whether the event had another label before."""

    corrected: NotRequired[bool]


class Outcomes(TypedDict):
    """For each id `ok` or an error code, and how many labels replaced another."""

    results: list[str]
    corrected: NotRequired[int]


class GivenLabel(TypedDict):
    label: Label
    weight: float
    time: float | None
    default: bool


class Event(Prediction):
    """A prediction made with an id: the row as served, the answer given then, and its labels."""

    id: str
    x: dict[str, Any]
    time: float
    revision: str | None
    labels: list[GivenLabel]
    state: Literal["waiting", "held", "learned", "expired"]


class Events(TypedDict):
    events: list[Event]


class Erased(TypedDict):
    """How many events and rows of the log were removed, and how many snapshots rewritten."""

    events: int
    log_rows: int
    snapshots: int


class Rule(TypedDict):
    text: str
    label: Label
    vote: float
    classes: list[Label]
    counts: list[float]


class Rules(TypedDict):
    rules: list[Rule]


class Explanation(Rules):
    """The votes of the `rules` and the `remainder` add up to `score`."""

    label: Label | None
    probability: float
    rival: Label | None
    score: float
    rest: dict[str, float]
    remainder: float


class Neighbours(TypedDict):
    neighbours: list[dict[str, Any]]


class Importances(TypedDict):
    names: list[Any]
    importances: list[float]


class Summary(TypedDict):
    """`revision` changes whenever the model does."""

    name: str
    kind: str
    rows_learned: int
    n_classes: int
    paused: bool
    damaged: bool
    n_alerts: int
    revision: str


class Models(TypedDict):
    models: list[Summary]


class Alert(TypedDict):
    kind: str
    feature: str | int | list[Any] | None
    since: float
    message: str


class Stats(Summary):
    """The manual lists all of a model's figures."""

    alerts: list[Alert]
    daemon: dict[str, Any]


class SnapshotNumber(TypedDict):
    snapshot: int


class Snapshot(SnapshotNumber):
    time: float
    rows_learned: int
    bytes: int


class Snapshots(TypedDict):
    snapshots: list[Snapshot]


class ModelFile(TypedDict):
    """The file as `data`, or with `pieces` its `size`."""

    revision: str
    data: NotRequired[bytes]
    size: NotRequired[int]
