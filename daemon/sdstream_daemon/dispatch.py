"""What every front's requests go through: access, de-duplication, back-pressure and metering."""

import abc
import asyncio
import enum
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from sdstream.protocol import errors
from sdstream.protocol.codec import Message
from sdstream.protocol.limits import MAX_BYTES_IN_FLIGHT, MAX_CLIENT_BYTES, MAX_IN_FLIGHT
from sdstream.protocol.operations import PredictThenLearn, PredictWithId, PredictWithIds, form_of
from sdstream.protocol.request import Request, is_seq
from sdstream_daemon.commands import Handler, handlers
from sdstream_daemon.faults import as_refusal
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.storage import receipts

MAX_QUEUED_BYTES = 256 << 20  # of all connections together
SMALL_REQUEST = 16 << 10  # each connection may have one in flight, however full the queue is
MAX_ERROR_LENGTH = 2000  # an error's text may quote the request

# Makes a client id that no writer can have, so that a reader cannot reach a writer's backup.
_READER = bytes(MAX_CLIENT_BYTES)
_METERED_AS: dict[type, str] = {
    PredictWithId: "predict_with_id",
    PredictWithIds: "predict_with_ids",
}


class Access(enum.IntEnum):
    NONE = 0
    READ = 1
    WRITE = 2


class Caller(abc.ABC):
    """A front's connection: what it may do, what it has in flight, and where its replies go."""

    # Whether each `client` stands for one request, with a digest of its content as `seq`.
    one_request_per_client = False

    def __init__(self, access: Access) -> None:
        self.access = access
        self.requests = self.size = 0

    @abc.abstractmethod
    def answer(self, seq: int, result: Message) -> None: ...

    @abc.abstractmethod
    def refuse(self, seq: int | None, error: Message) -> None: ...

    @abc.abstractmethod
    def is_reading(self) -> bool:
        """False while too many of its replies are waiting to leave."""


@dataclass(slots=True)
class Call:
    """A request in progress."""

    request: Request
    size: int
    began: float
    callers: list[Caller]  # the first made the call, and the others have sent it again since
    is_tracked: bool  # a copy that arrives meanwhile joins it


