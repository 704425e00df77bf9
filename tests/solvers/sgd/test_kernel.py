"""The training kernel against finite differences, and its rules against slow twins."""

from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import textbook
from support.internals import (
    FACTOR_MODELS,
    FIELDS,
    ODD_FACTORS,
    one_hot_matrix,
    parameters_of,
    ragged_matrix,
    random_weights,
    rows_of,
)

from fieldwise.model.losses import LOSSES
from fieldwise.model.terms import TERMS
from fieldwise.model.terms.base import CELL
from fieldwise.solvers.sgd.kernel import PENALTY_SHARE, RULES, Step, Steps, shuffle
from fieldwise.solvers.sgd.workspace import Workspace
from fieldwise.training.examples import Examples

RATE, SAMPLE_WEIGHT, ACCUMULATOR_SCALE = 0.1, 1.5, 0.7
FULL_ROW = np.array([[0.5, 1, 1, -2, 0.25, 1, 0, 0, -1.5]])
"""Fields of two and three features, of one with value 1, of none, and of one with another value."""


def train(weights, solver, loss, matrix, targets, l2=0.0, l1=0.0, limit=np.inf):
    """The weights after one pass over the rows at a constant step, and their weighted loss."""
    examples = Examples(rows_of(matrix, FIELDS), targets, np.full(len(matrix), SAMPLE_WEIGHT))
    workspace = Workspace(weights, solver, examples, is_warm_start=True)
    for block in workspace.blocks.values():
        block.cells[:, PENALTY_SHARE::CELL] = 1
    penalised = Step(*np.float32([RATE, l2, RATE * l1, ACCUMULATOR_SCALE, limit]))
    free = Step(*np.float32([RATE, 0, 0, ACCUMULATOR_SCALE]))
    schedule = SimpleNamespace(
        compute_steps=lambda _: Steps(penalised, penalised, free), observe=lambda *_: None
    )
    order = np.arange(len(matrix))
    loss_sum, _ = workspace.train(order, 0, len(order), LOSSES.index(loss), schedule, int)
    return workspace.get_weights(), loss_sum / len(order)


def row_loss(model, loss, outputs, x, target):
    return textbook.loss(loss, textbook.scores(model, outputs, [x], FIELDS)[0], target)


def gradients(model, loss, outputs, x, target):
    """For each output, the gradient of the row's weighted loss by each of its parameters."""
    scores = textbook.scores(model, outputs, [x], FIELDS)[0]
    dlosses = textbook.finite_differences(lambda: textbook.loss(loss, scores, target), scores)

    def differentiate(parameters, dloss):
        by_name = {
            name: textbook.finite_differences(
                lambda: textbook.score(model, parameters, x, FIELDS), array
            )
            for name, array in parameters.items()
        }
        if "r" in by_name:  # r[f, g] and r[g, f] are one parameter
            by_name["r"] += np.triu(by_name["r"], 1).T
        return {name: SAMPLE_WEIGHT * dloss * gradient for name, gradient in by_name.items()}

    return list(map(differentiate, outputs, dlosses, strict=True))


def check_weights(weights, expected, tolerance=2e-5):
    for actual, wanted in zip(parameters_of(weights), expected, strict=True):
        for name in wanted:
            assert_allclose(actual[name], wanted[name], atol=tolerance, err_msg=name)
    assert np.count_nonzero(weights.vectors) == np.count_nonzero(weights.factors), "padding"


def check_sgd_step(model, loss, n_factors, matrix):
    n_outputs = 3 if loss == "softmax" else 1
    weights = random_weights(model, n_factors, FIELDS, n_outputs, np.random.default_rng(0))
    outputs = parameters_of(weights)
    stepped, weighted_loss = train(weights, "sgd", loss, matrix, np.ones(1))
    expected_loss = SAMPLE_WEIGHT * row_loss(model, loss, outputs, matrix[0], 1)
    assert weighted_loss == pytest.approx(expected_loss, abs=1e-4)
    expected = [
        {name: parameters[name] - RATE * by_name[name] for name in parameters}
        for parameters, by_name in zip(
            outputs, gradients(model, loss, outputs, matrix[0], 1), strict=True
        )
    ]
    check_weights(stepped, expected)


@pytest.mark.parametrize("model", TERMS)
@pytest.mark.parametrize("loss", LOSSES)
def test_an_sgd_step_follows_finite_differences(model, loss):
    check_sgd_step(model, loss, 3, FULL_ROW)
    check_sgd_step(model, loss, 3, one_hot_matrix(1, FIELDS, np.random.default_rng(0)))


@pytest.mark.parametrize("model", FACTOR_MODELS)
@pytest.mark.parametrize("n_factors", ODD_FACTORS)
def test_an_sgd_step_follows_finite_differences_at_any_width(model, n_factors):
    check_sgd_step(model, "logistic", n_factors, FULL_ROW)


