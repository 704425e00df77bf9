"""What a run reports of its epochs."""

import numpy as np
import pytest
from support import samples
from support.quality import loss_of


def test_the_reported_loss_is_that_of_predict_with_unseen_ids_too():
    table, y = samples.clicks(seed=1)
    table.loc[::2, "user"], table.loc[::3, "price"] = "new", np.nan
    estimator = samples.classifier().fit(*samples.clicks(), eval_set=(table, y))
    reported = estimator.history_[estimator.best_iteration_ - 1]["validation_loss"]
    assert reported == pytest.approx(loss_of(estimator, table, y), abs=1e-6)
