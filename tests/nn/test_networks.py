import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import samples
from support.fitted import case, products

from fieldwise import Files, FMClassifier, ModelFileError, load, load_scorer, nn
from fieldwise.archive import read_archive, write_archive
from fieldwise.model.network import Layer, Network
from fieldwise.nn.modules import score_on_device
from fieldwise.nn.training_loop import ActiveFeatures, RowAdaGrad
from fieldwise.solvers.sgd import solver as sgd

QUICK = {"n_factors": 3, "hidden_layers": (24,), "batch_size": 64, "random_state": 0}
KINDS = {
    ("fnn", True): nn.FNNClassifier,
    ("fnn", False): nn.FNNRegressor,
    ("deepfm", True): nn.DeepFMClassifier,
    ("deepfm", False): nn.DeepFMRegressor,
}
both_kinds = pytest.mark.parametrize("kind", ["fnn", "deepfm"])


def network(kind, loss="logistic", **settings):
    loss_params = {"loss": loss} if loss in ("squared", "poisson") else {}
    shape = {"n_factors": None} if "fm" in settings else {}
    return KINDS[kind, not loss_params](**QUICK | loss_params | shape | settings)


@cache
def trained(kind, loss):
    return network(kind, loss, max_iter=12).fit(*products(loss, 600, seed=0))


def new_rows(loss):
    return products(loss, 500, seed=1)


@parametrize_with_checks(
    [
        nn.FNNClassifier(n_factors=3, hidden_layers=(16,), max_iter=4, learning_rate=0.02),
        nn.DeepFMRegressor(n_factors=3, hidden_layers=(16,), max_iter=4, learning_rate=0.02),
    ],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{form}_data": "a weight repeats a row only on average"
        for form in ("dense", "sparse")
    },
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator_type", KINDS.values())
def test_an_estimator_has_at_most_three_classes_of_ours(estimator_type):
    assert sum(base.__module__.startswith("fieldwise") for base in estimator_type.__mro__) <= 3


@both_kinds
@pytest.mark.parametrize("loss", samples.TASKS)
def test_a_network_learns_what_a_linear_model_cannot(kind, loss):
    new, new_y = new_rows(loss)
    linear = samples.TASKS[loss][0](model="linear").fit(*products(loss, 600, seed=0))
    assert trained(kind, loss).score(new, new_y) > linear.score(new, new_y) + 0.25


@both_kinds
@pytest.mark.parametrize("loss", ["softmax", "squared"])
def test_pytorch_and_the_kernels_give_the_same_scores(kind, loss, device):
    model, table = trained(kind, loss), new_rows(loss)[0]
    scores = score_on_device(model._fit.model, nn.encode(model, table, device))
    assert_allclose(scores, model._score_rows(table), atol=1e-5)


@given(st.lists(st.integers(1, 70), max_size=2), st.integers(1, 140), st.sampled_from([0, 0.7]))
def test_the_kernel_equals_matrix_products(hidden, n_rows, share):
    fm, table, _ = case("fm classes")
    rng, units = np.random.default_rng(n_rows), fm.transform(table[:n_rows]).astype(float)
    layers = []
    for size in [*hidden, 3]:
        shapes = (units.shape[1], size), size
        layers.append(Layer(*(rng.normal(0, 0.3, shape).astype(np.float32) for shape in shapes)))
        scores = units @ layers[-1].weights + layers[-1].biases
        units = np.maximum(scores, 0)
    model = Network(fm._fit.model, layers, share)
    expected = scores + share * fm.raw_score(table[:n_rows])
    assert_allclose(model.scores(model.encoder.prepare(table[:n_rows]), 1), expected, atol=1e-5)