class Dispatcher:
    def __init__(self, registry: Registry) -> None:
        self._registry, self._meter = registry, registry.meter
        self._handlers = handlers()
        self.is_open = True
        self.is_replica = bool(registry.settings.follow)
        self._receipts = receipts.Receipts(registry.store.path)
        self._calls: dict[asyncio.Future[Any], Call] = {}
        self._writing: dict[bytes, dict[int, asyncio.Future[Any]]] = {}  # by client and `seq`
        self._untrimmed: set[bytes] = set()
        self._queued_bytes = 0
        self._turns: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    @property
    def is_idle(self) -> bool:
        return not self._calls

    def stale_seconds(self) -> float | None:
        return self._meter.stale_seconds()

    def dispatch(self, caller: Caller, message: Message, size: int) -> None:
        """Handle a request of `size` bytes. The caller gets exactly one answer or refusal."""
        began, name = time.perf_counter(), "invalid"
        try:
            form = form_of(message)
            name = _METERED_AS.get(form.kind, form.kind.op)
            self._check_access(caller, form.kind.writes)
            self._check_room(caller, size)
            request = form.read(message)
            if caller.access is Access.READ and request.client:
                request.client += _READER
            is_tracked = bool(request.client) and (request.writes or request.transfer)
            handler = (
                self._deduplicate(caller, request) if is_tracked else self._handlers[form.kind]
            )
            if handler is None:
                return
            if request.bulky:
                outcome: Any = self._in_turn(caller, handler, request)
            else:
                outcome = handler(self._registry, request)
            if type(outcome) is not dict:
                return self._await(outcome, Call(request, size, began, [caller], is_tracked))
            caller.answer(request.seq, outcome)
        except Exception as error:
            seq = message.get("seq")
            self.refuse(caller, seq if is_seq(seq) else None, error)
        self._meter.record(name, time.perf_counter() - began)

    def refuse(
        self, caller: Caller, seq: int | None, cause: BaseException, prediction: Any = None
    ) -> None:
        error = describe(cause)
        self._meter.errors[error["code"]] += 1
        caller.refuse(seq, error | {"prediction": prediction} if prediction else error)

    async def close(self) -> None:
        """Finish the requests in progress. The fronts start no more."""
        self.is_open = False
        while self._calls:
            await asyncio.wait(self._calls)
        await asyncio.sleep(0)  # the last call's callback runs
        self._receipts.close()

    async def trim_receipts(self) -> None:
        clients, self._untrimmed = self._untrimmed, set()
        if clients:
            await self._registry.store.run(lambda db: receipts.trim(db, clients))

    async def expire_receipts(self) -> None:
        now, store = time.time(), self._registry.store
        after: bytes | None = b""
        while after is not None:
            after = await store.run(partial(receipts.expire, now=now, after=after))
            self._receipts.refresh()

    def _check_access(self, caller: Caller, writes: bool) -> None:
        if not caller.access:
            raise errors.ForbiddenError("this key is no longer allowed")
        if writes and caller.access < Access.WRITE:
            raise errors.ForbiddenError("this key or token is read-only, and this is a write")
        if writes and self.is_replica:
            raise errors.ReadOnlyError(
                "this daemon is a read-only replica; send writes to its writer"
            )

    def _check_room(self, caller: Caller, size: int) -> None:
        if caller.requests >= MAX_IN_FLIGHT:
            raise errors.BusyError(f"over the requests_in_flight limit of {MAX_IN_FLIGHT}")
        if caller.size + size > MAX_BYTES_IN_FLIGHT:
            raise errors.BusyError(f"over the bytes_in_flight limit of {MAX_BYTES_IN_FLIGHT:,}")
        if self._queued_bytes > MAX_QUEUED_BYTES and (caller.requests or size > SMALL_REQUEST):
            raise errors.BusyError("the daemon's queue is full")
        _check_reading(caller)

    def _deduplicate(self, caller: Caller, request: Request) -> Handler | None:
        """The handler for a write that may be a resend. None if it joins its first copy."""
        client, seq, handler = request.client, request.seq, self._handlers[type(request)]
        writing = self._writing.get(client, {})
        if seq in writing:
            callers = self._calls[writing[seq]].callers
            if caller not in callers:
                callers.append(caller)
            return None
        if request.transfer:
            return handler
        if self._receipts.has(client, seq):
            return _first_result
        if caller.one_request_per_client and (writing or self._receipts.latest(client) >= 0):
            raise errors.IdConflictError("this Idempotency-Key belongs to another request")
        if request.after is not None:
            request.previous = writing.get(request.after)
            if not request.previous and not self._receipts.has(client, request.after):
                raise errors.AbortedError(
                    f"write {request.after}, which this one follows, was not committed"
                )
        return handler

    async def _in_turn(self, caller: Caller, handler: Handler, request: Request) -> Any:
        async with self._turns.setdefault((caller, request.model, request.op), asyncio.Lock()):
            await asyncio.sleep(0)  # the reply before this one is counted among the unread
            _check_reading(caller)
            outcome = handler(self._registry, request)
            return outcome if type(outcome) is dict else await outcome

    def _await(self, outcome: Awaitable[Message], call: Call) -> None:
        future = asyncio.ensure_future(outcome)
        self._calls[future] = call
        self._count(call, +1)
        if call.is_tracked:
            self._writing.setdefault(call.request.client, {})[call.request.seq] = future
        future.add_done_callback(self._finish)

    def _count(self, call: Call, sign: int) -> None:
        caller = call.callers[0]
        caller.requests += sign
        caller.size += sign * call.size
        self._queued_bytes += sign * call.size
        self._meter.queue_depth += sign

    def _finish(self, future: asyncio.Future[Any]) -> None:
        call = self._calls.pop(future)
        request = call.request
        self._count(call, -1)
        if call.is_tracked:
            writing = self._writing[request.client]
            del writing[request.seq]
            if not writing:
                del self._writing[request.client]
            if not request.transfer:
                self._receipts.finished(request, not future.cancelled() and not future.exception())
                if not call.callers[0].one_request_per_client:
                    self._untrimmed.add(request.client)
        for caller in call.callers:
            try:
                caller.answer(request.seq, future.result())
            except (Exception, asyncio.CancelledError) as error:
                self.refuse(caller, request.seq, error, request.prediction)
        name = _METERED_AS.get(type(request), request.op)
        self._meter.record(name, time.perf_counter() - call.began)


def describe(cause: BaseException) -> Message:
    """The `error` map of a reply.

    >>> describe(errors.UnknownModelError("no such model", models=["default"]))
    {'code': 'unknown_model', 'message': 'no such model', 'models': ['default']}
    """
    error = as_refusal(cause)
    return {"code": error.code, "message": str(error)[:MAX_ERROR_LENGTH], **error.details}


def _check_reading(caller: Caller) -> None:
    if not caller.is_reading():
        raise errors.BusyError("this connection is not reading its replies")


async def _first_result(registry: Registry, request: Request) -> Any:
    if isinstance(request, PredictThenLearn):  # its result is stored once its rows are learned
        await registry.settled(request.model)
    return await registry.store.run(lambda db: receipts.result_of(db, request))
