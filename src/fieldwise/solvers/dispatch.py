"""Hand a job to its solver."""

from fieldwise.solvers.gibbs import als, mcmc
from fieldwise.solvers.sgd import solver as sgd
from fieldwise.training.background import attach_background
from fieldwise.training.job import Fit, Job

SOLVERS = {"als": als.fit, "mcmc": mcmc.fit}


def solve(job: Job) -> Fit:
    if job.settings.has_gradient_solver:
        return attach_background(sgd.fit(job), job)
    return attach_background(SOLVERS[job.settings.solver](job), job)
