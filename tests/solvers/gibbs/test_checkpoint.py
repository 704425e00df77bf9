"""A fit by MCMC that is killed resumes, and ends as one that ran through."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from support import samples

from fieldwise import FMClassifier, FMRegressor
from fieldwise.solvers.gibbs import chain, checkpoint
from fieldwise.solvers.gibbs.sampler import GibbsSampler


class Killer:
    """Counts saves and sweeps. Ctrl-C comes after as many saves as `limit`."""

    def __init__(self, monkeypatch):
        self.n_saves, self.n_sweeps, self.limit = 0, 0, None
        write, sweep = checkpoint.write_archive, GibbsSampler.sweep

        def write_and_count(*arguments):
            write(*arguments)
            self.n_saves += 1
            if self.n_saves == self.limit:
                raise KeyboardInterrupt

        def sweep_and_count(*arguments, **options):
            self.n_sweeps += 1
            sweep(*arguments, **options)

        monkeypatch.setattr(checkpoint, "write_archive", write_and_count)
        monkeypatch.setattr(GibbsSampler, "sweep", sweep_and_count)


def crossed_with_a_number():
    (table, scores), rng = samples.crossed(3000), np.random.default_rng(0)
    return table.assign(price=rng.random(len(scores))), scores + rng.logistic(size=len(scores)) > 0


@pytest.mark.parametrize(
    ("kind", "settings", "make_rows"),
    [
        (FMClassifier, {}, crossed_with_a_number),
        (FMClassifier, {"n_factors": 3}, samples.grades),
        (FMRegressor, {"model": "fm"}, samples.ratings),
    ],
    ids=["default", "three classes", "fm"],
)
def test_a_fit_resumed_after_any_step_equals_one_without_checkpoints(
    kind, settings, make_rows, monkeypatch, tmp_path
):
    monkeypatch.setattr(chain, "_MIN_SCORES_FOR_TWINS", 0)
    (table, y), killer = make_rows(), Killer(monkeypatch)
    estimator = kind(random_state=0, max_iter=70, n_jobs=1, **settings)
    expected, n_sweeps = estimator.fit(table, y).raw_score(table), killer.n_sweeps
    estimator.fit(table, y, checkpoint=tmp_path / "whole")
    assert killer.n_saves >= 7
    for limit in range(1, killer.n_saves + 1):
        killer.n_saves, killer.n_sweeps, killer.limit = 0, 0, limit
        with pytest.raises(KeyboardInterrupt):
            estimator.fit(table, y, checkpoint=tmp_path / str(killer.limit))
        estimator.fit(table, y, checkpoint=tmp_path / str(killer.limit))
        assert killer.n_sweeps == n_sweeps  # none was run twice
        assert_array_equal(estimator.raw_score(table), expected)
        assert estimator.n_iter_ == 70


def test_other_rows_or_settings_or_a_damaged_file_start_afresh(monkeypatch, tmp_path):
    (table, y), killer = samples.ratings(), Killer(monkeypatch)
    users = sorted(set(table["user"]))

    def count_sweeps(table=table, y=y, weight=1, users=users, **settings):
        killer.n_sweeps = 0
        sides = {"user": pd.DataFrame({"user": users, "group": list("aabbbbccccdd")})}
        estimator = FMRegressor(model="linear", max_iter=20, **settings)
        estimator.fit(table, y, np.full(len(y), weight), side_tables=sides, checkpoint=tmp_path)
        return killer.n_sweeps

    assert [count_sweeps(), count_sweeps(n_jobs=1)] == [20, 0]
    assert count_sweeps(y=y[::-1]) == count_sweeps(weight=128) == count_sweeps(l2=2) == 20
    assert count_sweeps(users=users[::-1]) == count_sweeps(table.assign(item=table.item**2)) == 20
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert count_sweeps() == 20
