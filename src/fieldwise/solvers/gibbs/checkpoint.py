"""Save a sampler after each long step of a fit, so that the same fit resumes after being killed.

A seeded fit repeats exactly. So a fit that resumes runs its plan from the start, and loads the
outcome of each step that it finds saved. What lies between the steps is quick, and is done again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from fieldwise.archive import Content, write_archive
from fieldwise.solvers.checkpoints import name_checkpoint, read_checkpoint
from fieldwise.solvers.gibbs.sampler import GibbsSampler
from fieldwise.training.background import map_unjoined_sides
from fieldwise.training.job import Job, report_damaged_state

_NOT_SAVED = ("history", "progress", "rng", "n_threads")
"""Attributes that are restored in another way, or belong to the process."""


@dataclass(frozen=True)
class ChainCheckpoint:
    """The files of one fit. Without a `path` there are none, and steps simply run."""

    path: Path | None = None

    @classmethod
    def from_job(cls, job: Job) -> Self:
        if not job.settings.checkpoint:
            return cls()
        settings = replace(job.settings, n_jobs=None, random_state=None, checkpoint=None)
        # The files hold a sampler's attributes, which another version may not have.
        description = repr((version("fieldwise"), settings, job.link, job.seed))
        groups, encoder = job.structure.groups, job.encoder
        arrays = [groups.codes if groups else None, job.structure.times, encoder.fields]
        # The priors also read the ids' values, and side tables that are in no row.
        names = np.frombuffer("\0".join(encoder.feature_names()).encode(), np.uint8)
        arrays += [names, np.array([job.train.mean_weight])]
        if (side_features := map_unjoined_sides(job)) is not None:
            arrays += [side_features.indptr, side_features.indices, side_features.data]
        return cls(name_checkpoint(job, description, arrays))

    def run(
        self,
        name: str,
        sampler: GibbsSampler,
        steps: Sequence[Callable[[], Any]],
        accumulator: object = None,
    ) -> Any:
        """Run those `steps` that are not saved under `name`, and return the last one's result.

        They may change only the `sampler` and the `accumulator`. A result must be fit for
        `write_archive`, which turns tuples into lists.
        """
        path = self.path.with_stem(f"{self.path.stem}-{name}") if self.path else None
        n_done, result = 0, None
        if path and (content := read_checkpoint(path)):
            _restore_chain(content, sampler, accumulator)
            n_done, result = content["n_done"], content["result"]
        for number, step in enumerate(steps[n_done:], n_done + 1):
            result = step()
            if path:
                outcome = {"n_done": number, "result": result}
                write_archive(path, _dump_chain(sampler, accumulator) | outcome)
        return result


def _dump_chain(sampler: GibbsSampler, accumulator: object) -> Content:
    return {
        "crosses": list(sampler.cross_keys),
        "n_factors": sampler.factors[0].n_factors if sampler.factors else 0,
        "history": sampler.history,
        "rng": sampler.rng.bit_generator.state,
        "variables": [value for _, _, value in _list_variables(sampler, accumulator)],
    }


@report_damaged_state()
def _restore_chain(content: Content, sampler: GibbsSampler, accumulator: object) -> None:
    crosses = list(map(tuple, content["crosses"]))
    if crosses != list(sampler.cross_keys):
        for cross in list(sampler.cross_keys):
            sampler.drop_cross(cross)
        for cross in crosses:
            sampler.add_cross(cross)
    if content["n_factors"] and not sampler.factors:
        sampler.add_factors(content["n_factors"], sampler.job.settings.l2)
    sampler.progress.advance(len(content["history"]) - sampler.n_sweeps)
    sampler.history, sampler.rng.bit_generator.state = content["history"], content["rng"]
    variables = _list_variables(sampler, accumulator)
    for (owner, name, value), saved in zip(variables, content["variables"], strict=True):
        if isinstance(value, np.ndarray) and (value.shape == saved.shape or owner is None):
            value[...] = saved  # in place, which keeps it aligned
        else:
            setattr(owner, name, saved)


def _list_variables(sampler: GibbsSampler, accumulator: object) -> list[tuple[Any, str, Any]]:
    """Each array and number that a sweep may change: its owner, its name there, and its value.

    An item of a collection has no owner.
    """
    variables, skipped = [], set(map(id, sampler.list_constants()))
    pending: list[tuple[Any, str, Any]] = [(None, "", sampler), (None, "", accumulator)]
    while pending:
        owner, name, value = variable = pending.pop()
        if id(value) in skipped or name in _NOT_SAVED:
            continue
        is_number = isinstance(value, int | float | np.number)
        if isinstance(value, np.ndarray) or (is_number and owner is not None):
            variables.append(variable)
        elif isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            pending += [(None, "", item) for item in items]
        elif hasattr(value, "__dict__"):
            skipped.add(id(value))  # several lists hold each effect
            pending += [(value, key, item) for key, item in sorted(vars(value).items())]
    return variables
