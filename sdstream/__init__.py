"""Classifiers that keep learning while they serve.

Names are imported when first used, so that the clients can share the input rules without numba.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sdstream.errors import InputError, LimitError, ModelFileError
from sdstream.estimator.kinds import KINDS, create, load, loads, warm_up

if TYPE_CHECKING:
    from sdstream.devroye.knn import KNNClassifier
    from sdstream.devroye.partition import PartitionClassifier
    from sdstream.devroye.parzen import KernelClassifier
    from sdstream.devroye.rank import RankKNNClassifier
    from sdstream.devroye.recursive import RecursiveKernelClassifier
    from sdstream.devroye.registered import RegisteredNNClassifier
    from sdstream.devroye.sequential import SequentialNNClassifier
    from sdstream.kleinberg.classifier import KleinbergClassifier
    from sdstream.kleinberg.embedding import StochasticEmbedding
    from sdstream.kleinberg.measures import measure
    from sdstream.sd.classifier import SDClassifier
    from sdstream.sd.merging import merge

__all__ = [
    "KINDS",
    "InputError",
    "KNNClassifier",
    "KernelClassifier",
    "KleinbergClassifier",
    "LimitError",
    "ModelFileError",
    "PartitionClassifier",
    "RankKNNClassifier",
    "RecursiveKernelClassifier",
    "RegisteredNNClassifier",
    "SDClassifier",
    "SequentialNNClassifier",
    "StochasticEmbedding",
    "create",
    "load",
    "loads",
    "measure",
    "merge",
    "warm_up",
]

_PLACES = [
    *KINDS.values(),
    "sdstream.kleinberg.embedding:StochasticEmbedding",
    "sdstream.kleinberg.measures:measure",
    "sdstream.sd.merging:merge",
]


def __getattr__(name: str) -> Any:
    for place in _PLACES:
        module, _, found = place.partition(":")
        if found == name:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'sdstream' has no attribute {name!r}")
