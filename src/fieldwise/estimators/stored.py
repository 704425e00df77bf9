"""Read what it takes to predict from a model file. scikit-learn, slow to import, is not needed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fieldwise.estimators.tasks import Task
from fieldwise.model.archive import ModelFileError, read_archive
from fieldwise.model.model import Model
from fieldwise.model.network import network_from
from fieldwise.model.storage import model_from, require
from fieldwise.serving.scorer import Scorer


class RecommenderFileError(ModelFileError):
    """The file of a recommender, where a classifier or a regressor is needed."""


@contextmanager
def content_of(path: str | os.PathLike[str], memory_map: bool = False) -> Iterator[dict[str, Any]]:
    """Whatever goes wrong while the content is in use is put down to damage."""
    try:
        yield read_archive(path, memory_map)
    except ModelFileError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise ModelFileError(f"{path} is damaged: {error!r}") from None


def model_and_task(content: dict[str, Any], may_be_network: bool = False) -> tuple[Model, Task]:
    """A network stands in for a model only where rows are scored or embedded in batches."""
    if content["estimator"] == "FMRecommender":
        raise RecommenderFileError(
            "this model is a recommender, which lists items: use `fieldwise recommend`, or "
            "`fieldwise.load` and its `recommend`"
        )
    if "network" in content and not may_be_network:
        raise ModelFileError(
            f"this model is a neural network ({content['estimator']}), which only predicts and "
            "embeds batches of rows: for anything else, train an FM"
        )
    model: Any = network_from(content["network"]) if "network" in content else model_from(content)
    labels = content["classes"]
    classes = None if labels is None else np.array(labels["labels"], dtype=str(labels["dtype"]))
    n_classes = max(2, model.link.n_outputs) if model.link.is_classifier else 0
    shape = (0,) if classes is None else classes.shape
    require(shape == (n_classes,) and (classes is None or n_classes), "the list of classes")
    return model, Task(model.link, classes, content.get("target"))


def load_scorer(path: str | os.PathLike[str], *, memory_map: bool = False) -> Scorer:
    """Open a model file to score one row at a time. It starts sooner than `load`."""
    with content_of(path, memory_map) as content:
        model, task = model_and_task(content)
        return Scorer(model, task.classes)
