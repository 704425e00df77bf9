"""The solvers by name, and the choice among them."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fieldwise.solvers.gradient import solver as gradient
from fieldwise.solvers.gradient.rules import RULES
from fieldwise.solvers.job import Fit, Job


class Solver(NamedTuple):
    fit: Callable[[Job], Fit]
    resume: Callable[[Job, Fit | None, np.ndarray], Fit]


SOLVERS = {name: Solver(gradient.fit, gradient.resume) for name in RULES}


def resolved(job: Job) -> Job:
    """The job with a model and a solver in place of "auto"."""
    solver = job.solver if job.solver != "auto" else "ftrl" if job.l1 else "adagrad"
    if job.l1 and solver != "ftrl":
        raise ValueError(f"l1 needs solver='ftrl'; {solver} has no L1 penalty")
    return replace(job, model="fm" if job.model == "auto" else job.model, solver=solver)
