import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fieldwise.kernels.rows import Rows
from fieldwise.model.losses import Link
from fieldwise.training.examples import Examples
from fieldwise.training.holdout import RowStructure
from fieldwise.training.validation import EarlyStopping, Measure, hill_climb


def run_epochs(stopping, losses):
    """The epochs that were kept, and the last that ran."""
    kept = []
    for epoch, loss in enumerate(losses, 1):
        if stopping.update(epoch, Measure(np.zeros(0), {}, loss)):
            kept.append(epoch)
        if stopping.should_stop(epoch):
            return kept, epoch
    raise AssertionError("it never stopped")


@pytest.mark.parametrize(
    ("options", "losses", "expected"),
    [
        ({}, [3, 2, 2.5, 2.1, 1], ([1, 2], 4)),
        ({}, [3, 4, 2, 1, 0.5, 0.2], ([1, 3, 4, 5], 5)),
        ({}, [1, 0.9999, 0.9998, 0.5], ([1, 2, 3], 3)),  # tiny gains are kept, but earn no epoch
        ({"min_gain": 0.2}, [1, 0.9, 0.8, 0.1], ([1, 2, 3], 3)),
        ({"is_on": False}, [1, 2, 3, 4, 5], ([5], 5)),
    ],
)
def test_early_stopping_keeps_the_best_epoch_and_waits_its_patience(options, losses, expected):
    stopping = EarlyStopping(**{"is_on": True, "max_epochs": 5, "patience": 2} | options)
    assert run_epochs(stopping, losses) == expected
    assert stopping.best_epoch == expected[0][-1]


def search(loss_at, **options):
    tried = []

    def run_trial(_, position):
        tried.append(position)
        return loss_at(position)

    found = hill_climb(loss_at(0), run_trial, lambda a, b: a < b, (1, -1), 4, **options)
    return *found, tried


@pytest.mark.parametrize(
    ("minimum", "expected"),
    [(2, (0, 2, [1, 2, 3])), (-1, (0, -1, [1, -1, -2])), (0, (0, 0, [1, -1]))],
)
def test_hill_climb_stops_at_the_minimum_and_tries_no_position_twice(minimum, expected):
    assert search(lambda position: abs(position - minimum)) == expected


def test_hill_climb_takes_at_most_its_steps_and_can_cross_a_plateau():
    assert search(lambda position: -position) == (-4, 4, [1, 2, 3, 4])
    step = {3: 0, 4: 2}
    assert search(lambda position: step.get(position, 1))[:2] == (1, 0)
    found = search(lambda position: step.get(position, 1), is_plateau=lambda a, b, _: a == b)
    assert found[:2] == (0, 3)


@pytest.mark.parametrize("seed", range(5))
def test_the_holdout_is_a_stratified_partition(seed):
    rng = np.random.default_rng(seed)
    targets = rng.choice(3, 1000, p=[0.9, 0.08, 0.02]).astype(float)
    train, holdout, *_ = RowStructure().split(targets, 0.25, rng)
    assert sorted([*train, *holdout]) == list(range(1000))
    for label in range(3):
        assert abs((targets[holdout] == label).sum() - (targets == label).sum() / 4) <= 1


def test_each_rows_share_of_the_auc_averages_to_it():
    rng = np.random.default_rng(0)
    targets, weights = rng.integers(2, size=300).astype(float), rng.uniform(0.5, 1.5, 300)
    scores = (targets + rng.normal(size=300)).round(1)[:, None]
    examples = Examples.from_raw_weights(Rows.empty(), targets, weights)
    measure = Measure.from_scores(scores, examples, Link("logistic"), "auc")
    auc = roc_auc_score(targets, scores[:, 0], sample_weight=weights)
    assert (measure.loss, measure.row_losses.mean()) == pytest.approx((-auc, 1 - auc))
