"""Hand a job to its solver."""

from fieldwise.solvers.bayes import als, mcmc
from fieldwise.solvers.crossing import solver as gradient
from fieldwise.training.background import attach_background
from fieldwise.training.job import Fit, Job
from fieldwise.training.settings import GRADIENT_SOLVERS

SOLVERS = {"als": als, "mcmc": mcmc, **dict.fromkeys(GRADIENT_SOLVERS, gradient)}
"""Each has `fit` and `resume`."""


def solve(job: Job) -> Fit:
    solver = SOLVERS[job.settings.solver]
    fit = (
        solver.resume(job, job.previous, job.new_to_old) if job.is_incremental else solver.fit(job)
    )
    return attach_background(fit, job)