@both_kinds
@pytest.mark.parametrize("has_fm", [False, True])
def test_frozen_embeddings_are_bit_identical_and_unfrozen_ones_move(kind, has_fm, device):
    fm, table, y = case("fm lists")
    before = fm.transform(table)
    for freeze in (True, False):
        settings = {"max_iter": 2, "device": device} | ({"fm": fm} if has_fm else {})
        model = network(kind, "squared", freeze_embeddings=freeze, **settings).fit(table, y)
        for name in ("factors_", "linear_weights_"):
            assert (getattr(model, name).tobytes() == getattr(model.fm_, name).tobytes()) == freeze
        assert model.embeddings("user").equals(model.fm_.embeddings("user")) == freeze
        assert (model.fm_ is fm) == has_fm
    assert_array_equal(fm.transform(table), before)


def test_a_step_equals_plain_adagrad_and_touches_only_its_rows():
    embedding = nn.FieldEmbedding(6, 2)
    optimiser, sums = RowAdaGrad(embedding, initial_accumulator=0.5), np.full(6, 0.5)
    expected, rng = embedding.weight.detach().numpy().copy(), np.random.default_rng(0)
    for ids in ([[1, 4], [1, 2]], [[4, 4], [0, 1]]):
        values, gradients = rng.normal(size=(2, 2)), rng.normal(size=(2, 2, 2))
        before, used = embedding.weight.detach().clone(), np.unique(ids)
        batch = nn.Batch(torch.tensor(ids), torch.tensor(values).float(), None)
        optimiser.step(
            ActiveFeatures.from_batch(batch),
            torch.tensor(gradients).float(),
            0.1,
            torch.full([len(used)], 2.0),
        )
        for feature in used:
            summed = (gradients * values[..., None])[np.equal(ids, feature)].sum(0)
            sums[feature] += summed @ summed
            expected[feature] -= 0.1 / sums[feature] ** 0.5 * (summed + 2 * expected[feature])
        assert_allclose(embedding.weight.detach(), expected, atol=1e-6)
        assert np.flatnonzero((embedding.weight != before).any(1)).tolist() == used.tolist()


@pytest.mark.parametrize("has_fm", [False, True])
def test_it_stops_on_rows_that_no_fm_trained_on(has_fm, monkeypatch):
    """With a row number as a column, an FM that saw the held-out rows would know their noise."""
    rng = np.random.default_rng(0)
    table, y = pd.DataFrame({"row": np.arange(600).astype(str), "one": "a"}), rng.normal(size=600)
    eager = samples.regressor(min_frequency=1, early_stopping=False, l2=0, learning_rate=1)
    fm = clone(eager).fit(table, y) if has_fm else eager
    sizes, fit_dataset = [], sgd.fit_dataset

    def record_size(initial, dataset, *others):
        sizes.append(len(dataset))
        return fit_dataset(initial, dataset, *others)

    monkeypatch.setattr(sgd, "fit_dataset", record_size)
    model = network("deepfm", "squared", fm=fm, max_iter=3).fit(table, y)
    assert model.fm_.history_[-1]["train_loss"] < 0.1
    assert min(entry["validation_loss"] for entry in model.history_) > 0.7
    assert sizes == [480]


@both_kinds
@pytest.mark.parametrize("metric", ["loss", "auc"])
def test_the_kept_epoch_is_the_best_and_its_metric_is_that_of_predict(kind, metric):
    X, y = samples.clicks(300, seed=1)
    model = network(kind, eval_metric=metric, learning_rate=0.03)
    probabilities = model.fit(*samples.clicks(300), eval_set=(X, y)).predict_proba(X)[:, 1]
    metrics = [entry[f"validation_{metric}"] for entry in model.history_]
    best, measure = (min, log_loss) if metric == "loss" else (max, roc_auc_score)
    assert metrics[model.best_iteration_ - 1] == best(metrics)
    assert model.best_iteration_ < model.n_iter_ < 100
    assert measure(y, probabilities) == pytest.approx(best(metrics), abs=1e-6)


