"""fieldwise on its defaults, through its public estimator."""

from functools import cache

import numpy as np
from scipy import sparse

from benchmarks.cases import MAX_EPOCHS, Case, Figures, Reached
from benchmarks.measure import PeakMemory, best_seconds, log_loss, repeated, timed

_WARM_UP_ROWS = 1_000
_MIN_SLOPE_EPOCHS = 4
_SPARE_EPOCHS = 2


def validation_curve(case: Case) -> list[float]:
    """Return the validation loss after each epoch, until early stopping ends the fit."""
    classifier = _classifier(case, case.dataset.fields, MAX_EPOCHS, early_stopping=True)
    classifier.fit(*case.dataset.rows("train"), eval_set=case.dataset.rows("validation"))
    return [float(epoch["validation_loss"]) for epoch in classifier.history_]


def measure(
    case: Case, curve: list[float], targets: dict[str, float]
) -> tuple[Figures, dict[str, Reached | None]]:
    """Return our figures, and how soon we reach each peer's validation loss in `targets`."""
    _warm_up(case)
    memory = PeakMemory()
    fields = case.dataset.fields
    X, y = case.dataset.rows("train")
    best_epoch = int(np.argmin(curve)) + 1

    first_seconds, best = timed(lambda: _classifier(case, fields, best_epoch).fit(X, y))
    peak_megabytes = memory.megabytes()
    validation, (X_test, y_test) = case.dataset.rows("validation"), case.dataset.rows("test")
    best_loss, test_loss = _loss(best, *validation), _loss(best, X_test, y_test)
    predict_seconds = best_seconds(lambda: best.predict_proba(X_test))

    def fit_once(epochs: int) -> tuple[float, float]:
        seconds, fitted = timed(lambda: _classifier(case, fields, epochs).fit(X, y))
        return seconds, _loss(fitted, *validation)

    @cache
    def fits(epochs: int) -> list[tuple[float, float]]:
        """Seconds and validation loss of each repeat; lock-free threads make the losses differ."""
        earlier = [(first_seconds, best_loss)] if epochs == best_epoch else []
        return earlier + repeated(lambda: fit_once(epochs))

    def fit_seconds(epochs: int) -> float:
        return min(seconds for seconds, _ in fits(epochs))

    def reach(target: float) -> Reached | None:
        promising = [epoch for epoch, loss in enumerate(curve, 1) if loss <= target]
        # A timed fit may fall just short of the curve, and then gets a little longer.
        for epochs in promising[: 1 + _SPARE_EPOCHS]:
            if np.median([loss for _, loss in fits(epochs)]) <= target:
                return Reached(epochs, fit_seconds(epochs))
        return None

    long_fit = max(best_epoch, 1 + _MIN_SLOPE_EPOCHS)
    figures = Figures(
        epochs=best_epoch,
        validation_loss=best_loss,
        test_loss=test_loss,
        epoch_seconds=(fit_seconds(long_fit) - fit_seconds(1)) / (long_fit - 1),
        fit_seconds=fit_seconds(best_epoch),
        predict_seconds=predict_seconds,
        peak_megabytes=peak_megabytes,
    )
    return figures, {peer: reach(target) for peer, target in targets.items()}


def _classifier(case: Case, fields: np.ndarray, epochs: int, early_stopping: bool = False):
    from fieldwise import FMClassifier

    return FMClassifier(
        model=case.model,
        solver="adagrad",
        n_factors=case.n_factors,
        max_iter=epochs,
        early_stopping=early_stopping,
        fields=fields,
        n_jobs=case.threads,
        random_state=0,
    )


def _warm_up(case: Case) -> None:
    """Load the kernels, on a model so small that the memory it frees hides nothing later."""
    X, y = case.dataset.rows("validation")
    X, y = X[:_WARM_UP_ROWS], y[:_WARM_UP_ROWS]
    used = np.unique(X.indices)
    X = X[:, used]
    _classifier(case, case.dataset.fields[used], epochs=1).fit(X, y).predict_proba(X)


def _loss(classifier, X: sparse.csr_matrix, y: np.ndarray) -> float:
    return log_loss(y, classifier.predict_proba(X)[:, 1])
