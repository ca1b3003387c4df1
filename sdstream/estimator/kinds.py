"""The kinds of model by name, and the ways to get one: make it, or open its file."""

import importlib
import inspect
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sdstream.errors import InputError, ModelFileError

if TYPE_CHECKING:
    from sdstream.estimator.base import Estimator

KINDS = {
    "sd": "sdstream.sd.classifier:SDClassifier",
    "sequential-nn": "sdstream.devroye.sequential:SequentialNNClassifier",
    "registered-nn": "sdstream.devroye.registered:RegisteredNNClassifier",
    "knn": "sdstream.devroye.knn:KNNClassifier",
    "rank-knn": "sdstream.devroye.rank:RankKNNClassifier",
    "kernel": "sdstream.devroye.parzen:KernelClassifier",
    "recursive-kernel": "sdstream.devroye.recursive:RecursiveKernelClassifier",
    "partition": "sdstream.devroye.partition:PartitionClassifier",
    "kleinberg": "sdstream.kleinberg.classifier:KleinbergClassifier",
}


def estimator_class(kind: str) -> "type[Estimator]":
    if not isinstance(kind, str) or kind not in KINDS:
        raise InputError(f"there is no kind of model {kind!r}; the kinds are {', '.join(KINDS)}")
    module, name = KINDS[kind].split(":")
    found: type[Estimator] = getattr(importlib.import_module(module), name)
    return found


def create(kind: str = "sd", /, **settings: Any) -> "Estimator":
    """A new model of a named kind. Kinds with nothing random in them ignore a `seed`."""
    cls = estimator_class(kind)
    accepted = inspect.signature(cls).parameters
    if unknown := sorted(settings.keys() - accepted.keys() - {"seed"}):
        raise InputError(f"{kind} has no setting {unknown[0]!r}; it has {', '.join(accepted)}")
    return cls(**{name: value for name, value in settings.items() if name in accepted})


def load(path: str | os.PathLike[str]) -> "Estimator":
    """Open a model that was written by `save`."""
    try:
        return loads(Path(path).read_bytes())
    except ModelFileError as error:
        raise ModelFileError(f"{path}: {error}") from None


def loads(data: bytes, cls: "type[Estimator] | None" = None) -> "Estimator":
    """Open a model from the result of `to_bytes`. `cls` may be your own subclass of its kind."""
    from sdstream.persistence.modelfile import unpack

    try:
        state = unpack(data)
        return (cls or estimator_class(state["kind"])).from_state(state)
    except ModelFileError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise ModelFileError(f"the model file is inconsistent: {error!r}") from error


loads.__module__ = "sdstream"  # pickles name it, so they outlive any move inside the package


def warm_up(*kinds: str) -> None:
    """Get these kinds' kernels ready (all, if none is named), so that no later call compiles."""
    for kind in kinds or KINDS:
        estimator_class(kind).warm_up()
