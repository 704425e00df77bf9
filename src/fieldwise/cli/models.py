"""Load a model to score with."""

from pathlib import Path
from typing import TYPE_CHECKING

from fieldwise.files.source import Files

if TYPE_CHECKING:
    from fieldwise.model.model import Model
    from fieldwise.recommend.requests import Request
    from fieldwise.training.task import Task


def stored_model(
    path: Path, sides: dict[str, Files], may_be_network: bool = False
) -> "tuple[Model, Task]":
    """With `sides` in the place of its own side tables."""
    from fieldwise.files.tables import load_side_tables
    from fieldwise.persistence.inference import open_model_file, restore_model_and_task

    with open_model_file(path) as content:
        model, task = restore_model_and_task(content, may_be_network)
    return model.with_side_tables(load_side_tables(sides, model.encoder) or None), task


def recommender_request(path: Path, sides: dict[str, Files], n_jobs: int | None) -> "Request":
    """With `sides` added to its own side tables."""
    from fieldwise.kernels.threads import resolve_n_jobs
    from fieldwise.persistence.inference import open_model_file
    from fieldwise.persistence.recommender import restore_recommender
    from fieldwise.recommend.requests import Request

    with open_model_file(path) as content:
        fit = restore_recommender(content)
    return Request.from_fit(fit, sides, resolve_n_jobs(n_jobs))
