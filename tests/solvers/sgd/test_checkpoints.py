"""A fit that is killed resumes from its last epoch."""

import pytest
from numpy.testing import assert_array_equal
from support.samples import classifier, clicks

from fieldwise import Files, FMClassifier
from fieldwise.solvers.sgd.epochs import Checkpoint


@pytest.fixture
def saves(monkeypatch):
    """The epochs saved. Ctrl-C comes after as many as `saves.limit`."""

    class Saves(list):
        limit = None

    saves, save = Saves(), Checkpoint.save

    def save_and_count(self, trainer, run):
        save(self, trainer, run)
        saves.append(len(run.history))
        if len(saves) == saves.limit:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_and_count)
    return saves


@pytest.mark.parametrize(
    "settings",
    [{}, {"solver": "ftrl"}, {"model": "poly2"}, {"early_stopping": False, "max_iter": 6}],
    ids=str,
)
def test_a_fit_resumed_after_any_epoch_equals_one_that_ran_through(settings, saves, tmp_path):
    table, y = clicks()
    settings = {"max_iter": 6, "learning_rate": 0.5, "l2": 0.1} | settings
    expected = classifier(**settings).fit(table, y)
    classifier(**settings).fit(table, y, checkpoint=tmp_path / "whole")
    epochs = saves.copy()
    for saves.limit in range(1, len(epochs) + 1):
        saves.clear()
        with pytest.raises(KeyboardInterrupt):
            classifier(**settings).fit(table, y, checkpoint=tmp_path / str(saves.limit))
        resumed = classifier(**settings).fit(table, y, checkpoint=tmp_path / str(saves.limit))
        assert saves == epochs  # none was trained twice
        assert_array_equal(resumed.raw_score(table), expected.raw_score(table))
        assert resumed.best_iteration_ == expected.best_iteration_


def test_an_out_of_core_fit_without_a_seed_resumes(saves, tmp_path):
    table, y = clicks(20_000)
    table.assign(y=y).to_csv(tmp_path / "rows.csv")
    estimator, files = (
        FMClassifier(n_factors=3, max_iter=3),
        Files(tmp_path / "rows.csv", memory="1MB"),
    )
    saves.limit = 2
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(files, "y", checkpoint=tmp_path / "epochs")
    estimator.fit(files, "y", checkpoint=tmp_path / "epochs")
    assert saves[:3] == [1, 2, 3]


def test_other_rows_or_settings_start_afresh(saves, tmp_path):
    table, y = clicks()
    for labels, l2 in [(y, 1), (1 - y, 1), (y, 2)]:
        classifier(max_iter=2, early_stopping=False, l2=l2).fit(table, labels, checkpoint=tmp_path)
    assert saves == [1, 2] * 3


def test_a_bad_folder_is_refused_before_training(tmp_path):
    with pytest.raises(OSError, match="cannot keep checkpoints in the folder"):
        classifier().fit(*clicks(), checkpoint=tmp_path / "no" / "such")
