"""Run on another backend with KERAS_BACKEND=jax or KERAS_BACKEND=tensorflow."""

import itertools
import re
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from support.fitted import case

from fieldwise.keras import FactorizationMachine, ids_and_values

as_array = keras.ops.convert_to_numpy


def on_ids(layer):
    inputs = [keras.Input((None,), dtype="int32"), keras.Input((None,))]
    return keras.Model(inputs, layer(inputs))


@pytest.mark.parametrize(
    "name", ["linear", "fm", "fm lists", "fm classes", "fm counts", "fm dense", "fm sparse"]
)
def test_a_fitted_models_scores_are_reproduced_from_ids_and_from_dense_rows(name):
    model, X, _ = case(name)
    layer, expected = FactorizationMachine.from_model(model), model.raw_score(X)
    for rows in (ids_and_values(model, X), model.encode(X).toarray()):
        scores = as_array(layer(rows)).reshape(expected.shape)
        assert_allclose(scores, expected, atol=1e-5 * max(1, expected.std()), rtol=0)


@pytest.mark.parametrize("name", ["ffm", "fwfm side table", "poly2", "crosses"])
def test_other_formulas_are_refused_by_name(name):
    model = case(name)[0]
    with pytest.raises(ValueError, match=re.escape(f"{model.model_!r}, and only 'linear', 'fm'")):
        FactorizationMachine.from_model(model)


def test_the_identity_equals_the_sum_over_pairs():
    rng = np.random.default_rng(0)
    x, layer = rng.normal(size=(7, 5)), FactorizationMachine(3, units=2)
    layer.build(x.shape)
    w0, w, v = weights = [rng.normal(size=array.shape) for array in layer.get_weights()]
    layer.set_weights(weights)
    pairs = itertools.combinations(range(5), 2)
    expected = w0 + x @ w + sum(np.outer(x[:, i] * x[:, j], (v[i] * v[j]).sum(1)) for i, j in pairs)
    assert_allclose(as_array(layer(x)), expected, atol=1e-5)
    ones = as_array(layer(np.array([[1, 0, 0, 1, 1]])))
    assert_allclose(as_array(layer([np.array([[4, 0, 3]])])), ones, atol=1e-5)


def test_it_learns_a_product_that_no_linear_model_can():
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(600, 4)).astype(np.float32)
    model = keras.Sequential([keras.Input((4,)), FactorizationMachine(2, activation="sigmoid")])
    model.compile(keras.optimizers.Adam(0.1), "binary_crossentropy", metrics=["accuracy"])
    history = model.fit(x, x[:, 0] * x[:, 1] > 0, epochs=6, batch_size=60, verbose=0).history
    assert history["accuracy"][-1] > 0.9


@pytest.mark.parametrize("name", ["fm classes", "fm dense"])
def test_it_fine_tunes_and_survives_saving(name, tmp_path):
    fitted, X, _ = case(name)
    penalty = keras.regularizers.L2(1e-4)
    layer = FactorizationMachine.from_model(fitted, activation="tanh", factors_regularizer=penalty)
    model, rows, before = on_ids(layer), ids_and_values(fitted, X), layer.get_weights()
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    model.fit(rows, np.zeros((len(X), layer.units)), batch_size=150, verbose=0)
    assert not any(map(np.array_equal, before, layer.get_weights(), strict=True))
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert_array_equal(loaded.predict(rows, 300, verbose=0), model.predict(rows, 300, verbose=0))
    assert loaded.layers[-1].get_config() == layer.get_config()


def test_a_dense_model_survives_saving(tmp_path):
    fitted, X, _ = case("fm dense")
    keras.Sequential([keras.Input((5,)), FactorizationMachine.from_model(fitted)]).save(
        tmp_path / "m.keras"
    )
    scores = keras.saving.load_model(tmp_path / "m.keras").predict(X, 300, verbose=0)
    assert_allclose(scores[:, 0], fitted.raw_score(X), atol=1e-5)


def test_input_of_the_wrong_shape_is_explained():
    with pytest.raises(ValueError, match="needs n_features"):
        on_ids(FactorizationMachine())
    with pytest.raises(ValueError, match="pass ids in a list"):
        FactorizationMachine(n_features=50)(np.zeros((2, 3), np.int32))
    with pytest.raises(ValueError, match="alike"):
        FactorizationMachine(n_features=50)([np.zeros((2, 3), np.int32), np.ones((2, 1))])
    with pytest.raises(ValueError, match="n_factors must be"):
        FactorizationMachine(0)


def test_rows_are_padded_with_zeros_and_repeated_entries_summed():
    model = case("fm sparse")[0]
    X = sparse.csr_array(([1.0, 2, 4, 5], [7, 3, 7, 9], [0, 3, 3, 4]), (3, 30))
    ids, values = ids_and_values(model, X, n_slots=3)
    assert ids.tolist() == [[3, 7, 0], [0, 0, 0], [9, 0, 0]]
    assert values.tolist() == [[2, 5, 0], [0, 0, 0], [5, 0, 0]]
    assert X.nnz == 4
    with pytest.raises(ValueError, match=r"row 1 .* has 2 features"):
        ids_and_values(model, X, n_slots=1)


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "keras_clicks.py"))
    assert float(capsys.readouterr().out.split()[-1]) > 0.65
