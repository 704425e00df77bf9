"""How good a fitted estimator is."""

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import log_loss, mean_poisson_deviance, mean_squared_error

METRICS = {"squared": mean_squared_error, "poisson": mean_poisson_deviance}


def loss_of(estimator, table, y):
    if is_classifier(estimator):
        return log_loss(y, estimator.predict_proba(table))
    return METRICS[estimator.loss](y, estimator.predict(table))


def constant_loss(loss, y):
    if loss in METRICS:
        return METRICS[loss](y, np.full(len(y), y.mean()))
    shares = np.unique(y, return_counts=True)[1] / len(y)
    return -shares @ np.log(shares)
