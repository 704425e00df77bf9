"""Hand a job to its solver."""

from fieldwise.solvers.bayes import als, mcmc
from fieldwise.solvers.sgd import solver as sgd
from fieldwise.training.background import attach_background
from fieldwise.training.job import Fit, Job

SOLVERS = {"als": als, "mcmc": mcmc}
"""Each has `fit` and `resume`."""


def solve(job: Job) -> Fit:
    if job.settings.has_gradient_solver:
        return attach_background(sgd.fit(job), job)
    solver = SOLVERS[job.settings.solver]
    fit = (
        solver.resume(job, job.previous, job.new_to_old) if job.is_incremental else solver.fit(job)
    )
    return attach_background(fit, job)
