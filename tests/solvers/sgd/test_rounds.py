"""Training by many workers, with no Spark in the way."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from support import samples
from support.quality import constant_loss, loss_of
from support.rounds import LocalRound, fit_in_rounds

from fieldwise.model.scoring import score
from fieldwise.progress import Progress
from fieldwise.solvers.sgd.merging import ColumnLayout, FeatureSums, sum_by_feature
from fieldwise.solvers.sgd.rounds import (
    LossSums,
    RoundTask,
    Shard,
    ShuffleKeyGenerator,
    combine_loss_sums,
    hash_rows,
)
from fieldwise.solvers.sgd.schedule import Hyperparameters
from fieldwise.solvers.sgd.workspace import InitialState
from fieldwise.training.build import build_job
from fieldwise.training.examples import Examples
from fieldwise.training.inputs import FitArguments
from fieldwise.training.validation import Measure


def create_job(estimator, table, y, weights=None):
    return build_job(FitArguments(table, y, weights), estimator._get_settings(), Progress())


@given(st.lists(st.sets(st.integers(0, 30)), min_size=1, max_size=5), st.integers(0, 31))
def test_feature_sums_add_up_as_dense_ones_do_in_any_ranges(feature_sets, edge):
    rng, dense, terms = np.random.default_rng(0), np.zeros((31, 3)), []
    for features in feature_sets:
        terms.append(FeatureSums(np.array(sorted(features), "i4"), rng.random((len(features), 3))))
        dense[terms[-1].features] += terms[-1].values
    ranges = zip(*(term.split(np.array([0, edge, 31])) for term in terms), strict=True)
    features, values = map(np.concatenate, zip(*map(sum_by_feature, ranges), strict=True))
    assert features.tolist() == sorted(set().union(*feature_sets))
    np.testing.assert_allclose(values, dense[features])


@given(st.lists(st.integers(-3, 3), max_size=60), st.integers(0, 60), st.randoms())
def test_shuffle_keys_do_not_depend_on_order_or_batches(hashes, cut, random):
    def draw_keys(batches):
        generator = ShuffleKeyGenerator(seed=1, partition=2)
        keys = [key for batch in batches for key in generator.draw(np.array(batch, np.int64))]
        return sorted(zip([row for batch in batches for row in batch], keys, strict=True))

    shuffled = random.sample(hashes, len(hashes))
    assert draw_keys([hashes]) == draw_keys([shuffled[:cut], shuffled[cut:]])


def test_equal_rows_get_uniform_shuffle_keys_and_partitions_differ():
    keys = [
        ShuffleKeyGenerator(0, partition).draw(np.zeros(10_000, np.int64)) for partition in (0, 1)
    ]
    assert len(np.unique(keys)) == 20_000
    assert np.histogram(keys, 10, (0, 1))[0] == pytest.approx(2000, rel=0.1)


def test_rows_have_equal_hashes_only_if_they_are_equal():
    table = pd.DataFrame({"id": list("aabaaa"), "price": [1, 1, 1, 2, 1, 1]})
    job = create_job(
        samples.classifier(continuous="price"), table, [0, 0, 0, 0, 1, 0], [1] * 5 + [2]
    )
    assert pd.factorize(hash_rows(job.train))[0].tolist() == [0, 0, 1, 2, 3, 4]


def test_a_shard_holds_only_its_own_features():
    examples = create_job(samples.classifier(), *samples.clicks()).train.take(np.arange(5))
    shard, features = Shard.from_examples(examples), examples.rows.features
    assert shard.features[shard.examples.rows.features].tolist() == features.tolist()
    np.testing.assert_equal(
        (shard.features, shard.count_features()), np.unique(features, return_counts=True)
    )


@pytest.mark.parametrize(
    ("loss", "settings"),
    [("logistic", {}), ("softmax", {"model": "fwfm"}), ("squared", {"solver": "ftrl", "l1": 0.0})],
)
def test_one_worker_makes_the_steps_of_one_machine(loss, settings):
    make, rows = samples.TASKS[loss]
    job = create_job(make(**settings), *rows(200))
    initial = InitialState.from_job(job)
    hyperparameters = Hyperparameters(0.1, 0, 1.0, True)
    schedule = initial.create_schedule(hyperparameters)
    merged, plain = (initial.create_workspace(schedule, 1) for _ in range(2))
    shape, n_outputs = (job.settings.model, 3, 4), job.link.n_outputs
    task = RoundTask(shape, merged.blocks["shared"], schedule, job.link.code, n_outputs, 7, 0, 1)
    results = LocalRound([job.train]).train(task, merged.blocks["features"])
    columns = ColumnLayout(job.encoder.offsets, (initial.counts / 200).astype("f4"))
    sums = task.merge(merged, initial.create_schedule(hyperparameters), columns, *results)
    order = np.random.default_rng([7, 0]).permutation(200)
    assert sums == pytest.approx(plain.train(order, 0, 200, job.link.code, schedule, print))
    for name, array in plain.get_arrays().items():
        np.testing.assert_allclose(merged.get_arrays()[name], array, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("loss", samples.TASKS)
def test_eight_workers_learn_what_one_machine_does(loss):
    make, rows = samples.TASKS[loss]
    train, test = rows(6000), rows(3000, seed=1)
    settings = {"early_stopping": False, "max_iter": 8}
    alone = loss_of(make(**settings).fit(*train), *test)
    together = loss_of(fit_in_rounds(make(**settings), *train, n_workers=8, n_rounds=8), *test)
    assert together - alone < 0.03 * (constant_loss(loss, test[1]) - alone)


def wide_log(n_rows, seed):
    truth, rng = np.random.default_rng(9), np.random.default_rng(seed)
    ids = (300 ** rng.random((30, n_rows))).astype(int)
    scores = sum(truth.normal(0, 0.2, 300)[column] for column in ids) - 1.5
    table = pd.DataFrame({f"id_{at}": column.astype(str) for at, column in enumerate(ids)})
    return table, rng.random(n_rows) < expit(scores)


def test_many_workers_do_not_each_correct_the_error_that_many_columns_share():
    train, test = wide_log(20_000, 0), wide_log(10_000, 1)
    settings = {"early_stopping": False, "max_iter": 3}
    alone = loss_of(samples.classifier(**settings).fit(*train), *test)
    together = fit_in_rounds(samples.classifier(**settings), *train, n_workers=32, n_rounds=4)
    assert loss_of(together, *test) < 1.01 * alone


def test_l1_leaves_exact_zeros():
    def fit(l1):
        estimator = samples.classifier(model="linear", solver="ftrl", l1=l1, early_stopping=False)
        return fit_in_rounds(estimator.set_params(max_iter=2), *wide_log(4000, 0), 4, 4)

    assert (
        (fit(0.0).linear_weights_ == 0).mean() < 0.05 < 0.5 < (fit(3).linear_weights_ == 0).mean()
    )


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_loss_sums_measure_as_the_rows_do(loss):
    make, rows = samples.TASKS[loss]
    table, y = rows(900)
    estimator = make(max_iter=2).fit(table, y)
    job = create_job(estimator, table, y, np.linspace(0.1, 3, 900))
    scores = score(estimator._fit.model.weights, job.train.rows)
    by_label = np.array_split(np.argsort(job.train.targets), 5)
    by_shard = [
        LossSums.from_scores(scores[indices], job.train.take(indices), job.link, "auc")
        for indices in by_label
    ]
    expected = Measure.from_scores(scores, job.train, job.link, "auc").metrics
    assert combine_loss_sums(by_shard, job.link).metrics == pytest.approx(expected, rel=1e-4)


def test_the_auc_of_one_class_is_refused():
    job = create_job(samples.classifier(), *samples.clicks(50))
    ones = Examples(job.train.rows, np.ones(50), np.ones(50))
    with pytest.raises(ValueError, match="needs two classes"):
        combine_loss_sums(
            [LossSums.from_scores(np.zeros((50, 1)), ones, job.link, "auc")], job.link
        )
