"""Load only what predicting needs from a model file: the model and its task.

Nothing here imports scikit-learn or the solvers, so that a scorer and the commands start quickly.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fieldwise.archive import Content, FilePath, ModelFileError, read_archive
from fieldwise.model.model import Model
from fieldwise.persistence.model import require, restore_model, restore_network
from fieldwise.serving.scorer import Scorer
from fieldwise.training.task import Task


class RecommenderFileError(ModelFileError):
    """The file holds a recommender, where a classifier or a regressor is needed."""


@contextmanager
def open_model_file(path: FilePath, memory_map: bool = False) -> Iterator[Content]:
    """Yield a file's content. An error inside the `with` block is reported as damage to it."""
    try:
        yield read_archive(path, memory_map)
    except ModelFileError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise ModelFileError(f"{path} is damaged: {error!r}") from None


def restore_model_and_task(content: Content, may_be_network: bool = False) -> tuple[Model, Task]:
    """Restore the model and the task of a classifier or a regressor.

    Set `may_be_network` if rows will only be scored or embedded in batches: a `Network` has that
    much of a `Model`'s interface.
    """
    if content["estimator"] == "FMRecommender":
        raise RecommenderFileError(
            "this model is a recommender, which lists items: use `fieldwise recommend`, or "
            "`fieldwise.load` and its `recommend`"
        )
    is_network = "network" in content
    if is_network and not may_be_network:
        raise ModelFileError(
            f"this model is a neural network ({content['estimator']}), which only predicts and "
            "embeds batches of rows: for anything else, train an FM"
        )
    model: Any = restore_network(content["network"]) if is_network else restore_model(content)
    link, classes = model.link, content["classes"]
    require((classes is not None) == link.is_classifier, "the list of classes")
    if classes is not None:
        classes = np.array(classes["labels"], dtype=str(classes["dtype"]))
        require(classes.shape == (max(2, link.n_outputs),), "the list of classes")
    return model, Task(link, classes, content.get("target"))


def load_scorer(path: str | os.PathLike[str], *, memory_map: bool = False) -> Scorer:
    """Open a model file to score one row at a time. It starts sooner than `load`."""
    with open_model_file(path, memory_map) as content:
        model, task = restore_model_and_task(content)
        return Scorer(model, task.classes)
