from pathlib import Path

import pytest
from support import samples

from fieldwise import FMRegressor
from fieldwise.solvers.dispatch import SOLVERS
from fieldwise.training.settings import Settings
from fieldwise.training.solver_choice import DataSize, select_solver

SMALL = DataSize(n_rows=1000, n_entries=10_000, n_outputs=1, is_incremental=False)


@pytest.mark.parametrize(
    ("settings", "size", "solver", "reason"),
    [
        ({}, SMALL, "mcmc", "most accurate"),
        ({"solver": "sgd"}, SMALL, "sgd", "asked for"),
        ({"l1": 1}, SMALL, "ftrl", "L1"),
        ({"model": "ffm"}, SMALL, "adagrad", "not 'ffm'"),
        ({"loss": "poisson"}, SMALL, "adagrad", "poisson"),
        ({"learning_rate": 0.1}, SMALL, "adagrad", "learning_rate"),
        ({"checkpoint": Path("folder")}, SMALL, "mcmc", "most accurate"),
        ({"eval_metric": "auc"}, SMALL, "mcmc", "most accurate"),
        ({"early_stopping": False}, SMALL, "mcmc", "most accurate"),
        ({}, None, "adagrad", "not in memory"),
        ({}, SMALL._replace(is_incremental=True), "adagrad", "partial_fit"),
        ({}, SMALL._replace(n_outputs=31), "adagrad", "classes"),
        ({}, SMALL._replace(n_entries=10**9), "adagrad", "too large"),
        ({"model": "poly2"}, SMALL._replace(n_entries=10**6), "adagrad", "too large"),
    ],
)
def test_the_choice_gives_its_reason(settings, size, solver, reason):
    choice = select_solver(Settings(**settings), size)
    assert choice.solver == solver
    assert reason in choice.reason
    assert choice.solver in SOLVERS


def test_a_verbose_fit_says_what_auto_chose(capsys):
    FMRegressor(n_factors=3, max_iter=2, loss="poisson", verbose=True).fit(*samples.counts())
    assert "Solver adagrad: solver='mcmc' cannot fit loss='poisson'\n" in capsys.readouterr().err
