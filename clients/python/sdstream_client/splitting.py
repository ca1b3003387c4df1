"""Batches of any size: checked whole, cut into chunks, pipelined, and their answers joined."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdstream.errors import InputError, LimitError
from sdstream.inputs.batches import Batch, Coded, Floats, Table
from sdstream.inputs.rows import Label, sorted_labels
from sdstream.protocol import codec, limits
from sdstream.protocol.codec import Message
from sdstream.protocol.errors import DaemonError, IdConflictError, StaleRequestError
from sdstream.protocol.values import read_id
from sdstream_client.connection import Call, new_client_id
from sdstream_client.link import Link, Plan

WINDOW = 4  # chunks in flight: the daemon stores the next ones while it learns the first

_LARGEST_CHUNK = limits.MAX_MESSAGE_BYTES // 2
_FEWEST_ROWS = 256  # each column costs time in every chunk, so wide tables get larger chunks
# A request is one transaction, and predictions with ids wait behind it. A label costs the most.
_MOST_IDS, _MOST_LABELS = 500, 128
_FRAMING = 4096  # more than a request's other fields can take
_CODED_FRAMING = 16  # what the headers of a text column can grow by


@dataclass
class Rows:
    """The checked parts of a request about many rows."""

    n_rows: int
    batch: Batch | None = None
    labels: Coded[Label] | None = None
    weights: Floats | None = None
    ids: list[str] | None = None

    def fields(self, rows: slice) -> Message:
        return {
            "X": None if self.batch is None else codec.pack_batch(self.batch, rows),
            "y": None if self.labels is None else codec.pack_coded(self.labels[rows]),
            "w": None if self.weights is None else codec.pack_weights(self.weights[rows]),
            "ids": None if self.ids is None else self.ids[rows],
        }

    def cut(self) -> list[slice]:
        """Chunks that each fit a message. An empty batch is one empty chunk."""
        if not self.n_rows:
            return [slice(0, 0)]
        header, sizes = self._sizes()
        room = limits.MAX_MESSAGE_BYTES - header
        if sizes.max() > room:
            raise LimitError(
                f"row {sizes.argmax():,} alone is over the message_bytes limit "
                f"of {limits.MAX_MESSAGE_BYTES:,}"
            )
        ends = np.cumsum(sizes)
        wanted = max(limits.CHUNK_BYTES, _FEWEST_ROWS * int(ends[-1]) // self.n_rows)
        budget = min(wanted, _LARGEST_CHUNK, room)
        most_rows = limits.MAX_BATCH_ROWS if self.ids is None else _MOST_IDS
        most_rows = _MOST_LABELS if self.batch is None else most_rows
        chunks, start = [], 0
        while start < self.n_rows:
            fits = int(ends.searchsorted(ends[start] - sizes[start] + budget, "right"))
            stop = min(max(fits, start + 1), start + most_rows)
            chunks.append(slice(start, stop))
            start = stop
        return chunks

    def digest(self, chunks: list[slice]) -> str:
        """Stands for these rows, labels and weights in this form, in any process."""
        digest = hashlib.sha256()
        for chunk in chunks:
            digest.update(codec.encode(self.fields(chunk)))
        return digest.hexdigest()[:32]

    def _sizes(self) -> tuple[int, NDArray[np.int64]]:
        """Upper bounds on the bytes that each chunk takes, and on those that each row adds."""
        header, sizes = _FRAMING, np.full(self.n_rows, 0 if self.weights is None else 8)
        coded: list[Coded[Any]] = [] if self.labels is None else [self.labels]
        if self.batch is not None:
            header += len(codec.encode(codec.pack_batch(self.batch, slice(0))))
        if isinstance(self.batch, Table):
            header += _CODED_FRAMING * len(self.batch.texts)
            sizes += 8 * len(self.batch.names)
            coded += self.batch.texts.values()
        elif self.batch is not None:
            sizes += [len(codec.encode(row)) for row in self.batch]
        for column in coded:
            sizes += 4 + _value_sizes([*column.values, ""])[column.codes]
        if self.ids is not None:
            sizes += _value_sizes(self.ids)
        return header, sizes


def _value_sizes(values: Sequence[Label]) -> NDArray[np.int64]:
    return np.array([len(str(value).encode()) + 3 for value in values])


def read_ids(ids: Iterable[Any], batch: Batch | None = None) -> list[str]:
    """Checked ids. With a batch, there must be one for each row, and none for two rows."""
    if isinstance(ids, str | bytes):
        raise InputError("ids must be a list or column with one id for each row")
    given = ids if isinstance(ids, Sequence | Iterator) else np.asarray(ids).tolist()
    checked = [read_id(value) for value in given]
    if batch is not None and len(checked) != len(batch):
        raise InputError(f"there are {len(batch):,} rows but {len(checked):,} ids")
    if batch is not None and len(set(checked)) < len(checked):
        row = batch.row if isinstance(batch, Table) else batch.__getitem__
        first: dict[str, int] = {}
        for i, name in enumerate(checked):
            if first.setdefault(name, i) != i and row(first[name]) != row(i):
                raise IdConflictError(f"id {name!r} is given to rows {first[name]} and {i}")
    return checked


def pipeline(
    link: Link, request: Message, rows: Rows, chunks: list[slice], writes: bool
) -> Plan[list[Message]]:
    """Send `request` once for each chunk, a few ahead of their replies, and return the results.

    A write that is cut off raises an error with two counts. The first `acknowledged` rows are
    stored, the next `in_doubt` rows may be, and the rest are not.
    """
    waiting: deque[Call] = deque()
    results: list[Message] = []
    n_sent, after = 0, None
    window = 1 if rows.batch is None else min(WINDOW, len(chunks))
    is_chained = writes and window > 1
    if is_chained:  # other calls' writes must not push `after` out of the receipts
        request = request | {"client": new_client_id()}
    try:
        while len(results) < len(chunks):
            if n_sent < len(chunks) and len(waiting) < window:
                chunk = chunks[n_sent]
                message = request | rows.fields(chunk) | {"after": after}
                if "once" in request:
                    message["once"] = request["once"] | {"offset": chunk.start}
                if rows.batch is None and chunk.stop < rows.n_rows:
                    message["more"] = True
                waiting.append(link.send(message, writes))
                n_sent, after = n_sent + 1, waiting[-1].seq if is_chained else None
            else:
                results.append((yield from link.result(waiting[0])))
                waiting.popleft()
    except BaseException as error:
        answered = bool(waiting) and isinstance(waiting[0].outcome, dict)
        for call in waiting:
            link.connection.abandon(call)
        if writes:
            done = chunks[len(results) - 1].stop if results else 0
            refused = (
                isinstance(error, DaemonError)
                and not isinstance(error, StaleRequestError)
                and (answered or not link.connection.was_admitted)
            )
            sent = chunks[n_sent - 1].stop if n_sent and not refused else done
            _report(error, done, sent - done, rows.n_rows)
        raise
    return results


def _report(error: BaseException, acknowledged: int, in_doubt: int, n_rows: int) -> None:
    vars(error).update(acknowledged=acknowledged, in_doubt=in_doubt)
    news = f"{acknowledged:,} of {n_rows:,} rows were acknowledged"
    if in_doubt:
        news += f", and the next {in_doubt:,} may have been stored"
    if not isinstance(error, DaemonError):
        error.add_note(news)
    elif acknowledged or in_doubt:
        error.args = (f"{error}; {news}",)


def join_predictions(results: list[Message]) -> tuple[list[Label], Floats]:
    """The model may meet new classes between two chunks, so columns are matched by class."""
    parts = [codec.unpack_predictions(result) for result in results]
    if len(parts) == 1:
        return parts[0]
    classes = sorted_labels({label: None for known, _ in parts for label in known})
    columns = {label: j for j, label in enumerate(classes)}
    joined = np.zeros((sum(len(proba) for _, proba in parts), len(columns)))
    start = 0
    for known, proba in parts:
        joined[start : start + len(proba), [columns[label] for label in known]] = proba
        start += len(proba)
    return classes, joined
