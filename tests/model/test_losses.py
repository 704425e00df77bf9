import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import textbook

from fieldwise.model.losses import LOSSES, Link


def link_for(loss):
    return Link(loss, 3 if loss == "softmax" else 1)


@pytest.mark.parametrize("loss", LOSSES)
@given(st.lists(st.floats(-30, 30), min_size=3, max_size=3), st.sampled_from([0.0, 1.0]))
def test_losses_equal_their_formulas(loss, scores, target):
    link = link_for(loss)
    scores = np.array([scores[: link.n_outputs]])
    expected = textbook.loss(loss, scores[0], target)
    assert_allclose(link.row_losses(scores, np.array([target])), expected, atol=1e-9)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("size", [-1e30, -1e4, 1e4, 1e30])
def test_extreme_scores_give_finite_losses_and_predictions(loss, size):
    link = link_for(loss)
    scores = np.array([[size, 0, -size][: link.n_outputs]] * 2, np.float32)
    assert np.isfinite(link.row_losses(scores, np.array([0.0, 1.0]))).all()
    assert np.isfinite(link.predictions(scores)).all()


@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
def test_targets_of_any_size_become_standard(size):
    y = size * np.array([1.0, 2.0, 6.0])
    targets = Link.for_targets("squared", y, None).scale_targets(y)
    assert_allclose([targets.mean(), targets.std()], [0, 1], atol=1e-12)
