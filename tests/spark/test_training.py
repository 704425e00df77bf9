import gc
import importlib

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as sql
from support import samples, zoo
from support.frames import IN_ROUNDS, classifier, frame_of, regressor
from support.logs import make_log, repeat_rows, validation_loss_of
from support.quality import constant_loss, loss_of

from fieldwise.spark import encoding


def test_the_encoder_is_that_of_one_machine(spark, monkeypatch):
    monkeypatch.setattr(encoding, "_CELLS_PER_REDUCER", 8000)
    rng, table = np.random.default_rng(0), zoo.table(3000, seed=0)
    table["a.b `c`"] = (5000 ** rng.random(3000)).astype(int).astype(str)
    table["amount"], table["size"] = rng.integers(10**6, size=(2, 3000))
    table["genres"], table["nothing"] = rng.choice(["a|b", "b", "c, a"], 3000), np.nan
    table["at"], table["stars"] = rng.integers(1.6e9, 1.7e9, 3000), table["amount"] // 10**5
    y, roles = table["amount"] > 5e5, {"lists": "genres", "continuous": ["size"]}
    frame = frame_of(spark, table, y).repartition(3)
    local = classifier(max_iter=1, **roles).fit(frame).to_local()
    expected = samples.classifier(max_iter=1, **roles).fit(table, y)
    assert sorted(local.encoded_names_) == sorted(expected.encoded_names_)
    assert local.summary().split("Columns")[1] == expected.summary().split("Columns")[1]


@pytest.mark.parametrize("loss", samples.TASKS)
def test_one_worker_learns_what_one_machine_does(spark, loss):
    make, rows = samples.TASKS[loss]
    train, test = rows(3000), rows(2000, seed=1)
    on_spark = classifier() if loss in ("logistic", "softmax") else regressor(loss=loss)
    local = on_spark.fit(frame_of(spark, *train)).to_local()
    alone = loss_of(make().fit(*train), *test)
    assert loss_of(local, *test) - alone < 0.08 * (constant_loss(loss, test[1]) - alone)
    assert type(local) is type(make())
    assert local.partial_fit(*test).n_iter_ > 1


@pytest.mark.parametrize("model", ["linear", "fm", "ffm"])
def test_sorted_skewed_and_empty_partitions_train_in_rounds(spark, model):
    (table, y), test = samples.clicks(4000), samples.clicks(2000, seed=1)
    place = np.where(y == 0, 0, np.where(np.arange(4000) < 10, 2, 4)).astype("i4")
    frame = frame_of(spark, table, y, place=place).repartitionById(6, "place").drop("place")
    settings = {"model": model, "max_iter": 3, "early_stopping": False}
    local = classifier(n_workers=2, rounds_per_epoch=3, **settings).fit(frame).to_local()
    alone = samples.classifier(**settings).fit(table, y)
    assert loss_of(local, *test) < 1.05 * loss_of(alone, *test)
    baseline = local.explain(table[:1])["(baseline)"].item()
    assert baseline == pytest.approx(local.raw_score(table).mean(), abs=0.15)


def test_the_order_of_a_partition_changes_nothing(spark):
    table, y = samples.ratings(1500)
    frame = frame_of(spark, table, y).coalesce(1)
    first, second = (
        regressor(**IN_ROUNDS).fit(ordered).to_local().predict(table)
        for ordered in (frame, frame.sortWithinPartitions("price"))
    )
    np.testing.assert_allclose(first, second, rtol=1e-6)


@pytest.mark.parametrize("workers", [{}, IN_ROUNDS])
def test_weights_count(spark, workers):
    table = pd.DataFrame({"id": ["a"] * 2000 + ["dropped"] * 100})
    y = ["no", "yes"] * 1000 + ["yes"] * 100
    frame = frame_of(spark, table, y, weight=[2, 3] * 1000 + [0] * 100)
    estimator = classifier(weightCol="weight", class_weight={"yes": 2}, model="linear", **workers)
    local = estimator.fit(frame).to_local()
    assert local.predict_proba(table[:1])[0, 1] == pytest.approx(0.75, abs=0.03)
    assert "id=dropped" not in local.encoded_names_


