import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from scipy import sparse
from sklearn.datasets import load_iris
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import sdstream
from sdstream.sklearn import SDClassifier


def orders(n=600):
    rng = np.random.default_rng(0)
    columns = {
        "amount": [None if a < 0.1 else a for a in rng.random(n).tolist()],
        "country": rng.choice(np.array(["NG", "RO", "DE", None]), n).tolist(),
    }
    frame = pd.DataFrame(columns)
    return columns, np.where((frame.amount > 0.5) & (frame.country != "DE"), "fraud", "fine")


def test_it_passes_the_checks_of_scikit_learn():
    check_estimator(SDClassifier(), on_skip=None)
    check_dataframe_column_names_consistency("SDClassifier", SDClassifier())


def test_a_table_that_is_sorted_by_class_is_learned():
    assert cross_val_score(SDClassifier(), *load_iris(return_X_y=True)).mean() > 0.92


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_search_over_a_pipeline_takes_strings_and_gaps(frame):
    columns, y = orders()
    pipeline = make_pipeline(FunctionTransformer(), SDClassifier())
    grid = {"sdclassifier__size": ["small", "default"]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="roc_auc").fit(frame(columns), y)
    assert search.best_score_ > 0.98
    assert search.best_estimator_[-1].model_.explain_one({"amount": 0.9}).rival in y


def test_other_forms_of_the_same_rows_get_the_same_answers():
    columns, y = orders()
    frame = pd.DataFrame(columns)
    model = SDClassifier().fit(frame, y)
    with pytest.warns(UserWarning, match="feature names"):
        assert np.array_equal(model.predict_proba(frame.to_numpy()), model.predict_proba(frame))
    records = frame.to_dict("records")
    by_records = SDClassifier().fit(records, y).predict_proba(records)
    assert np.array_equal(by_records, model.predict_proba(frame))
    words = CountVectorizer().fit_transform(f"{label} word{i % 9}" for i, label in enumerate(y))
    model.fit(words, y)
    assert sparse.issparse(words)
    assert np.array_equal(model.predict_proba(words.toarray()), model.predict_proba(words))


def test_partial_fit_is_the_stream_and_has_a_column_for_every_class():
    columns, y = orders()
    frame, model, stream = pd.DataFrame(columns), SDClassifier(), sdstream.SDClassifier(seed=1)
    model.partial_fit(frame[:200], y[:200], classes=["fine", "fraud", "doubtful"])
    model.partial_fit(frame[200:], y[200:])
    stream.learn_many(frame, y)
    assert model.classes_.tolist() == ["doubtful", "fine", "fraud"]
    assert np.array_equal(model.predict_proba(frame)[:, 1:], stream.predict_proba_many(frame))


def test_with_a_time_fit_goes_in_its_order():
    columns, y = orders()
    frame = pd.DataFrame(columns).assign(at=pd.date_range("2024-01-01", periods=len(y), freq="h"))
    stream = sdstream.SDClassifier(seed=1, time="at")
    stream.learn_many(frame, y)
    model = SDClassifier(time="at").fit(frame[::-1], y[::-1])
    assert np.array_equal(model.predict_proba(frame), stream.predict_proba_many(frame))
    with pytest.raises(sdstream.InputError, match="'when'"):
        SDClassifier(time="when").fit(frame, y)


def test_weights_follow_their_rows_through_the_shuffle_and_a_pipeline():
    X = np.random.default_rng(0).random((400, 2))
    y, is_wrong = X[:, 0] > 0.5, np.arange(400) >= 150
    pipeline = make_pipeline(FunctionTransformer(), SDClassifier())
    pipeline.fit(X, y ^ is_wrong, sdclassifier__sample_weight=~is_wrong)
    assert pipeline.score(X, y) > 0.9
    with sklearn.config_context(enable_metadata_routing=True):
        model = SDClassifier().set_fit_request(sample_weight=True)
        assert make_pipeline(model).fit(X, y ^ is_wrong, sample_weight=~is_wrong).score(X, y) > 0.9
    with pytest.raises(TypeError, match="weights"):
        SDClassifier().fit(X, y, weights=is_wrong)
