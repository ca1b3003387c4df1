"""The function that pickles of release 0.1.0 name."""

from typing import Any

from sdstream.estimator.kinds import loads


def _unpickle(cls: Any, data: bytes) -> Any:
    return loads(data, cls)
