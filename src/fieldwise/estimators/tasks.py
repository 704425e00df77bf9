"""What is being predicted: how users' targets become the kernels'."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldwise.encoding.tables import format_names
from fieldwise.estimators import targets as checks
from fieldwise.model.losses import Link


@dataclass(frozen=True, eq=False)
class Task:
    link: Link
    classes: np.ndarray | None = None
    target: str | None = None
    """The name of its column, if it had one."""

    @classmethod
    def classification(cls, labels: np.ndarray) -> "Task":
        classes = checks.classes_of(labels)
        return cls(
            Link("logistic") if len(classes) == 2 else Link("softmax", len(classes)), classes
        )

    @classmethod
    def regression(cls, loss: str, y: np.ndarray, weights: np.ndarray) -> "Task":
        reals = _reals(loss, y)
        if loss == "poisson" and not reals[weights > 0].any():
            raise ValueError("loss='poisson' needs a count above zero, and y holds none")
        return cls(Link.for_targets(loss, reals, weights / weights.max()))

    def continued(self, y: np.ndarray, classes: Any) -> "Task":
        """The task for further rows."""
        if (own := self.link.as_trainable()) != self.link:
            return replace(self, link=own).continued(y, classes)
        if self.classes is not None:
            if classes is not None and set(np.asarray(classes).tolist()) != set(
                self.classes.tolist()
            ):
                raise ValueError(f"classes must stay {format_names(self.classes.tolist())}")
            return self
        size = float(np.sqrt(np.mean(self.targets(y) ** 2)))
        if self.link.loss == "squared" and size > 5:  # earlier rows understated the spread
            return replace(self, link=replace(self.link, scale=self.link.scale * size))
        return self

    def targets(self, y: np.ndarray) -> np.ndarray:
        if self.classes is not None:
            return checks.class_numbers(y, self.classes, "y")
        return self.link.scale_targets(_reals(self.link.loss, y))

    def hints(self, targets: np.ndarray) -> np.ndarray:
        """One number per row that tells of its target, for guessing what columns hold."""
        if self.link.loss == "softmax":
            return (targets < np.median(targets) + 0.5 * (np.median(targets) < targets.max())) * 1.0
        return targets


def _reals(loss: str, y: np.ndarray) -> np.ndarray:
    return checks.as_counts(y, "y") if loss == "poisson" else checks.as_reals(y, "y")
