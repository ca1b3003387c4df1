"""`SDClassifier` with scikit-learn's interface. It needs the `sklearn` extra."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from sdstream.errors import InputError
from sdstream.estimator.kinds import create
from sdstream.inputs.batches import Batch, Floats, Table, read_batch, read_weights
from sdstream.inputs.codes import with_long_ids_as_text
from sdstream.inputs.rows import Name


class SDClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier for scikit-learn that takes strings, dates and gaps as they are.

    The settings are those of `sdstream.SDClassifier`, except that `seed` is 1 by default, so that
    fitting is repeatable. The fitted model is `model_`, which can be explained, saved and served.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> SDClassifier().fit(X, y).predict([[5.0, 3.4, 1.5, 0.2], [6.9, 3.1, 5.9, 2.2]])
    array([0, 2])
    """

    __metadata_request__fit: ClassVar = {"sample_weight": None}

    def __init__(
        self,
        size: str = "default",
        seed: int | None = 1,
        background: bool = True,
        balanced: bool = False,
        categorical: Sequence[Name] = (),
        entities: Sequence[Name] = (),
        time: Name | None = None,
        label_delay: str | float | None = None,
    ) -> None:
        self.size = size
        self.seed = seed
        self.background = background
        self.balanced = balanced
        self.categorical = categorical
        self.entities = entities
        self.time = time
        self.label_delay = label_delay

    def fit(self, X: Any, y: Any, **params: Any) -> Self:
        """Start afresh, and learn the rows in the order of `time`, or else shuffled.

        It takes `sample_weight`. Named in the signature, that would promise scikit-learn that a
        weight of 2 equals a repeated row, and a row that is repeated is learned by heart.
        """
        if unknown := params.keys() - {"sample_weight"}:
            raise TypeError(f"fit() got an unexpected keyword argument {min(unknown)!r}")
        model = self._new_model()
        batch, y = self._read(X, is_first=True), self._read_labels(X, y)
        weights = read_weights(params.get("sample_weight"), len(batch))
        if weights is not None and not weights.any():
            raise InputError("every sample weight is zero")
        if self.time is None:
            order = np.random.default_rng(self.seed).permutation(len(batch))
        else:
            order = np.argsort(_times(batch, self.time), kind="stable")
        rows = batch[order] if isinstance(batch, Table) else [batch[i] for i in order]
        model.learn_many(rows, y[order], None if weights is None else weights[order])
        self.model_, self.classes_ = model, unique_labels(y)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn more rows, in the order given. New classes may come at any call."""
        is_first = not hasattr(self, "model_")
        batch, y = self._read(X, is_first), self._read_labels(X, y)
        given = (y, classes, getattr(self, "classes_", None))
        classes = unique_labels(*(labels for labels in given if labels is not None))
        model = self._new_model() if is_first else self.model_
        model.learn_many(batch, y, sample_weight)
        self.model_, self.classes_ = model, classes
        return self

    def predict_proba(self, X: Any) -> Floats:
        """A column for each of `classes_`. One that no learned row had is all zeros."""
        check_is_fitted(self, "model_")
        learned = self.model_.predict_batch(self._read(X, is_first=False))
        proba = np.zeros((len(learned), len(self.classes_)))
        proba[:, self.classes_.searchsorted(self.model_.classes)] = learned
        return proba

    def predict(self, X: Any) -> NDArray[Any]:
        best = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[best])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    def _new_model(self) -> Any:
        return create(**self.get_params())

    def _read(self, X: Any, is_first: bool) -> Batch:
        is_records = isinstance(X, list) and bool(X) and isinstance(X[0], dict)
        if not is_records and not nw.dependencies.is_into_dataframe(X):
            X = check_array(X, "csr", dtype=None, ensure_all_finite=False, estimator=self)
        validate_data(self, X, reset=is_first, skip_check_array=True)
        if is_first:
            self._is_sparse = sparse.issparse(X)
        elif (
            sparse.issparse(X) != self._is_sparse
        ):  # a zero is absent in one, a number in the other
            X = sparse.csr_array(X) if self._is_sparse else X.toarray()
        batch = read_batch(with_long_ids_as_text(X, [*self.categorical, *self.entities]))
        if not len(batch):
            raise InputError("there are no rows")
        if is_first:
            self._names = batch.names if isinstance(batch, Table) and batch.declared else ()
        elif isinstance(batch, Table) and batch.declared and len(batch.names) == len(self._names):
            # Between a frame and an array, scikit-learn matches columns by position.
            names = dict(zip(batch.names, self._names, strict=True))
            if names.keys().isdisjoint(self._names):
                dates = frozenset(map(names.__getitem__, batch.dates))
                batch = replace(batch, names=self._names, dates=dates)
        return batch

    def _read_labels(self, X: Any, y: Any) -> NDArray[Any]:
        labels = column_or_1d(y, warn=True)
        labels = check_array(labels, ensure_2d=False, dtype=None, input_name="y")
        check_consistent_length(X, labels)
        check_classification_targets(labels)
        return np.asarray(labels)


def _times(batch: Batch, name: Name) -> Floats:
    if isinstance(batch, Table) and name in batch.names:
        times = batch.numbers[:, batch.names.index(name)]
    else:
        values = (row.get(name) for row in (batch if isinstance(batch, list) else ()))
        times = np.array([value if isinstance(value, float) else np.nan for value in values])
    if np.isnan(times).all():
        raise InputError(f"time is {name!r}, but no row has a date or a number there")
    return times
