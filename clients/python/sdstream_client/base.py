"""What the blocking and the async client share: their settings, and the form of an operation."""

import abc
import functools
import math
import weakref
from collections.abc import Callable, Coroutine, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    cast,
    overload,
)

from sdstream.protocol.addresses import DEFAULT_MODEL
from sdstream.protocol.codec import Message
from sdstream.protocol.keys import File
from sdstream.protocol.operations import Import, form_of
from sdstream.protocol.values import read_model_name
from sdstream_client.access import Access
from sdstream_client.connection import Connection
from sdstream_client.link import Link, Plan
from sdstream_client.routing import Reach, make_router

if TYPE_CHECKING:
    from sdstream_client.async_client import AsyncClient
    from sdstream_client.client import Client

P = ParamSpec("P")
T = TypeVar("T", covariant=True)


class Operation(Protocol[P, T]):
    """Tells type checkers that a method returns its result, or on `AsyncClient` a coroutine."""

    @overload
    def __get__(self, client: "Client", owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(
        self, client: "AsyncClient", owner: type
    ) -> Callable[P, Coroutine[Any, Any, T]]: ...


def operation(plan: Callable[Concatenate[Any, P], Plan[T]]) -> Operation[P, T]:
    """Turn a method that returns a plan into one that runs it."""

    @functools.wraps(plan)
    def method(self: "BaseClient", /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._run(plan(self, *args, **kwargs))

    return cast(Operation[P, T], method)


def _nothing(result: Message) -> Any:
    return None


class BaseClient(abc.ABC):
    _connection_type: type[Connection]

    def __init__(
        self,
        endpoint: str | Sequence[str] | None = None,
        model: str = DEFAULT_MODEL,
        *,
        timeout: float | None = None,
        key: File | None = None,
        server_key: File | None = None,
        max_stale: float = math.inf,
    ) -> None:
        """Nothing is sent until the first call.

        Parameters
        ----------
        endpoint
            The daemon's address, by default the local daemon's. For a cluster, all of its
            addresses, as a list or joined by commas.
        model
            The name of the model that the calls are about.
        timeout
            Seconds to wait for a reply, resending across restarts of the daemon. The default is
            30, or 3 if no daemon has been found yet.
        key, server_key
            For CURVE: the files of this client's secret key and of the daemon's public key.
        max_stale
            In a cluster, how many seconds a replica may be behind and still answer predictions.
            With 0 the writer answers them all.
        """
        self.model = read_model_name(model)
        access = Access(timeout, key, server_key)
        self._router = make_router(endpoint, access, self._connection_type, max_stale)
        self._options: dict[str, Any] = {
            "timeout": timeout,
            "key": key,
            "server_key": server_key,
            "max_stale": max_stale,
        }
        self._origin: Self | None = None
        weakref.finalize(self, self._router.close).atexit = False

    @abc.abstractmethod
    def _run(self, plan: Plan[Any]) -> Any: ...

    def for_model(self, model: str) -> Self:
        """A client for another model, on the same connections."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other.model = read_model_name(model)
        other._origin = self._origin or self  # the connections close with their first client
        return other

    def close(self) -> None:
        """Close the connections. A later call would open new ones."""
        self._router.close()

    @operation
    def call(self, /, op: str, **fields: Any) -> Plan[Any]:
        """Any operation of the protocol, with its fields and result as they are on the wire."""
        message = {"op": op, "model": self.model, **fields}
        kind = form_of(message).kind

        def work(link: Link) -> Plan[Any]:
            if kind.transfer or kind is Import:
                message.setdefault("client", link.connection.transfer_id)
            return link.call(message, kind.writes)

        return self._router.to_writer(message["model"], work)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the settings only, so a client can be handed to another process."""
        return functools.partial(type(self), **self._options), (self._router.endpoints, self.model)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({','.join(self._router.endpoints)!r}, model={self.model!r})"

    def _call(
        self, reach: Reach, message: Message, answer: Callable[[Message], T] = _nothing
    ) -> Plan[T]:
        """Send one request about the model, and make the caller's answer of its result."""
        message["model"] = self.model
        return self._router.call(message, reach, answer)
