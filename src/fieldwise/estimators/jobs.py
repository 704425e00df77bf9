"""From the arguments of `fit` and `partial_fit` to a solver's job."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.side_tables import JoinedEncoder
from fieldwise.encoding.tables import renumber_cell_errors
from fieldwise.estimators import from_files, inputs, streaming, training_rows
from fieldwise.estimators.labelled import naming_eval_set, weighted
from fieldwise.estimators.scoring import RowScorer
from fieldwise.estimators.settings import encoding_settings
from fieldwise.estimators.targets import class_weights
from fieldwise.estimators.tasks import Task
from fieldwise.files.scan import Scan
from fieldwise.files.source import is_files
from fieldwise.files.tables import load_side_tables
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.progress import Progress
from fieldwise.solvers.examples import Examples
from fieldwise.solvers.gradient.checkpoint import prepare_checkpoints
from fieldwise.solvers.gradient.rules import RULES
from fieldwise.solvers.job import IMPORTED, Fit, Job
from fieldwise.solvers.table import chosen_solver, resolved

_JOB_PARAMETERS = [
    "model",
    "solver",
    "n_factors",
    "max_iter",
    "learning_rate",
    "l1",
    "l2",
    "fit_linear",
    "early_stopping",
    "validation_fraction",
    "eval_metric",
    "checkpoint",
]


class JobMethods(RowScorer):
    def _new_task(self, y: np.ndarray, weights: np.ndarray, classes: Any) -> Task:
        raise NotImplementedError

    def _job(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        eval_set: Any,
        side_tables: Any,
        progress: Progress,
        is_batch: bool = False,
        classes: Any = None,
        previous: Fit | None = None,
        checkpoint: Any = None,
    ) -> tuple[Job, Task, np.ndarray]:
        """The solver's job, the task, and the previous model's feature for each of the job's."""
        parameters = self._checked_parameters()
        parameters["checkpoint"] = checkpoint and prepare_checkpoints(checkpoint)
        if previous:
            parameters |= _continued_parameters(parameters, previous)
        else:
            side_tables = load_side_tables(side_tables, encoding_settings(parameters))
        target = y if isinstance(y, str) else None
        if is_files(X) or isinstance(X, Scan):
            previous = from_files.able_to_grow(previous)
            with from_files.scanned(
                self, X, y, sample_weight, progress, previous, side_tables
            ) as scan:
                eval_set = from_files.like_training_files(eval_set, scan.reader)
                if not scan.fits_in_memory:
                    has_sides = previous and isinstance(previous.model.encoder, JoinedEncoder)
                    if has_sides or side_tables is not None or parameters["user_history"]:
                        raise ValueError(
                            "side tables and user_history need rows that fit in memory: raise the "
                            "files' memory, or join the tables first"
                        )
                    return streaming.job(
                        self, scan, eval_set, classes, previous, parameters, progress
                    )
            X, y, sample_weight = scan.take_rows()
        elif previous and y is None:
            y = self._task.target
        encoder = previous.model.encoder if previous else None
        data, y, weights = self._labelled(X, y, sample_weight, encoder)
        assert weights is not None
        task = self._task.continued(y, classes) if previous else self._new_task(y, weights, classes)
        task = replace(task, target=target or task.target)
        targets = task.targets(y)
        by_class = class_weights(parameters.get("class_weight"), task.classes, targets, weights)
        weights = weighted(weights, by_class, targets)
        if not (kept := weights > 0).all():
            data, targets, weights = inputs.rows_of(data, kept), targets[kept], weights[kept]
        size = (len(targets), inputs.n_entries(data), task.link.n_outputs)
        parameters["solver"] = chosen_solver(parameters, *size, is_batch)
        with renumber_cell_errors(kept, data):
            hints = task.hints(targets)
            found = training_rows.encoded(data, hints, parameters, side_tables, previous)
        train = _examples(found.rows, targets, weights)
        job = self._job_on(train, eval_set, found.encoder, task, by_class, parameters, progress)
        return resolved(replace(job, left_out=found.left_out)), task, found.new_to_old

    def _job_on(
        self,
        train: Examples,
        eval_set: Any,
        encoder: Encoder,
        task: Task,
        by_class: np.ndarray | None,
        parameters: dict[str, Any],
        progress: Progress,
    ) -> Job:
        validation, n_threads = None, resolve_n_jobs(parameters["n_jobs"])
        if eval_set is not None:
            given = from_files.loaded_eval_set(eval_set, encoder, task, n_threads)
            with naming_eval_set():
                data_val, y_val, weights_val = self._labelled(*given, encoder)
                targets_val = task.targets(y_val)
                weights_val = weighted(weights_val, by_class, targets_val)
                # MCMC and ALS find out only later whether their model asks for fields.
                with_fields = inputs.needs_fields(parameters) or parameters["solver"] not in RULES
                rows_val = encoder.encode(data_val, with_fields, n_threads)
                validation = _examples(rows_val, targets_val, weights_val)
        seed = parameters["random_state"]
        if seed is None and parameters["checkpoint"]:  # a fit that resumes holds the same rows out
            seed = 0
        return Job(
            **{name: parameters[name] for name in _JOB_PARAMETERS},
            n_threads=n_threads,
            lock_free=parameters["random_state"] is None or parameters["n_jobs"] is not None,
            seed=int(check_random_state(seed).randint(2**30)),
            progress=progress,
            encoder=encoder,
            link=task.link,
            train=train,
            validation=validation,
        )


def _examples(rows: Rows, targets: np.ndarray, weights: np.ndarray) -> Examples:
    mean = weights.max() * (weights / weights.max()).mean()  # a plain mean could overflow
    return Examples(rows, targets, weights / mean, float(mean))


def _continued_parameters(parameters: dict[str, Any], previous: Fit) -> dict[str, Any]:
    """The shape of a model cannot change once it is fitted."""
    weights = previous.model.weights
    asked = previous.chosen.get("model", weights.kind)
    if parameters["model"] not in ("auto", asked, weights.kind):
        raise ValueError(
            f"partial_fit cannot turn model={weights.kind!r} into {parameters['model']!r}: use fit"
        )
    if weights.n_factors and parameters["n_factors"] not in (None, weights.n_factors):
        raise ValueError(f"partial_fit cannot change n_factors from {weights.n_factors}: use fit")
    if parameters.get("loss", loss := previous.model.link.loss) != loss:
        raise ValueError(f"partial_fit cannot change loss from {loss!r}: use fit")
    solver = parameters["solver"]
    if solver == "auto":
        is_open = parameters["l1"] or previous.solver == IMPORTED
        solver = chosen_solver(parameters) if is_open else previous.solver
    if solver != previous.solver and (solver not in RULES or previous.model.crosses):
        raise ValueError(
            f"partial_fit cannot go on from solver={previous.solver!r} with {solver!r}: use fit"
        )
    return {"model": weights.kind if solver in RULES else asked, "solver": solver}
