import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import samples

from fieldwise import load
from fieldwise.training import task

TABLE, Y = samples.clicks(200)
LABELS = [[-1, 1], ["no", "yes"], [False, True], [0.0, 2.5], [2**53, 2**53 + 1]]


@pytest.mark.parametrize("labels", LABELS, ids=str)
@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.Categorical, pl.Series, pa.array])
def test_any_labels_give_the_same_probabilities(labels, form, tmp_path):
    expected = samples.classifier().fit(TABLE, Y).predict_proba(TABLE)
    samples.classifier().fit(TABLE, form([labels[y] for y in Y])).save(tmp_path / "model.fm")
    estimator = load(tmp_path / "model.fm")
    assert estimator.classes_.tolist() == labels
    assert_array_equal(estimator.predict_proba(TABLE), expected)
    assert estimator.predict(TABLE).tolist() == [labels[best] for best in expected.argmax(axis=1)]


def test_many_classes_have_a_column_each():
    estimator = samples.classifier().fit(*samples.grades())
    assert estimator.classes_.tolist() == ["high", "low", "mid"]
    assert estimator.raw_score(TABLE).shape == (200, 3)
    assert_allclose(estimator.predict_proba(TABLE).sum(axis=1), 1)


def test_the_target_may_be_named():
    whole = TABLE.assign(click=Y)
    named = samples.classifier().fit(whole, "click", eval_set=(whole, "click"))
    apart = samples.classifier().fit(TABLE, Y, eval_set=[(TABLE, Y)])
    assert named.field_names_ == list(TABLE)
    assert_array_equal(named.raw_score(whole), apart.raw_score(TABLE))


def test_a_first_batch_of_one_class_trains_given_all_classes():
    estimator = samples.classifier().partial_fit(TABLE, ["b"] * 200, classes=["a", "b", "c"])
    assert set(estimator.predict(TABLE)) == {"b"}
    assert estimator.classes_.tolist() == ["a", "b", "c"]


def test_long_lists_of_labels_are_read_in_pieces_as_one():
    labels = ["no"] * 300_000 + ["maybe", "yes"]
    vector = task.as_vector(labels, len(labels), "y")
    classes = task.find_classes(vector)
    for form in (vector, vector.astype(object)):
        assert classes[task.encode_labels(form, classes).astype(int)].tolist() == labels
