"""Which daemon gets a request: the only one, or in a cluster the model's writer or a replica."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from sdstream.errors import InputError
from sdstream.protocol.addresses import default_endpoint, shard_of
from sdstream.protocol.codec import Message
from sdstream.protocol.errors import DaemonError, ForbiddenError, UnknownModelError
from sdstream_client.access import Access, NoDaemonError, ReplyTimeoutError
from sdstream_client.connection import Call, Connection
from sdstream_client.link import PAUSE, Link, Plan

T = TypeVar("T")
Work: TypeAlias = Callable[[Link], Plan[T]]
# Any daemon with the model answers an "ask"; only its writer takes a "read" or a "write".
Reach: TypeAlias = Literal["ask", "read", "write"]

FAILOVER_SECONDS = 1.0  # seconds of silence after which a prediction goes to another daemon
REFUSAL_SECONDS = 5.0


class Router:
    """Routes to a single daemon."""

    def __init__(self, endpoints: Sequence[str], access: Access, kind: type[Connection]) -> None:
        self.endpoints, self.access, self._kind = endpoints, access, kind
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pid = os.getpid()
        self._connections: dict[tuple[str, object], Connection] = {}

    def _check_fork(self) -> None:
        # The parent's connections and client ids are dropped. pyzmq leaves their sockets open.
        if self._pid != os.getpid():
            self._start_afresh()

    def _connection(self, endpoint: str) -> Connection:
        self._check_fork()
        key = endpoint, self._kind.scope()
        if key not in self._connections:
            for other, connection in list(self._connections.items()):
                if connection.is_obsolete and self._connections.pop(other, None) is connection:
                    connection.close()
            self._connections.setdefault(key, self._kind(endpoint, self.access))
        return self._connections[key]

    def use(self, endpoint: str, work: Work[T]) -> Plan[T]:
        return (yield from work(Link(self._connection(endpoint))))

    def call(self, message: Message, reach: Reach, answer: Callable[[Any], T]) -> Plan[T]:
        """One request. It needs no plan within this one, which is measurably faster."""
        call = self._connection(self.endpoints[0]).send(message, reach == "write")
        yield call
        return answer(call.result())

    def to_writer(self, model: str, work: Work[T]) -> Plan[T]:
        return self.use(self.endpoints[0], work)

    def to_any(self, model: str, work: Work[T]) -> Plan[T]:
        """For work that changes nothing, and may be done again elsewhere."""
        return self.use(self.endpoints[0], work)

    def to_each_writer(self, work: Work[T]) -> Plan[list[T]]:
        return [(yield from self.use(self.endpoints[0], work))]

    def close(self) -> None:
        self._check_fork()
        for connection in list(self._connections.values()):
            connection.close()


class Role(NamedTuple):
    writes: bool
    shard: int


class ClusterRouter(Router):
    """Routes among a cluster's daemons, by what each says of itself.

    A daemon that has not answered yet, or has failed, has a `hello` waiting for it on a connection
    of its own. It gets predictions again once it answers that, so no caller waits to find out.
    """

    def __init__(
        self, endpoints: Sequence[str], access: Access, kind: type[Connection], max_stale: float
    ) -> None:
        self._max_stale = max_stale
        self._roles: dict[str, Role] = {}
        self._n_shards = 0
        self._turns = itertools.count(os.urandom(1)[0])
        super().__init__(endpoints, access, kind)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._lock = threading.RLock()
        self._probes: dict[str, Call] = {}
        self._up: dict[int, list[str]] = {}  # by shard
        self._suspects = set(self.endpoints)
        self._refusals: dict[str, tuple[DaemonError, float]] = {}  # with when to ask again
        self._next_look = 0.0

    def _look(self) -> None:
        """Greet the suspects and take in their answers, without waiting."""
        self._check_fork()
        if not self._suspects or time.monotonic() < self._next_look:
            return
        with self._lock:
            now = time.monotonic()
            self._refusals = {e: kept for e, kept in self._refusals.items() if kept[1] > now}
            for endpoint in self._suspects - self._refusals.keys():
                try:
                    hello = self._probe(endpoint)
                except DaemonError as error:  # one daemon's wrong keys must not stop the others
                    self._refusals[endpoint] = error, now + REFUSAL_SECONDS
                    hello = None
                if hello or endpoint in self._refusals:
                    self._probes.pop(endpoint).connection.discard()
                if hello:
                    self._admit(endpoint, hello)
            self._next_look = now + PAUSE * len(self._suspects)

    def _probe(self, endpoint: str) -> Message | None:
        if not (probe := self._probes.get(endpoint)):
            probe = self._probes[endpoint] = Connection(endpoint, self.access).send({"op": "hello"})
        probe.connection.pump()
        if isinstance(probe.outcome, NoDaemonError | ReplyTimeoutError):
            self._probes.pop(endpoint).connection.discard()
            return None
        return None if probe.outcome is None else probe.result()

    def _admit(self, endpoint: str, hello: Message) -> None:
        shard, n_shards = hello["shard"]
        role = Role(hello["role"] == "writer", shard)
        rival = role.writes and self._writer(shard) not in (None, endpoint)
        if rival or self._n_shards not in (0, n_shards):
            raise InputError(
                f"these endpoints are not one cluster: {endpoint} is a {hello['role']} of shard "
                f"{shard}/{n_shards}, which does not fit {', '.join(self._roles)}"
            )
        self._n_shards = n_shards
        self._roles = self._roles | {endpoint: role}
        self._suspects.remove(endpoint)
        self._up[shard] = [*self._up.get(shard, []), endpoint]

    def _suspect(self, endpoint: str) -> None:
        with self._lock:
            self._suspects.add(endpoint)
            shard = self._roles[endpoint].shard
            self._up[shard] = [other for other in self._up[shard] if other != endpoint]

    def _writer(self, shard: int) -> str | None:
        return next((place for place, role in self._roles.items() if role == (True, shard)), None)

    def _shard(self, model: str) -> int:
        return shard_of(model, self._n_shards or 1)

    def _wait(self, since: float, wanted: str) -> Plan[None]:
        """Pause, unless it is time to give up."""
        with self._lock:
            refusals = [str(error) for error, _ in self._refusals.values()]
            silent = sorted(self._suspects - self._refusals.keys())
        if refusals and not silent:
            raise ForbiddenError(f"{wanted} cannot be reached: {refusals[0]}")
        if time.monotonic() - since > self.access.patience(bool(self._roles)):
            reason = f"no answer from {', '.join(silent)}" if silent else "no endpoint leads to it"
            raise NoDaemonError("; ".join([f"{wanted} cannot be reached: {reason}", *refusals[:1]]))
        yield None
        self._look()

    def call(self, message: Message, reach: Reach, answer: Callable[[Any], T]) -> Plan[T]:
        route = self.to_any if reach == "ask" else self.to_writer
        result = yield from route(
            message["model"], lambda link: link.call(message, reach == "write")
        )
        return answer(result)

    def to_writer(self, model: str, work: Work[T]) -> Plan[T]:
        since = time.monotonic()
        while not (writer := self._writer(self._shard(model))):
            yield from self._wait(since, f"the writer of model {model!r}")
        return (yield from self.use(writer, work))

    def to_each_writer(self, work: Work[T]) -> Plan[list[T]]:
        since = time.monotonic()
        results: list[T] = []
        while len(results) < (self._n_shards or 1):
            if writer := self._writer(len(results)):
                results.append((yield from self.use(writer, work)))
            else:
                yield from self._wait(since, f"the writer of shard {len(results)}")
        return results

    def to_any(self, model: str, work: Work[T]) -> Plan[T]:
        if not self._max_stale:
            return (yield from self.to_writer(model, work))
        since = time.monotonic()
        behind = set()  # replicas that lack the model, or whose copy is too old

        def attempt(link: Link) -> Plan[tuple[T, float | None]]:
            link.failover = FAILOVER_SECONDS if len(choices) > 1 else self.access.patience(True)
            return (yield from work(link)), link.stale_seconds

        self._look()
        while True:
            choices = [up for up in self._up.get(self._shard(model), []) if up not in behind]
            if choices:
                endpoint = choices[next(self._turns) % len(choices)]
                try:
                    result, stale_seconds = yield from self.use(endpoint, attempt)
                    if stale_seconds is not None and stale_seconds <= self._max_stale:
                        return result
                    behind.add(endpoint)
                except UnknownModelError:
                    if self._roles[endpoint].writes:
                        raise
                    behind.add(endpoint)
                except (NoDaemonError, ReplyTimeoutError, ForbiddenError):
                    self._suspect(endpoint)
            if len(choices) <= 1:
                yield from self._wait(since, f"a daemon that holds model {model!r}")

    def close(self) -> None:
        super().close()
        with self._lock:
            while self._probes:
                self._probes.popitem()[1].connection.discard()


def make_router(
    endpoint: str | Sequence[str] | None, access: Access, kind: type[Connection], max_stale: float
) -> Router:
    given = default_endpoint() if endpoint is None else endpoint
    listed = given.split(",") if isinstance(given, str) else given
    endpoints = list(dict.fromkeys(one.strip() for one in listed))
    if not endpoints:
        raise InputError("the list of endpoints is empty")
    if not max_stale >= 0:
        raise InputError(f"max_stale must be 0 seconds or more, not {max_stale!r}")
    if len(endpoints) == 1:
        return Router(endpoints, access, kind)
    return ClusterRouter(endpoints, access, kind, max_stale)
