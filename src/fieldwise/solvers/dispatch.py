"""Hand a job to its solver."""

from dataclasses import replace
from typing import Any

from fieldwise.solvers import mcmc
from fieldwise.solvers.gibbs import als
from fieldwise.solvers.sgd import solver as sgd
from fieldwise.solvers.weighting import choose_weight_power, temper_weights
from fieldwise.training.background import attach_background
from fieldwise.training.job import Fit, Job
from fieldwise.training.settings import GRADIENT_SOLVERS

SOLVERS = {**dict.fromkeys(GRADIENT_SOLVERS, sgd.fit), "als": als.fit, "mcmc": mcmc.fit}


def solve(job: Job) -> Fit:
    """Train, and keep what explanations need of the training rows."""
    chosen: dict[str, Any] = {}
    if (power := choose_weight_power(job)) != 1:
        job = replace(job, train=temper_weights(job, power))
        chosen["power of the weights"] = power
    fit = SOLVERS[job.settings.solver](job)
    if "validation_loss" in fit.history[fit.best_iteration - 1]:
        chosen["validation"] = job.describe_validation()
    return attach_background(replace(fit, chosen=fit.chosen | chosen), job)
