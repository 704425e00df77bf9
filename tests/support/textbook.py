"""The models and losses as their papers write them: float64, one row and one pair at a time."""

import itertools

import numpy as np
from scipy import sparse
from scipy.special import logsumexp, xlogy

STRENGTHS = {
    "linear": lambda p, i, j, f: 0,
    "poly2": lambda p, i, j, f: p["pairs"][i, j],
    "fm": lambda p, i, j, f: p["v"][i] @ p["v"][j],
    "ffm": lambda p, i, j, f: p["v"][i, f[j]] @ p["v"][j, f[i]],
    "fwfm": lambda p, i, j, f: p["r"][f[i], f[j]] * (p["v"][i] @ p["v"][j]),
}


def score(model, parameters, x, fields):
    """`parameters` holds one output's w0, w, and whichever of v, r and pairs the model has."""
    total = parameters["w0"] + parameters["w"] @ x
    for i, j in itertools.combinations(np.flatnonzero(x), 2):
        total = total + STRENGTHS[model](parameters, i, j, fields) * x[i] * x[j]
    for triple, weight in zip(*parameters.get("triples", ([], [])), strict=True):
        total = total + weight * x[triple].prod()
    return float(total)


def scores(model, outputs, matrix, fields):
    """(rows, outputs), from the parameters of each output."""
    return np.array([[score(model, output, x, fields) for output in outputs] for x in matrix])


def leaf(inputs, splits, thresholds):
    """One row's leaf of one oblivious tree."""
    return sum(2**j for j in range(3) if inputs[splits[j]] > thresholds[j])


def tree_scores(inputs, splits, thresholds, leaves):
    """(rows, outputs), from `inputs` (rows, inputs) and `leaves` (outputs, trees, 8)."""
    totals = np.zeros((len(inputs), len(leaves)))
    for row, tree in np.ndindex(len(inputs), len(splits)):
        totals[row] += leaves[:, tree, leaf(inputs[row], splits[tree], thresholds[tree])]
    return totals


def loss(name, scores, target):
    if name == "softmax":
        return logsumexp(scores) - scores[int(target)]
    if name == "logistic":
        return np.logaddexp(0, scores[0]) - target * scores[0]
    if name == "poisson":
        return np.exp(scores[0]) - target * scores[0] + xlogy(target, target) - target
    return (scores[0] - target) ** 2 / 2


def finite_differences(function, array, step=1e-5):
    """The gradient of `function()` with respect to `array`, which it reads."""
    gradient = np.zeros_like(array)
    for index in np.ndindex(array.shape):
        kept = array[index]
        array[index] = kept + step
        above = function()
        array[index] = kept - step
        gradient[index] = (above - function()) / (2 * step)
        array[index] = kept
    return gradient


def public_parameters(estimator):
    """The parameters of each output, from a fitted estimator's public attributes alone."""
    attributes = {
        "w0": estimator.intercept_,
        "w": estimator.linear_weights_,
        "v": estimator.factors_,
        "pairs": estimator.pair_weights_,
    }
    if estimator.model_.startswith("fwfm"):
        attributes["r"] = estimator.field_weights_
    if np.ndim(estimator.intercept_) == 0:
        attributes = {name: [value] for name, value in attributes.items()}
    return [
        {name: _dense(by_output[output]) for name, by_output in attributes.items()}
        for output in range(len(attributes["w0"]))
    ]


def public_scores(estimator, data):
    """What `raw_score` should give."""
    matrix = _dense(estimator.encode(data))
    outputs, (model, *terms) = public_parameters(estimator), estimator.model_.split("+")
    raw = scores(model, outputs, matrix, estimator.encoded_fields_)
    if "trees" in terms:
        leaves = estimator.tree_leaves_.reshape(len(outputs), -1, 8)
        inputs = matrix @ estimator.tree_inputs_
        raw += tree_scores(inputs, estimator.tree_splits_, estimator.tree_thresholds_, leaves)
    if "crosses" in terms:
        weights = estimator.triple_weights_.reshape(len(outputs), -1)
        for output, own in zip(outputs, weights, strict=True):
            output |= {"w0": 0, "w": 0 * output["w"], "triples": (estimator.triples_, own)}
        raw += scores("poly2", outputs, matrix, estimator.encoded_fields_)
    return raw[:, 0] if raw.shape[1] == 1 else raw


def _dense(array):
    return np.array(array.toarray() if sparse.issparse(array) else array, np.float64)
