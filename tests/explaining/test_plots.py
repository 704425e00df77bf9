"""The plots show the right numbers, and stay readable with any names."""

import itertools
from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import samples, zoo

ODD_NAMES = ["$\\frac$ in $", "用户的城市", "Город", "tab\there", "n" * 300 + "1", "n" * 300 + "2"]
# A glyph that no font has, or a layout that leaves no room, is a warning.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def use_headless_backend():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@cache
def fit_wide_table():
    rng, names = np.random.default_rng(0), ODD_NAMES + [f"field {n}" for n in range(34)]
    table = pd.DataFrame({name: rng.choice(["$\\x$", "東京", "v" * 200], 200) for name in names})
    return samples.classifier(max_iter=2).fit(table, rng.choice(["$\\a$", "$\\b$"], 200)), table


def assert_readable(ax):
    """Everything is inside the figure, and no name covers another."""
    ax.figure.canvas.draw()
    inside, drawn = ax.figure.bbox_inches.padded(0.01), ax.figure.get_tightbbox()
    assert inside.contains(*drawn.min) and inside.contains(*drawn.max)
    labels = ax.get_yticklabels()
    assert len({label.get_text() for label in labels}) == len(labels)
    boxes = [label.get_window_extent() for label in labels]
    assert not any(upper.overlaps(lower) for upper, lower in itertools.pairwise(boxes))


def test_forty_fields_with_odd_names():
    estimator, table = fit_wide_table()
    ax = estimator.plot_interactions(table)
    assert_readable(ax)
    assert ax.get_yticklabels()[0].get_text() == ODD_NAMES[0]
    assert_allclose(ax.images[0].get_array().filled(0), estimator.interaction_strengths(table))
    assert_readable(estimator.plot_waterfall(table.iloc[0], n=40))
    assert "The 5 of 40" in estimator.plot_interactions(table, n=5).get_title()


@pytest.mark.parametrize("name", ["default", "ffm table", "fm dense", "libffm"])
def test_a_waterfall_leads_from_the_baseline_to_the_score(name):
    estimator, _, new = zoo.case(name)
    row, ax = zoo.as_dicts(new)[1], plt.subplots()[1]
    assert estimator.plot_waterfall(row, ax=ax, n=2) is ax
    starts, widths = np.transpose([(bar.get_x(), bar.get_width()) for bar in ax.patches])
    ends = starts + widths
    assert len(widths) == 3 and abs(widths[0]) >= abs(widths[1])
    assert_allclose(starts[1:], ends[:-1])
    assert ends[-1] == pytest.approx(np.max(estimator.raw_score_one(row)), abs=1e-4)


def test_the_learning_curve_shows_the_history():
    estimator, ax = samples.classifier().fit(*samples.clicks()), plt.subplots()[1]
    train, validation, kept = estimator.plot_learning_curve(ax=ax).lines
    for line, name in [(train, "train_loss"), (validation, "validation_loss")]:
        assert_allclose(line.get_ydata(), [entry[name] for entry in estimator.history_])
    assert (kept.get_xdata()[0], ax.get_ylabel()) == (estimator.best_iteration_, "log loss")
    assert zoo.case("default").estimator.plot_learning_curve().get_xlabel() == "sweep"
    with pytest.raises(ValueError, match="imported model has no history"):
        zoo.case("libffm").estimator.plot_learning_curve()
