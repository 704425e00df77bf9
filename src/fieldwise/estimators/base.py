"""What the classifier and the regressor share: they check their input and delegate."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from fieldwise.encoding.joined_encoder import JoinedEncoder
from fieldwise.estimators import from_files, inputs, streaming, training_rows, uncertainty
from fieldwise.estimators.baseline import with_background
from fieldwise.estimators.embedding import EmbeddingMethods
from fieldwise.estimators.explaining import ExplainingMethods
from fieldwise.estimators.fitted import FittedAttributes
from fieldwise.estimators.serving import ServingMethods, require_training_state
from fieldwise.estimators.settings import checked_parameters, encoding_settings
from fieldwise.estimators.summary import Summary, summarise
from fieldwise.estimators.targets import as_counts, as_vector, class_weights
from fieldwise.estimators.tasks import Task
from fieldwise.estimators.top_n import TopN
from fieldwise.files.scan import Scan
from fieldwise.files.sides import loaded_sides
from fieldwise.files.source import is_files
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import thread_count
from fieldwise.model.model import Encoder
from fieldwise.progress import Progress, showing_progress
from fieldwise.solvers.examples import Examples
from fieldwise.solvers.gradient.checkpoint import prepare_checkpoints
from fieldwise.solvers.gradient.rules import RULES
from fieldwise.solvers.job import IMPORTED, Fit, Job
from fieldwise.solvers.table import SOLVERS, chosen_solver, resolved

Columns = Sequence[str] | str | None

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


class FMEstimator(
    EmbeddingMethods, ExplainingMethods, ServingMethods, TopN, FittedAttributes, BaseEstimator
):
    """The parameters of `FMClassifier` and `FMRegressor`. None leaves a choice to the solver.

    Parameters
    ----------
    model : "auto", "linear", "poly2", "fm", "ffm" or "fwfm"
    solver : "auto", "mcmc", "als", "adagrad", "ftrl" or "sgd"
    n_factors : int
        k, the length of a factor vector.
    max_iter : int
        The most epochs or ALS sweeps; the number of MCMC sweeps.
    learning_rate : float
        The step at the start of an epoch.
    l1 : float
        FTRL's L1 penalty on the summed loss: a weight stays exactly zero while the sum of its
        gradients is smaller.
    l2 : float
        Adds `l2 * |weights|² / 2` to the summed loss.
    fit_linear : bool
        Whether features have linear weights. There is always an intercept.
    early_stopping : bool
        Whether to keep the best epoch, and to search a `learning_rate` and `l2` left at None.
    validation_fraction : float
        The share of rows held out for that when `fit` gets no `eval_set`.
    eval_metric : "loss"
        What early stopping goes by.
    fields : array
        For a matrix, the field of each column.
    categorical, numeric, continuous, lists : column names
        Read these as ids, as numbers in bins, as one real value, or as lists of ids: text is
        split at `|`, `,` and `;`.
    min_frequency : int
        Ids in fewer rows share their column's "(rare)" feature.
    hash_size : int
        Hash each column's ids into this many features instead of keeping a vocabulary.
    user_history : (user, item) or (user, item, time)
        Columns from which to add the items that a user has rated, the last of them, and the time
        as a real value. A dict with those keys also takes `"past_only": True`.
    embed_linear : bool
        Whether `transform` and `embeddings` put the linear term in front of the factors.
    n_jobs : int
        Threads. A number lets gradient solvers race, so that a fit no longer repeats exactly.
    random_state : int
    verbose : bool
        Show progress on standard error.
    """

    _metrics: tuple[str, ...] = ("loss",)
    verbose: bool

    def _checked_parameters(self) -> dict[str, Any]:
        return checked_parameters(self.get_params(), self._metrics)

    def _new_task(self, y: np.ndarray, weights: np.ndarray, classes: Any) -> Task:
        raise NotImplementedError

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        eval_set: Any = None,
        *,
        side_tables: Any = None,
        checkpoint: Any = None,
    ) -> Self:
        """Train from scratch.

        Parameters
        ----------
        X : table, matrix or files
            A pandas, polars or Arrow table of raw columns, or a NumPy or SciPy matrix of real
            features. Or a path, a glob or a list of them, of any size: see `Files`.
        y : array or str
            The targets, or the name of their column in `X`. libsvm and libffm files need none.
        sample_weight : array, optional
            How much each row counts against the others; with files, also a column's name.
        eval_set : (X, y) or (X, y, sample_weight), optional
            Rows to measure each epoch on, and to stop early on. Without them, training rows are
            held out for that, and then trained on too. It may be a path, and is held in memory.
        side_tables : dict, optional
            For a column of ids, a table or file with that column and what is known of each id. The
            model keeps them, so later rows need only the ids.
        checkpoint : path, optional
            A folder to save each epoch in. The same fit then goes on where a killed one stopped.
        """
        with showing_progress(self.verbose) as progress:
            job, task, _ = self._job(
                X, y, sample_weight, eval_set, side_tables, progress, checkpoint=checkpoint
            )
            self._fit, self._task = with_background(SOLVERS[job.solver].fit(job), job), task
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        eval_set: Any = None,
        classes: Any = None,
        *,
        side_tables: Any = None,
    ) -> Self:
        """Go on training on these rows, learning the ids that are new.

        A gradient solver makes one pass. MCMC and ALS add the rows to what earlier ones showed, so
        give them each row once. `side_tables` replace those that the model has.

        A classifier whose first rows lack some classes needs all of them as `classes`. If the call
        fails, the model stays as it was.
        """
        previous = self._fit if self.__sklearn_is_fitted__() else None
        if previous:
            require_training_state(previous)
            previous = replace(previous, model=self._model_with(side_tables))
        with showing_progress(self.verbose) as progress:
            job, task, origins = self._job(
                X, y, sample_weight, eval_set, side_tables, progress, True, classes, previous
            )
            fit = SOLVERS[job.solver].resume(job, previous, origins)
            self._fit, self._task = with_background(fit, job, previous, origins), task
        return self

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
        settings = encoding_settings(parameters)
        parameters["checkpoint"] = checkpoint and prepare_checkpoints(checkpoint)
        if previous:
            parameters |= _continued_parameters(parameters, previous)
        else:
            side_tables = loaded_sides(side_tables, settings)
        target = y if isinstance(y, str) else None
        if is_files(X) or isinstance(X, Scan):
            previous = from_files.able_to_grow(previous)
            with from_files.scanned(
                self, X, y, sample_weight, progress, previous, side_tables
            ) as scan:
                eval_set = from_files.like_training_files(eval_set, scan.reader)
                if not scan.fit_in_memory:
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
        X, y = inputs.split_target(X, y)
        data = (
            self._prepared(X, previous.model.encoder)
            if previous
            else inputs.first_data(X, settings)
        )
        y, weights = self._checked_targets(data, y, sample_weight)
        task = self._task.continued(y, classes) if previous else self._new_task(y, weights, classes)
        task = replace(task, target=target or task.target)
        targets = task.targets(y)
        by_class = class_weights(parameters.get("class_weight"), task.classes, targets, weights)
        weights = weighted(weights, by_class, targets)
        if not (kept := weights > 0).all():
            data, targets, weights = inputs.rows_of(data, kept), targets[kept], weights[kept]
        size = (len(targets), inputs.n_entries(data), task.link.n_outputs)
        parameters["solver"] = chosen_solver(parameters, *size, is_batch)
        found = training_rows.encoded(data, task.hints(targets), parameters, side_tables, previous)
        train = _examples(found.rows, targets, weights)
        job = self._job_on(train, eval_set, found.encoder, task, by_class, parameters, progress)
        return resolved(replace(job, left_out=found.left_out)), task, found.origins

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
        validation, n_threads = None, thread_count(parameters["n_jobs"])
        if eval_set is not None:
            eval_set = from_files.loaded_eval_set(eval_set, encoder, task, n_threads)
            X_val, y_val, weights_val = unpacked(eval_set)
            try:
                data_val = self._prepared(X_val, encoder)
                y_val, weights_val = self._checked_targets(data_val, y_val, weights_val)
                targets_val = task.targets(y_val)
                weights_val = weighted(weights_val, by_class, targets_val)
                # MCMC and ALS find out only later whether their model asks for fields.
                with_fields = inputs.needs_fields(parameters) or parameters["solver"] not in RULES
                rows_val = encoder.encode(data_val, with_fields, n_threads)
                validation = _examples(rows_val, targets_val, weights_val)
            except (TypeError, ValueError) as error:
                raise ValueError(f"eval_set: {error}") from None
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

    def _checked_targets(
        self, data: inputs.Data, y: Any, weights: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        n_rows = data.shape[0]
        if n_rows == 0:
            raise ValueError("the table is empty: it has no rows")
        y = as_vector(y, n_rows, "y")
        if weights is None:
            return y, np.ones(n_rows)
        weights = as_counts(as_vector(weights, n_rows, "sample_weight"), "sample_weight")
        if not weights.any():
            raise ValueError("every sample_weight is zero")
        return y, weights

    def _scores_and_variances(self, X: Any, side_tables: Any) -> tuple[np.ndarray, np.ndarray]:
        model, n_threads = self._model_with(side_tables), thread_count(self.n_jobs)
        if model.spread is None:
            raise ValueError(
                f"solver={self.solver_!r} does not know how unsure it is: fit with solver='mcmc'"
            )
        data = self._prepared(X, model.encoder)
        return model.scores(data, n_threads), model.variances(data, n_threads)

    def predict_interval(
        self, X: Any, level: float = 0.9, *, side_tables: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """(lower, upper) bounds that hold with probability `level`, for a model from MCMC or ALS.

        A regressor bounds each row's target. A classifier bounds the probability of the positive
        class, or past two classes of each.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level!r}")
        return uncertainty.interval(
            self._fitted.model.link, *self._scores_and_variances(X, side_tables), level
        )

    def summary(self) -> Summary:
        """What was fitted, how each column was read, and the validation figures."""
        return summarise(type(self).__name__, self._fitted, self._task)

    def save(self, path: str | os.PathLike[str], *, training_state: bool = True) -> None:
        """Write the model, vocabulary and settings included, to one file for `fieldwise.load`.

        Without `training_state` the file is smaller, and does all but `partial_fit`.
        """
        from fieldwise.estimators.saving import save  # it imports the estimators

        save(self, path, training_state)


def _examples(rows: Rows, targets: np.ndarray, weights: np.ndarray) -> Examples:
    mean = weights.max() * (weights / weights.max()).mean()  # a plain mean could overflow
    return Examples(rows, targets, weights / mean, float(mean))


def weighted(weights: np.ndarray, by_class: np.ndarray | None, targets: np.ndarray) -> np.ndarray:
    if by_class is not None and not (weights := weights * by_class[targets.astype(np.intp)]).any():
        raise ValueError("class_weight gives every row a weight of zero")
    return weights


def unpacked(eval_set: Any) -> tuple[Any, Any, Any]:
    if isinstance(eval_set, list) and len(eval_set) == 1:  # as boosting libraries take it
        eval_set = eval_set[0]
    if not isinstance(eval_set, tuple | list) or len(eval_set) not in (2, 3):
        raise ValueError("eval_set must be (X, y) or (X, y, sample_weight)")
    return *inputs.split_target(*eval_set[:2]), eval_set[2] if len(eval_set) == 3 else None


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
