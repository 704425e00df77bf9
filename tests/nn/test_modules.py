import itertools
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss
from support import samples
from support.fitted import FORMULAS, case, products

from fieldwise import FMClassifier, load, nn
from fieldwise.estimators.exchange import encode_input
from fieldwise.nn.modules import NetworkModule


def assert_scores_match(scores, expected):
    """Within 1e-5, of the target's spread where that is above 1."""
    assert_allclose(scores, expected, atol=1e-5 * max(1, expected.std()), rtol=0)


@given(st.integers(0, 10**6), st.sampled_from(["fm", "ffm", "fwfm"]), st.booleans())
def test_interactions_equal_loops_over_pairs(seed, kind, is_ragged):
    rng = np.random.default_rng(seed)
    n_rows, n_fields, k = map(int, rng.integers(1, 4, 3))
    lengths = rng.integers(3, size=(n_rows, n_fields)) if is_ragged else np.ones((n_rows, n_fields))
    rows, fields = np.divmod(
        np.repeat(np.arange(lengths.size), lengths.ravel().astype(int)), n_fields
    )
    v = rng.normal(size=(len(rows), *[n_fields] * (kind == "ffm"), k))
    fwfm = nn.FwFMInteraction(n_fields).double()
    fwfm.weight.data = torch.tensor(rng.normal(size=(n_fields, n_fields)))
    r, expected = fwfm.field_weights().detach().numpy(), np.zeros(n_rows)
    for i, j in itertools.combinations(range(len(rows)), 2):
        strength = v[i, fields[j]] @ v[j, fields[i]] if kind == "ffm" else v[i] @ v[j]
        weight = r[fields[i], fields[j]] if kind == "fwfm" else 1
        expected[rows[i]] += (rows[i] == rows[j]) * weight * strength
    module = {"fm": nn.FMInteraction(), "ffm": nn.FFMInteraction(), "fwfm": fwfm}[kind]
    if is_ragged:
        scores = module(torch.tensor(v), torch.tensor(lengths))
    else:
        scores = module(torch.tensor(v).unflatten(0, (n_rows, n_fields)))
    assert_allclose(scores.detach(), expected, atol=1e-12)


def test_a_field_embedding_sums_each_fields_entries():
    embedding = nn.FieldEmbedding(5, 2, sparse=True)
    sums = embedding(torch.tensor([0, 1, 3]), torch.tensor([1.0, 2, 3]), torch.tensor([[2, 0, 1]]))
    table = embedding.weight.detach()
    assert_allclose(sums[0].detach(), [table[0] + 2 * table[1], [0, 0], 3 * table[3]], rtol=1e-6)
    sums.sum().backward()
    assert embedding.weight.grad.coalesce().indices().tolist() == [[0, 1, 3]]


@pytest.mark.parametrize("name", FORMULAS)
def test_a_fitted_models_scores_are_reproduced_and_it_converts_back(name, device):
    model, X, _ = case(name)
    module, rows = nn.FactorizationMachine.from_model(model).to(device), nn.encode(model, X, device)
    expected = model.raw_score(X)
    assert_scores_match(rows.scores(module).cpu(), expected)
    assert_scores_match(module(*rows[[7, -1, 7]]).detach().cpu(), expected[[7, -1, 7]])
    back = module.to_model(model)
    assert (type(back), back.model_) == (type(model), model.model_)
    assert_scores_match(back.raw_score(X), expected)


@pytest.mark.parametrize("name", ["poly2", "crosses"])
def test_other_formulas_are_refused_by_name(name):
    model = case(name)[0]
    with pytest.raises(ValueError, match=re.escape(f"the model is {model.model_!r}")):
        nn.FactorizationMachine.from_model(model)


def test_no_rows_and_rows_without_entries():
    model, X, _ = case("fm sparse")
    module, empty = nn.FactorizationMachine.from_model(model), 0 * X[:2].toarray()
    assert_scores_match(nn.encode(model, empty).scores(module), model.raw_score(empty))
    model, X, _ = case("fm")
    assert nn.encode(model, X[:0]).scores(nn.FactorizationMachine.from_model(model)).shape == (0,)


