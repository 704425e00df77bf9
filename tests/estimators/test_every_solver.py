"""What users of other FM libraries ran into, with each solver."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss
from support import samples
from support.quality import loss_of

from fieldwise import load
from fieldwise.solvers.dispatch import SOLVERS

TABLE, Y = samples.clicks(300)
LIBRARIES = [pd.DataFrame, pl.DataFrame, pa.table]


@pytest.fixture(params=SOLVERS)
def settings(request):
    return {"model": "auto", "solver": request.param, "max_iter": 24}


def test_a_csv_file_gives_its_tables_predictions_and_blank_lines_none(settings, tmp_path):
    TABLE.assign(click=Y).to_csv(tmp_path / "train.csv", index=False)
    (tmp_path / "new.csv").write_text(TABLE[:3].to_csv(index=False) + "\n\n")
    from_file = samples.classifier(**settings).fit(tmp_path / "train.csv", "click")
    expected = samples.classifier(**settings).fit(TABLE, Y).raw_score(TABLE[:3])
    assert_allclose(from_file.raw_score(tmp_path / "new.csv"), expected, atol=1e-6)


@pytest.mark.parametrize("library", LIBRARIES)
def test_ffm_takes_text_numbers_and_tags_as_a_field_each(library):
    table = library(samples.with_tags(TABLE).to_dict("list"))
    estimator = samples.classifier(model="ffm").fit(table, Y)
    assert estimator.field_names_ == ["user", "item", "city", "price", "tags"]
    of_tags = estimator.encoded_names_[estimator.encoded_fields_ == 4]
    assert set(of_tags) == {f"tags={tag}" for tag in [*"abcde", "(missing)", "(rare)"]}
    assert estimator.factors_.shape == (len(estimator.encoded_names_), 5, 3)


@pytest.mark.parametrize("also_in_fit", [False, True])
def test_nan_and_none_are_one_missing_value_in_every_library(settings, also_in_fit):
    def with_gaps(library, gap):
        cells = TABLE.to_dict("list")
        cells["user"][::5], cells["price"][::3] = [None] * 60, [gap] * 100
        return library(cells)

    runs = []
    for library, gap in zip(LIBRARIES, [np.nan, None, np.nan], strict=True):
        train = with_gaps(library, gap) if also_in_fit else library(TABLE.to_dict("list"))
        estimator = samples.classifier(**settings).fit(train, Y)
        runs += [estimator.raw_score(with_gaps(library, cell)) for cell in (np.nan, None)]
    assert np.isfinite(runs).all()
    assert_array_equal(runs, runs[:1] * 6)


def test_category_codes_and_the_spelling_of_unseen_ids_do_not_count(settings):
    estimator = samples.classifier(**settings).fit(TABLE.astype({"city": "category"}), Y)
    in_z = TABLE[TABLE["city"] == "z"]
    recoded = in_z.assign(city=pd.Categorical(in_z["city"].tolist()))
    assert_array_equal(estimator.raw_score(recoded), estimator.raw_score(TABLE)[in_z.index])
    unseen = TABLE.iloc[[0, 0]].assign(user=["new", "newer"], item=[77, 10**12])
    scores = [*estimator.raw_score(unseen), *estimator.raw_score(unseen)]
    assert np.isfinite(scores).all() and len(set(scores)) == 1


@pytest.mark.parametrize("labels", [[-1, 1], ["no", "yes"]], ids=str)
def test_the_spelling_of_labels_does_not_count(settings, labels):
    expected = samples.classifier(**settings).fit(TABLE, Y).predict_proba(TABLE)
    estimator = samples.classifier(**settings).fit(TABLE, np.array(labels)[Y])
    assert_array_equal(estimator.predict_proba(TABLE), expected)
    assert (estimator.classes_.tolist(), expected.shape) == (labels, (300, 2))
    assert_array_equal(estimator.predict(TABLE), np.array(labels)[expected.argmax(axis=1)])


@pytest.mark.parametrize("loss", ["logistic", "softmax", "squared"])
def test_the_reported_validation_loss_is_that_of_predict(settings, loss):
    make_estimator, make_data = samples.TASKS[loss]
    validation = make_data(300, seed=1)
    estimator = make_estimator(**settings).fit(*make_data(), eval_set=validation)
    reported = estimator.history_[estimator.best_iteration_ - 1]["validation_loss"]
    assert loss_of(estimator, *validation) == pytest.approx(reported, abs=1e-6)


def test_one_positive_in_a_thousand_gives_finite_figures(settings):
    table, y = samples.signal(4000)[0], np.arange(4000) % 1000 == 0
    estimator = samples.classifier(**settings | {"max_iter": None}).fit(table[:3000], y[:3000])
    assert np.isfinite([figure for epoch in estimator.history_ for figure in epoch.values()]).all()
    assert loss_of(estimator, table[3000:], y[3000:]) < 1.5 * log_loss(y, np.full(4000, 0.001))


def test_a_class_weighted_three_to_one_gives_three_quarters(settings):
    table, y = {"constant": ["a"] * 2000}, np.tile([0, 1], 1000)
    estimator = samples.classifier(**settings, class_weight={1: 3}).fit(table, y)
    assert estimator.predict_proba(table)[0, 1] == pytest.approx(0.75, abs=0.03)


def test_a_loaded_model_learns_new_ids_and_keeps_old_ones(settings, tmp_path):
    table, y, _ = samples.films(3000)
    samples.regressor(**settings).fit(table, y).save(tmp_path / "model.fm")
    estimator = load(tmp_path / "model.fm")
    before = estimator.predict(table)
    day = pd.DataFrame({"user": [900, 901] * 30, "film": [900, 900, 901] * 20})
    fan, critic = estimator.partial_fit(day, np.tile([2.0, 0.0], 30)).predict(day[:2])
    assert fan > critic + 1
    assert np.std(estimator.predict(table) - before) < 0.3 * np.std(before)
