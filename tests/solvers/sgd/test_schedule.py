"""The default learning rates and penalties, and the test by which a search replaces them."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from support import samples
from support.quality import loss_of

from fieldwise.model.losses import Link
from fieldwise.training.examples import Examples
from fieldwise.training.validation import Measure


def id_table(ids):
    return pd.DataFrame(ids).add_prefix("c").add_suffix("_id")


def test_separable_classes_do_not_blow_the_scores_up():
    rng = np.random.default_rng(0)
    kind = rng.integers(20, size=6000)
    ids = rng.integers(5, size=(20, 22))[kind]
    ids[:, 8:] = np.where(
        rng.random((6000, 14)) < 0.3, rng.integers(5, size=(6000, 14)), ids[:, 8:]
    )
    estimator = samples.classifier().fit(id_table(ids), kind % 2)
    assert np.abs(estimator.raw_score(id_table(ids))).max() < 100


def test_further_epochs_do_not_overfit_noisy_rows():
    rng = np.random.default_rng(0)
    ids = (3000 ** rng.random((16_000, 10))).astype(int)
    y = rng.random(16_000) < expit(rng.normal(0, 0.3, 3000)[ids].sum(axis=1))
    table, estimator = id_table(ids), samples.classifier(model="ffm", early_stopping=False)
    short, long = (
        loss_of(
            estimator.set_params(max_iter=n).fit(table[:8000], y[:8000]), table[8000:], y[8000:]
        )
        for n in (2, 8)
    )
    assert long < 1.005 * short


def test_an_auc_wins_only_by_a_significant_margin():
    rng = np.random.default_rng(0)
    truth, weights = rng.normal(size=(2000, 1)), rng.uniform(0.5, 1.5, 2000)
    examples = Examples(
        None, 1.0 * (rng.random(2000) < expit(truth[:, 0])), weights / weights.mean()
    )

    def measure(noise):
        scores = (truth + rng.normal(0, noise, truth.shape)).round(1)
        return Measure.from_scores(scores, examples, Link("logistic"), "auc")

    best = measure(0)
    assert best.row_losses.mean() == pytest.approx(1 - best.metrics["validation_auc"])
    assert best.clearly_beats(measure(1))
    assert np.mean([measure(1).clearly_beats(measure(1)) for _ in range(100)]) < 0.3