@pytest.mark.parametrize("name", ["fm", "ffm classes", "fwfm classes"])
def test_modules_create_no_tensor_off_their_device(name):
    """The meta device has no data, and like a GPU refuses to mix with the CPU's tensors."""
    model, X, _ = case(name)
    rows = nn.DeviceRows(encode_input(model, X), len(model.field_names_), "meta")
    module = nn.FactorizationMachine.from_model(model).to("meta")
    module(*rows[:5]).sum().backward()
    assert rows.scores(module).is_meta and module.factors.weight.grad.is_meta


def test_a_network_creates_no_tensor_off_its_device():
    model, X, _ = case("fm classes")
    rows = nn.DeviceRows(encode_input(model, X), len(model.field_names_), "meta")
    module = NetworkModule(nn.FactorizationMachine.from_model(model), [8], 0.5).to("meta")
    assert rows.scores(module).is_meta


def test_an_fm_trained_in_pytorch_becomes_an_ordinary_model(tmp_path):
    (table, y), (new, new_y) = products("logistic", 600, 0), products("logistic", 500, 1)
    linear = samples.classifier(model="linear").fit(table, y)
    torch.manual_seed(0)
    module = nn.FactorizationMachine(len(linear.encoded_names_), 3, n_factors=3, sparse=True)
    optimiser, rows = torch.optim.Adagrad(module.parameters(), 0.2), nn.encode(linear, table)
    for indices, batch in itertools.chain(*(rows.batches(200) for _ in range(8))):
        optimiser.zero_grad()
        targets = torch.tensor(y, dtype=torch.float32)[indices]
        torch.nn.functional.binary_cross_entropy_with_logits(module(*batch), targets).backward()
        with torch.sparse.check_sparse_tensor_invariants():
            optimiser.step()
    module.to_model(linear).save(tmp_path / "m.fm")
    model = load(tmp_path / "m.fm")
    assert_scores_match(model.raw_score(new), nn.encode(linear, new).scores(module).numpy())
    losses = [log_loss(new_y, fitted.predict_proba(new)) for fitted in (model, linear)]
    assert losses[0] < losses[1] / 2
    assert log_loss(new_y, model.partial_fit(table, y).predict_proba(new)) < losses[1]


def test_a_module_of_another_shape_or_that_diverged_does_not_convert():
    model = case("fm")[0]
    with pytest.raises(ValueError, match="has 5 features in 4 fields"):
        nn.FactorizationMachine(5, 4).to_model(model)
    module = nn.FactorizationMachine.from_model(model)
    module.factors.weight.data[3] = torch.nan
    with pytest.raises(ValueError, match="diverged"):
        module.to_model(model)
    assert np.isfinite(model.factors_).all()


@pytest.mark.parametrize(
    ("kind", "loss"),
    [("fwfm", "softmax"), ("ffm", "squared"), ("fm", "logistic"), ("fm", "poisson")],
)
def test_fitting_on_a_device_is_about_as_good_as_the_kernels(kind, loss, device, tmp_path):
    make = samples.TASKS[loss][0]
    (table, y), (new, new_y) = products(loss, 600, 0), products(loss, 600, 1)
    nn.fit_on_device(make(model=kind, max_iter=10), table, y, device=device).save(tmp_path / "m.fm")
    model = load(tmp_path / "m.fm")
    assert (model.model_, model.n_iter_ > 1) == (kind, True)
    assert model.score(new, new_y) > make(model=kind).fit(table, y).score(new, new_y) - 0.05 > 0.3


def test_fitting_on_a_device_takes_auto_as_an_fm_also_for_many_rows():
    table, y = samples.clicks(20_000)
    model = nn.fit_on_device(FMClassifier(max_iter=1, random_state=0), table, y, device="cpu")
    assert (model.model, model.model_) == ("auto", "fm")
    assert model.factors_.any()


def test_fitting_on_a_device_honours_or_refuses_settings():
    table, y = samples.clicks(300)
    first, second = (
        nn.fit_on_device(samples.classifier(fit_linear=False, max_iter=2), table, y, device="cpu")
        for _ in range(2)
    )
    assert_array_equal(first.factors_, second.factors_)
    assert first.factors_.any() and not first.linear_weights_.any()
    for settings, message in [({"model": "poly2"}, "poly2"), ({"solver": "mcmc"}, "AdaGrad")]:
        with pytest.raises(ValueError, match=message):
            nn.fit_on_device(FMClassifier(**settings), table, y, device="cpu")
