"""A river estimator whose model lives in a daemon."""

import contextlib
import inspect
import os
import threading
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from river import base

from sdstream.inputs.batches import read_batch
from sdstream.inputs.frames import labels_like, probabilities_like
from sdstream.protocol.errors import DaemonError, ModelExistsError, UnknownModelError
from sdstream.protocol.keys import File
from sdstream_client.client import Client
from sdstream_client.learning import Id


class RemoteClassifier(base.Classifier):
    """A river classifier that learns and predicts in an sdstream daemon.

    Parameters
    ----------
    endpoint
        The daemon's address, or a cluster's addresses. By default, the local daemon.
    model
        A name in the daemon. Everything that uses the name shares that model, clones and copies
        too. With None the estimator has a model of its own, as a local one would: a clone starts
        empty, a copy or pickle takes the model along, and the daemon drops it with the estimator.
    kind, settings
        What to create if the model does not exist yet, such as `"sd"` and `{"size": "small"}`.
    timeout, key, server_key
        As for `Client`.
    """

    def __init__(
        self,
        endpoint: str | Sequence[str] | None = None,
        model: str | None = None,
        kind: str | None = None,
        settings: dict[str, Any] | None = None,
        timeout: float | None = None,
        key: File | None = None,
        server_key: File | None = None,
    ) -> None:
        self.endpoint = endpoint
        self.model = model
        self.kind = kind
        self.settings = settings
        self.timeout = timeout
        self.key = key
        self.server_key = server_key
        name = f"river-{uuid.uuid4().hex}" if model is None else model
        # An estimator must see what it has just learned, so replicas are not asked.
        self._client = Client(
            endpoint, name, timeout=timeout, key=key, server_key=server_key, max_stale=0
        )
        self._exists = False
        self._unpickled: bytes | None = None  # a model file that the daemon has yet to get
        self._lock = threading.Lock()

    @property
    def client(self) -> Client:
        """The `Client` of this estimator's model."""
        return self._created() if self.model is None else self._client

    def _created(self) -> Client:
        if not self._exists:
            with self._lock:
                self._create()
        return self._client

    def _create(self) -> None:
        if self._exists:
            return
        with contextlib.suppress(ModelExistsError):
            if self._unpickled is None:
                self._client.create_model(self.kind, self.settings)
            else:
                self._client.import_model(self._unpickled)
        if self.model is None:
            access = {"key": self.key, "server_key": self.server_key}
            weakref.finalize(self, _drop, os.getpid(), self.endpoint, self._client.model, access)
        self._exists, self._unpickled = True, None

    def learn_one(self, x: Any, y: Any, w: float = 1.0) -> None:
        self._created().learn_one(x, y, w)

    def learn_many(self, X: Any, y: Any, w: Any = None) -> None:
        self._created().learn_many(X, y, w)

    def predict_then_learn_many(self, X: Any, y: Any, w: Any = None) -> Any:
        return self._created().predict_then_learn_many(X, y, w)

    def predict_one(self, x: Any, *, id: Id | None = None, **kwargs: Any) -> Any:
        if id is not None:
            return self._created().predict_one(x, id=id)
        return self._predict(lambda client: client.predict_one(x), lambda: None)

    def predict_proba_one(self, x: Any, *, id: Id | None = None, **kwargs: Any) -> Any:
        if id is not None:
            return self._created().predict_proba_one(x, id=id)
        return self._predict(lambda client: client.predict_proba_one(x), dict)

    def label(self, id: Id, y: Any, w: float = 1.0) -> None:
        self.client.label(id, y, w)

    def lookup(self, id: Id) -> dict[str, Any]:
        return self.client.lookup(id)

    def review(self, top: int = 100, by: Literal["risk", "doubt"] = "risk") -> list[dict[str, Any]]:
        return self.client.review(top, by)

    def erase(self, feature: Any, values: Any) -> dict[str, int]:
        return self.client.erase(feature, values)

    def predict_many(self, X: Any) -> Any:
        return self._predict(
            lambda client: client.predict_many(X), lambda: labels_like(X, [], _no_classes(X))
        )

    def predict_proba_many(self, X: Any) -> Any:
        return self._predict(
            lambda client: client.predict_proba_many(X),
            lambda: probabilities_like(X, [], _no_classes(X)),
        )

    def reasons_one(self, x: Any, top: int = 5) -> Any:
        return self.client.reasons_one(x, top)

    def reasons_many(self, X: Any, top: int = 5) -> Any:
        return self.client.reasons_many(X, top)

    def explain_one(self, x: Any, top: int = 5) -> Any:
        return self.client.explain_one(x, top)

    def _predict(self, ask: Callable[[Client], Any], nothing: Callable[[], Any]) -> Any:
        """river predicts before it first learns. That must work, and must create no model."""
        try:
            return ask(self._client if self._unpickled is None else self.client)
        except UnknownModelError:
            if self._exists:
                raise
            return nothing()

    def __getstate__(self) -> tuple[dict[str, Any], bytes | None]:
        owns_model = self.model is None and self._exists
        parameters = {
            name: getattr(self, name) for name in inspect.signature(RemoteClassifier).parameters
        }
        return parameters, self._client.export_model() if owns_model else self._unpickled

    def __setstate__(self, state: tuple[dict[str, Any], bytes | None]) -> None:
        RemoteClassifier.__init__(self, **state[0])
        self._unpickled = state[1]

    @property
    def _multiclass(self) -> bool:
        return True


def _no_classes(X: Any) -> Any:
    return np.empty((len(read_batch(X)), 0))


def _drop(owner: int, endpoint: Any, model: str, access: dict[str, Any]) -> None:
    # This runs in the garbage collector or at exit, where nothing may wait long or raise.
    if owner == os.getpid():
        with contextlib.suppress(DaemonError, OSError):
            Client(endpoint, model, timeout=1, **access).drop_model()