@pytest.mark.parametrize("solver", RULES)
@pytest.mark.parametrize("model", ["linear", "fm", "fwfm"])
def test_a_limited_step_is_a_newton_step_on_large_values(model, solver):
    weights = random_weights(model, 3, FIELDS, 1, np.random.default_rng(0))
    row = 30 * FULL_ROW
    [[score]] = textbook.scores(model, parameters_of(weights), row, FIELDS)
    target = np.array([score + 1e-3 * abs(score)])
    stepped, _ = train(weights, solver, "squared", row, target, limit=1)
    stepped.shared, stepped.intercept = weights.shared, weights.intercept  # they have no limit
    [[moved]] = textbook.scores(model, parameters_of(stepped), row, FIELDS)
    n_limited = 1 if model == "linear" else 2  # the linear weights, and the factors
    assert (moved - score) / (target[0] - score) == pytest.approx(n_limited, rel=0.02)


def squared_vector_gradient(model, parameters, by_name, x, i):
    """What a row adds to feature i's accumulator. FM and FFM use the mean direction, for speed."""
    used, scale = np.flatnonzero(x), by_name["w"][i]
    if model == "fm":
        directions = [by_name["v"][j] / by_name["w"][j] for j in used]
        return scale**2 * np.sum(np.square(directions)) / len(used)
    if model == "ffm":
        n_fields = parameters["v"].shape[1]
        sums = np.einsum("if,i,igk->fgk", np.eye(n_fields)[FIELDS], x, parameters["v"])
        across = np.sum(sums[~np.eye(n_fields, dtype=bool)] ** 2) / len(used)
        return scale**2 * across + np.sum(by_name["v"][i, FIELDS[i]] ** 2)
    return np.sum(by_name["v"][i] ** 2)


def list_updates(model, parameters, by_name, x):
    """(name, index, square, is penalised) of all that a row updates with one step size each."""
    used = np.flatnonzero(x)
    updates = [("w0", (), by_name["w0"] ** 2, False)]
    updates += [("w", i, by_name["w"][i] ** 2, True) for i in used]
    if "v" in parameters:
        updates += [
            ("v", i, squared_vector_gradient(model, parameters, by_name, x, i), True) for i in used
        ]
    if "r" in parameters:
        updates += [("r", (), np.sum(by_name["r"] ** 2), False)]
    if "pairs" in parameters:
        pairs = [(i, j) for i in used for j in used if i < j]
        updates += [("pairs", pair, by_name["pairs"][pair] ** 2, True) for pair in pairs]
    return updates


def sgd(state, weight, gradient, square, l1):
    return weight - RATE * gradient


def adagrad(state, weight, gradient, square, l1):
    state["n"] = state.get("n", 1) + square
    return weight - RATE * gradient / np.sqrt(state["n"])


def ftrl(state, weight, gradient, square, l1):
    """Algorithm 1 of McMahan et al. 2013, started at `weight`."""
    before, z = state.get("n", 1), state.get("z", -weight / RATE)
    n = state["n"] = before + square
    z = state["z"] = z + gradient - (np.sqrt(n) - np.sqrt(before)) / RATE * weight
    return np.where(np.abs(z) <= l1, 0, -(z - np.sign(z) * l1) * RATE / np.sqrt(n))


TWINS = {"sgd": sgd, "adagrad": adagrad, "ftrl": ftrl}


@pytest.mark.parametrize("model", TERMS)
@pytest.mark.parametrize("solver", RULES)
@pytest.mark.parametrize(
    ("make_matrix", "loss"), [(ragged_matrix, "softmax"), (one_hot_matrix, "logistic")]
)
def test_rules_equal_their_twins(model, solver, make_matrix, loss):
    rng, l2, l1 = np.random.default_rng(0), 0.3, 0.5 * (solver == "ftrl")
    weights = random_weights(model, 3, FIELDS, 3 if loss == "softmax" else 1, rng)
    matrix, targets = make_matrix(6, FIELDS, rng), rng.integers(2, size=6)
    outputs, states = parameters_of(weights), defaultdict(dict)
    for x, target in zip(matrix, targets, strict=True):
        for output, by_name in enumerate(gradients(model, loss, outputs, x, target)):
            parameters = outputs[output]
            for name, at, square, is_penalised in list_updates(model, parameters, by_name, x):
                gradient = by_name[name][at] + is_penalised * l2 * parameters[name][at]
                state = states[output, name, at]
                parameters[name][at] = TWINS[solver](
                    state,
                    parameters[name][at],
                    gradient,
                    ACCUMULATOR_SCALE * square,
                    is_penalised * l1,
                )
    trained, _ = train(weights, solver, loss, matrix, targets, l2, l1)
    check_weights(trained, outputs, 2e-4)  # AdaGrad's inverse root has about four digits


def test_training_leaves_subnormal_numbers_switched_on():
    check_sgd_step("linear", "logistic", 3, FULL_ROW)
    assert np.float32(1e-37) * np.float32(1e-3) > 0


def test_a_shuffle_makes_every_order_equally_likely():
    rng = np.random.default_rng(0)
    orders = Counter(tuple(shuffle(np.array([3, 5, 9]), rng)) for _ in range(6000))
    assert {tuple(sorted(order)) for order in orders} == {(3, 5, 9)}
    assert len(orders) == 6
    assert all(900 < count < 1100 for count in orders.values())