def test_a_seed_repeats_a_fit_and_leaves_pytorchs_state_alone():
    state, rows = torch.get_rng_state(), samples.clicks(300)
    first, second, other = (
        network("deepfm", max_iter=2, random_state=seed).fit(*rows).raw_score(rows[0])
        for seed in (0, 0, 1)
    )
    assert_array_equal(first, second)
    assert not np.allclose(first, other)
    with torch.no_grad():
        network("fnn", max_iter=1, n_jobs=2).fit(*rows)
    assert torch.equal(torch.get_rng_state(), state) and torch.get_num_threads() == 1


@both_kinds
def test_weights_are_honoured(kind):
    table, y = pd.DataFrame({"a": ["x"] * 400}), np.arange(400) % 2
    by_row = network(kind, max_iter=3).fit(table, y, 1 + 2 * y)
    by_class = network(kind, max_iter=3, class_weight={1: 3}).fit(table, y)
    for model in (by_row, by_class):
        assert model.predict_proba(table[:1])[0, 1] == pytest.approx(0.75, abs=0.04)


@both_kinds
def test_random_embeddings_learn_and_give_unseen_ids_the_mean(kind):
    (table, y), eval_set = samples.ratings(800), samples.ratings(200, seed=2)
    model = network(kind, "squared", pretrain=False, max_iter=12).fit(table, y, eval_set=eval_set)
    assert model.score(*samples.ratings(500, seed=1)) > 0.7
    users = model.embeddings("user")
    assert_allclose(users.loc["(rare)"], users.loc[table["user"]].mean(), atol=1e-6)
    assert not hasattr(model, "fm_")


@pytest.mark.parametrize(
    ("kind", "name", "loss"),
    [
        ("fnn", "crosses", "logistic"),
        ("deepfm", "ffm classes", "softmax"),
        ("deepfm", "fwfm side table", "squared"),
        ("deepfm", "fm sparse", "logistic"),
        ("fnn", "ffm dense", "squared"),
    ],
)
def test_it_starts_from_a_fitted_model_of_any_kind(kind, name, loss):
    fm, X, y = case(name)
    model = clone(network(kind, loss, fm=FrozenEstimator(fm), max_iter=3)).fit(X, y)
    assert model.fm_ is fm and model.transform(X).shape == fm.transform(X).shape
    on_device = score_on_device(model._fit.model, nn.encode(model, X))
    assert_allclose(on_device, model._score_rows(X), atol=1e-5)


def test_an_unfitted_fm_is_trained_with_its_settings_and_the_side_tables():
    table, y = samples.ratings(400)
    users = {"user": pd.DataFrame({"user": [f"u{n}" for n in range(12)], "age": list("abc") * 4})}
    fm = samples.regressor(model="auto", solver="mcmc", max_iter=20, random_state=0)
    model = network("deepfm", "squared", fm=fm, max_iter=3, random_state=5)
    model.fit(table, y, side_tables=users)
    assert (model.fm_.solver_, model.field_names_[-1]) == ("mcmc", "user.age")
    assert model.fm_.random_state == 0
    assert not hasattr(fm, "model_") and model.score(table, y) > 0.7
    other = {"user": users["user"].assign(age="a")}
    assert not np.allclose(model.predict(table, side_tables=other), model.predict(table))


def test_files_give_what_their_table_does(tmp_path):
    table, y = samples.clicks(300)
    table.assign(click=y).to_parquet(path := tmp_path / "rows.parquet")
    from_file = network("fnn", max_iter=2).fit(path, "click", eval_set=path)
    from_table = network("fnn", max_iter=2).fit(table, y, eval_set=(table, y))
    assert_array_equal(from_file.raw_score(path), from_table.raw_score(table))
    pd.concat([table.assign(click=y)] * 100).to_csv(path := tmp_path / "many.csv", index=False)
    with pytest.raises(MemoryError, match="30,000 take more than the files' memory"):
        network("fnn").fit(Files(path, memory="1MB"), "click")


