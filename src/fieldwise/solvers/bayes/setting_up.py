"""What the sampler and ALS share: a chain to start from, and the report at the end."""

from typing import Any

import numpy as np

from fieldwise.kernels.memory import require_memory
from fieldwise.model.model import Model
from fieldwise.solvers.bayes.chain import Chain
from fieldwise.solvers.bayes.design import Design
from fieldwise.solvers.bayes.layout import design_for
from fieldwise.solvers.bayes.memory import Memory
from fieldwise.training.job import Fit, Job, reading_state
from fieldwise.training.validation import Measure


def recalled(
    job: Job, previous: Fit | None, new_to_old: np.ndarray, is_rich: bool
) -> tuple[Design, Memory | None]:
    if previous is None:
        return design_for(job, None, is_rich), None
    with reading_state():
        memory = Memory(previous, new_to_old, job)
        return design_for(job, memory, is_rich), memory


def chosen_factors(job: Job, design: Design) -> int:
    """Fewer for longer rows, where a sweep costs more and each pair of columns tells less."""
    row_length = len(design.factored) + design.loose.nnz / design.n_rows
    most = 32 if row_length <= 3 else 16 if row_length <= 12 else 8
    n_factors = job.settings.n_factors or (min(most, 8) if design.n_rows < 5000 else most)
    n_entities = sum(column.keys.n_keys for column in design.factored) + design.loose.shape[1]
    floats = (16 * n_entities + 2 * design.n_rows + 4 * job.encoder.n_features) * n_factors
    purpose = f"{job.settings.solver} with {n_factors} factors for {n_entities:,} features"
    require_memory(
        4 * floats * job.link.n_outputs, purpose, "Lower n_factors, or use solver='adagrad'."
    )
    return n_factors


def report(
    chain: Chain,
    model: Model,
    measure: Measure,
    previous: Fit | None,
    chosen: dict[str, Any],
    state: dict[str, np.ndarray],
) -> Fit:
    """`measure` is from held-out training rows; the job's validation rows take its place."""
    job, earlier = chain.job, previous.history if previous else []
    if job.validation is not None:
        scores = model.score_rows(job.validation.rows)
        measure = Measure.from_scores(scores, job.validation, job.link, job.settings.eval_metric)
    chain.history[-1] |= measure.metrics
    history = earlier + [
        entry | {"epoch": entry["epoch"] + len(earlier)} for entry in chain.history
    ]
    plan = {"model": job.settings.model, "left_out": list(job.unjoined_sides)}
    job.progress.report(history[-1])
    return Fit(model, job.settings.solver, history, len(history), chosen | plan, state)
