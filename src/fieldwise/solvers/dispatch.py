"""Hand a job to its solver."""

from fieldwise.solvers.gibbs import als, mcmc
from fieldwise.solvers.sgd import solver as sgd
from fieldwise.training.background import attach_background
from fieldwise.training.job import Fit, Job
from fieldwise.training.settings import GRADIENT_SOLVERS

SOLVERS = {**dict.fromkeys(GRADIENT_SOLVERS, sgd.fit), "als": als.fit, "mcmc": mcmc.fit}


def solve(job: Job) -> Fit:
    """Train, and keep what explanations need of the training rows."""
    return attach_background(SOLVERS[job.settings.solver](job), job)
