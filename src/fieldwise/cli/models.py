"""Load a model to score with."""

from pathlib import Path
from typing import TYPE_CHECKING

from fieldwise.files.source import Files

if TYPE_CHECKING:
    from fieldwise.estimators.tasks import Task
    from fieldwise.model.model import Model


def stored_model(
    path: Path, sides: dict[str, Files], may_be_network: bool = False
) -> "tuple[Model, Task]":
    """With `sides` in the place of its own side tables."""
    from fieldwise.estimators.stored import content_of, model_and_task
    from fieldwise.files.sides import loaded_sides

    with content_of(path) as content:
        model, task = model_and_task(content, may_be_network)
    return model.with_side_tables(loaded_sides(sides, model.encoder) or None), task
