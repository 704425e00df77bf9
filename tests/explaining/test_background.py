"""The background statistics that a fit keeps for Shapley values."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import samples, zoo

from fieldwise import Files, ModelFileError, archive, load
from fieldwise.explaining.background import compute_background, merge_backgrounds
from fieldwise.training import background

TABLE, Y = samples.ratings(600)
MORE, MORE_Y = samples.ratings(300, seed=1)
MORE = MORE[lambda rows: rows["city"] != "x"].replace({"user": {"u1": "new"}})
MORE_Y = MORE_Y[MORE.index]


def get_baseline(estimator, rows=TABLE):
    return estimator.explain(rows[:1])["(baseline)"].item()


@pytest.mark.parametrize("model", ["linear", "poly2", "fm", "ffm", "fwfm"])
def test_a_fit_keeps_what_the_training_rows_would_give(model, tmp_path):
    samples.regressor(model=model).fit(TABLE, Y).save(tmp_path / "model.fm")
    estimator = load(tmp_path / "model.fm")
    assert get_baseline(estimator) == pytest.approx(estimator.raw_score(TABLE).mean(), abs=1e-4)
    assert_allclose(estimator.explain(MORE), estimator.explain(MORE, background=TABLE), atol=1e-4)


@pytest.mark.parametrize(
    ("model", "tolerance"), [("linear", 1e-5), ("poly2", 0.015), ("fm", 0.015), ("ffm", 0.015)]
)
def test_the_background_follows_partial_fit(model, tolerance):
    """Each column has one entry: pairs within a column keep the earlier rows' old weights."""
    estimator = samples.regressor(model=model, continuous="price")
    estimator.fit(TABLE, Y).partial_fit(MORE, MORE_Y + 20)
    against_all = estimator.explain(MORE, background=pd.concat([TABLE, MORE]))
    assert_allclose(estimator.explain(MORE), against_all, atol=tolerance * Y.std())
    assert abs(get_baseline(estimator) - estimator.raw_score(TABLE).mean()) > 0.05 * Y.std()


def test_the_counts_of_crosses_follow_partial_fit():
    shared, train, new = zoo.case("default")
    more = pd.concat([new] * 10)
    estimator = copy.deepcopy(shared).partial_fit(more, more["user"] > 3)
    against_all = estimator.explain(new, background=pd.concat([train, more]))
    assert_allclose(estimator.explain(new), against_all, atol=0.05)


@pytest.mark.parametrize("fate", ["kept", "replaced", "dropped"])
def test_leaf_counts_carry_over_if_the_splits_stay(fate):
    estimator, train, new = zoo.case("linear trees")
    previous = estimator._fit.model
    trees = {
        "kept": replace(previous.trees, leaves=previous.trees.leaves * 2),
        "replaced": replace(previous.trees, thresholds=previous.trees.thresholds + 1),
        "dropped": None,
    }[fate]
    model = replace(previous, trees=trees)

    def summarise(rows):
        return compute_background(model, [zoo.encoded(estimator, rows)], len(rows))

    merged = merge_backgrounds(model, summarise(new), previous, np.arange(model.encoder.n_features))
    counted = pd.concat([train, new]) if fate == "kept" else new
    assert_array_equal(merged.leaf_counts, summarise(counted).leaf_counts)


def test_an_imported_model_takes_its_first_rows_as_background():
    estimator, _, rows = zoo.IMPORTED["libffm"]()
    estimator.set_params(random_state=0)
    actual = estimator.partial_fit(rows).partial_fit(rows).explain(rows)["(baseline)"][0]
    assert actual == pytest.approx(estimator.raw_score(rows).mean(), abs=0.03)


def test_a_large_fit_takes_an_even_sample_of_sorted_rows(monkeypatch):
    monkeypatch.setattr(background, "_FREE_COST", 0)
    table, y = samples.ratings(8000)
    order = np.argsort(y)
    estimator = samples.regressor(max_iter=2).fit(table.iloc[order], y[order])
    error = abs(get_baseline(estimator) - estimator.raw_score(table).mean())
    assert 1e-4 < error < 0.03 * y.std()
    assert estimator._fit.model.background.n_rows == 8000


def test_an_out_of_core_fit_samples_its_background(tmp_path):
    table, y = samples.ratings(60_000)
    table.assign(y=y).sort_values("y").to_parquet(tmp_path / "rows.parquet", row_group_size=1000)
    estimator = samples.regressor(max_iter=2).fit(
        Files(tmp_path / "rows.parquet", memory="1MB"), "y"
    )
    error = abs(get_baseline(estimator) - estimator.raw_score(table).mean())
    assert 1e-4 < error < 0.1 * y.std()
    assert estimator._fit.model.background.n_rows == 60_000


@pytest.mark.parametrize("name", ["n_rows", "means", "terms", "counts", "strays"])
def test_a_background_that_does_not_fit_is_refused(name, tmp_path):
    zoo.case("fm crosses").estimator.save(path := tmp_path / "model.fm")
    content = archive.read_archive(path)
    arrays = content["background"]
    if name == "n_rows":
        arrays[name] = 0
    else:
        arrays[name] = arrays[name] + 1000 if name == "strays" else arrays[name][1:]
    archive.write_archive(path, content)
    with pytest.raises(ModelFileError, match="the background does not fit"):
        load(path)


def test_a_file_without_a_background_asks_for_one(tmp_path):
    estimator, train, new = zoo.case("fm crosses")
    estimator.save(path := tmp_path / "model.fm")
    archive.write_archive(path, archive.read_archive(path) | {"background": None})
    with pytest.raises(ValueError, match="pass some as background"):
        load(path).explain(new)
    assert_array_equal(load(path).explain(new, background=train), estimator.explain(new))
