"""`partial_fit` after a stacked fit."""

import copy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from fieldwise import FMClassifier, FMRegressor, load
from fieldwise.archive import ModelFileError


def make_rows(n_rows=1500):
    rng = np.random.default_rng(0)
    item, (a, b, c) = rng.integers(30, size=n_rows), rng.normal(size=(3, n_rows))
    table = pd.DataFrame({"item": item.astype(str), "a": a, "b": b, "c": c})
    corner = (a > 0) & (b > 0) & (c > 0)
    return table, rng.normal(size=30)[item] + a + 3 * corner + rng.normal(0, 0.5, n_rows)


TABLE, Y = make_rows()


@pytest.fixture(scope="module")
def stacked():
    model = FMRegressor(random_state=0, max_iter=80).fit(TABLE, Y)
    assert "trees" in model.summary()
    return model


def test_a_tiny_batch_leaves_the_scores_nearly_as_they_were(stacked):
    model = copy.deepcopy(stacked).partial_fit(TABLE[:2].assign(item="new"), Y[:2])
    assert np.std(model.predict(TABLE) - stacked.predict(TABLE)) < 0.1 * Y.std()


@pytest.mark.parametrize("n_rows", [1, 100])
def test_unseen_values_do_not_take_after_the_latest_batch(stacked, n_rows):
    highest = np.argsort(-Y)[:n_rows]
    model = copy.deepcopy(stacked).partial_fit(TABLE.iloc[highest], Y[highest])
    for changed in TABLE.assign(item="new"), TABLE.assign(a=np.nan):
        assert_allclose(model.predict(changed).mean(), model.predict(TABLE).mean(), atol=0.15)


def test_trees_without_the_rest_of_their_offset_are_a_damaged_state(stacked):
    model = copy.deepcopy(stacked)
    del model._fit.state["offset_linear"]
    with pytest.raises(ModelFileError, match="offset_linear"):
        model.partial_fit(TABLE[:2], Y[:2])


def test_new_indices_of_a_file_join_the_target_encoding(tmp_path):
    rng = np.random.default_rng(0)

    def write_rows(n_rows, first_user):
        users, items = rng.integers([[150], [40]], size=(2, n_rows))
        labels = rng.random(n_rows) < expit(np.sin(users) + np.cos(items))
        rows = zip(labels, items, users + first_user, strict=True)
        path = tmp_path / f"from_{first_user}.ffm"
        path.write_text("".join(f"{int(y)} 0:{item}:1 1:{user}:1\n" for y, item, user in rows))
        return path

    model = FMClassifier(random_state=0, max_iter=80).fit(write_rows(4000, first_user=100))
    before = model._fit.state["encoding_sums"]
    after = model.partial_fit(write_rows(40, first_user=500))._fit.state["encoding_sums"]
    assert len(after) > len(before)
    assert after[:, 2].sum() == before[:, 2].sum() + 2 * 40


def make_denials(n_rows, seed):
    """Access is denied for a few pairs of ids, each of which is enough by itself."""
    rng, truth = np.random.default_rng(seed), np.random.default_rng(99)
    a, b, c = rng.integers(40, size=(3, n_rows))
    is_forbidden = (truth.random((40, 40)) < 0.1)[a, b] | (truth.random((40, 40)) < 0.1)[b, c]
    table = pd.DataFrame({"a": a, "b": b, "c": c}).astype(str)
    return table, is_forbidden ^ (rng.random(n_rows) < 0.02)


def test_the_target_encoding_adds_up_over_batches_and_files(tmp_path):
    first, (table, y) = make_denials(4000, 0), make_denials(3000, 1)
    model = FMClassifier(random_state=0, max_iter=80, n_factors=3).fit(*first)
    before = model.evaluate(*make_denials(5000, 2))["log_loss"]
    model.save(tmp_path / "model.fm")
    table.loc[:9, "a"] = "new"
    model = load(tmp_path / "model.fm").partial_fit(table, y, sample_weight=np.full(3000, 2))
    sums = model._fit.state["encoding_sums"][: len(model.encoded_names_)]
    in_column = np.char.startswith(model.encoded_names_.astype(str), "b=")
    assert_allclose(sums[in_column].sum(axis=0), [10_000, first[1].sum() + 2 * y.sum(), 7000])
    assert_allclose(sums[model.encoded_names_ == "a=new"], [[20, 2 * y[:10].sum(), 10]])
    assert model.evaluate(*make_denials(5000, 2))["log_loss"] < 0.85 * before