@both_kinds
@pytest.mark.parametrize(("n_rows", "share"), [(60, 0.5), (3000, 0.003)])
def test_few_rows_or_a_rare_class_are_not_memorised(kind, n_rows, share):
    rng = np.random.default_rng(0)
    (table, y), (new, new_y) = (
        (pd.DataFrame(rng.integers(9, size=(n, 4))).astype(str), rng.random(n) < share)
        for n in (n_rows, 20_000)
    )
    model = KINDS[kind, True](n_factors=3, random_state=0).fit(table, y)
    constant = log_loss(new_y, np.full(len(new), share))
    assert log_loss(new_y, model.predict_proba(new)) < 1.1 * constant


def test_a_class_of_one_row_stays_in_training():
    table, y = samples.clicks(150)
    for label in (-1, 2):
        model = network("fnn", max_iter=1, validation_fraction=0.9)
        assert label in model.fit(table, np.append(y[1:], label)).classes_


@both_kinds
@pytest.mark.parametrize("loss", ["softmax", "poisson"])
def test_saving_and_pickling(kind, loss, tmp_path):
    model, table = trained(kind, loss), new_rows(loss)[0]
    model.save(tmp_path / "m.fm")
    for copy in (load(tmp_path / "m.fm"), pickle.loads(pickle.dumps(model))):
        assert (type(copy), copy.get_params()) == (type(model), model.get_params())
        assert copy.summary() == model.summary()
        assert_array_equal(copy.predict(table), model.predict(table))
        assert_array_equal(copy.raw_score(table[5:6]), model.raw_score(table)[5:6])
    with pytest.raises(ModelFileError, match="is a neural network"):
        load_scorer(tmp_path / "m.fm")
    with pytest.raises(TypeError, match="expected an FMClassifier or FMRegressor"):
        nn.FactorizationMachine.from_model(model)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content["network"]["layers"].pop(),
        lambda content: content["network"]["layers"].pop(0),
        lambda content: content["network"]["layers"].clear(),
        lambda content: content["network"]["layers"][0]["biases"].fill(np.nan),
        lambda content: content["network"]["layers"][1].update(biases=np.zeros(3)),
        lambda content: content["network"].update(fm_share="1"),
        lambda content: content.update(content.pop("network")["fm"]),
    ],
)
def test_a_damaged_network_is_refused(damage, tmp_path):
    trained("fnn", "softmax").save(path := tmp_path / "m.fm")
    damage(content := read_archive(path))
    write_archive(path, content)
    with pytest.raises(ModelFileError, match="damaged"):
        load(path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_layers": 64}, "hidden_layers must be a tuple"),
        ({"hidden_layers": (10**6, 10**6)}, "needs .* bytes"),
        ({"dropout": 1}, "dropout must be from 0 to below 1"),
        ({"device": "abacus"}, "device must be like"),
        ({"device": "xpu"}, "not available to PyTorch .* Install"),
        ({"learning_rate": 1e12}, "lower learning_rate"),
        ({"validation_fraction": 1e-6}, "too few to hold some out"),
        ({"fm": samples.regressor()}, "fm must be an FMClassifier"),
        ({"fm": FMClassifier(), "hash_size": 9}, "fm settles hash_size"),
        ({"fm": FMClassifier(), "pretrain": False}, "takes no fm"),
        ({"fm": samples.classifier(model="linear")}, "the model is 'linear'"),
    ],
)
def test_bad_settings_are_named_and_leave_the_fitted_network(settings, message):
    model, rows = network("deepfm", max_iter=1), samples.clicks(200)
    before = model.fit(*rows).raw_score(rows[0])
    model.set_params(**settings, **{"n_factors": None} if "fm" in settings else {})
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        model.fit(*rows)
    assert_array_equal(model.set_params(device="cpu").raw_score(rows[0]), before)


def test_deepfm_refuses_an_fm_with_crosses():
    fm, X, y = case("crosses")
    with pytest.raises(ValueError, match=r"'fm\+crosses\+trees'"):
        network("deepfm", fm=fm).fit(X, y)