@pytest.mark.parametrize("n_workers", [1, 2])
def test_validation_rows_choose_the_epoch_and_teach_nothing(spark, n_workers):
    table, y = samples.clicks(1200)
    held = np.arange(1200) >= 600
    table.loc[1100:, "city"], y[held] = "only held", 1 - y[held]  # so that training harms them
    settings = {"learning_rate": 0.1, "l2": 1.0, "eval_metric": "auc", "rounds_per_epoch": 1}
    estimator = classifier(validationIndicatorCol="held", n_workers=n_workers, **settings)
    local = estimator.fit(frame_of(spark, table, y, held=held)).to_local()
    best = max(local.history_, key=lambda metrics: metrics["validation_auc"])
    assert local.best_iteration_ == best["epoch"] < local.n_iter_ < 20
    assert best["validation_loss"] == pytest.approx(loss_of(local, table[held], y[held]), abs=1e-6)
    assert "city=only held" not in local.encoded_names_
    assert "the 600 rows that 'held' marks" in local.summary()


@pytest.mark.parametrize(("kind", "n_workers"), [("near copies", 1), ("entity", 2)])
def test_groups_stay_on_one_side(spark, kind, n_workers):
    """The targets are coin flips, so only a leak beats log 2."""
    settings = {"early_stopping": True, "max_iter": 3, "rounds_per_epoch": 1}
    estimator = classifier(labelCol="y", n_workers=n_workers, **settings)
    local = estimator.fit(frame_of(spark, repeat_rows(kind, 2000))).to_local()
    assert validation_loss_of(local) > 0.67
    assert "kept together" in local.summary()


def test_a_mistyped_target_and_a_huge_weight_spoil_nothing(spark):
    table = make_log(5000).assign(w=1.0)
    faulty = table.copy()
    faulty.loc[5, "y"], faulty.loc[7, "w"] = 99_999, 1e12
    local = regressor(labelCol="y", weightCol="w").fit(frame_of(spark, faulty)).to_local()
    assert np.mean((local.predict(table) - table["y"]) ** 2) < 0.3


def test_rows_are_held_out_and_then_trained_on(spark):
    settings = IN_ROUNDS | {"early_stopping": None, "learning_rate": 0.1, "l2": 1.0}
    local = classifier(**settings).fit(frame_of(spark, *samples.clicks(1000))).to_local()
    assert "validation_loss" in local.history_[0]
    names = local.encoded_names_.astype(str)
    assert local._fit.state["counts"][np.char.startswith(names, "user=")].sum() == 1000


@pytest.mark.parametrize("workers", [{"max_iter": 2, "early_stopping": False}, IN_ROUNDS])
def test_a_model_past_the_result_limit_comes_in_pieces(spark, workers):
    user = sql.col("id") % 30_000
    label = (user % 2).alias("label")
    frame = spark.range(0, 120_000, numPartitions=2).select(sql.md5(user.cast("string")), label)
    local = classifier(learning_rate=0.5, l2=0.1, **workers).fit(frame).to_local()
    sample = frame.limit(500).toArrow()
    assert local._fit.model.weights.vectors.nbytes + local.linear_weights_.nbytes > 600_000
    assert local.score(sample.drop_columns("label"), sample["label"].to_numpy()) > 0.99


def test_an_executor_does_not_collect_its_libraries_after_each_task(spark):
    def count_frozen(_):
        importlib.import_module("fieldwise.spark")
        return gc.get_freeze_count()

    assert spark.sparkContext.parallelize([0], 1).map(count_frozen).collect()[0] > 50_000
    assert gc.get_freeze_count() < 50_000
