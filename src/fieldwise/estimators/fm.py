"""`FMClassifier` and `FMRegressor`. They check their arguments, and call plain functions."""

import os
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from fieldwise.estimators import docstrings
from fieldwise.estimators.base import Columns, Predictor, is_fitted, select_classes, store_params
from fieldwise.estimators.frames import to_frame_like
from fieldwise.estimators.summary import Summary, summarise
from fieldwise.explaining import reports
from fieldwise.explaining.reports import Output, encode_single_row, name_score
from fieldwise.interrupts import interruptible
from fieldwise.kernels.rows import Rows
from fieldwise.model.variance import compute_interval, compute_std
from fieldwise.progress import Progress, show_progress
from fieldwise.recommend.retrieval import rank_by_prediction
from fieldwise.serving.scorer import Scorer
from fieldwise.solvers.dispatch import solve
from fieldwise.training.build import build_job
from fieldwise.training.inputs import Data, FitArguments
from fieldwise.training.job import IMPORTED, Fit, WarmStart
from fieldwise.training.settings import GIBBS_SOLVERS, Settings, prepare_checkpoint_folder
from fieldwise.training.task import Task


class FMEstimator(Predictor):
    """What `FMClassifier` and `FMRegressor` share: training, intervals, serving and explaining."""

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        eval_set: Any = None,
        *,
        groups: Any = None,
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
        sample_weight : array or str, optional
            How much each row counts against the others, or the name of that column.
        eval_set : tuple, table or files, optional
            Rows to measure each epoch on, and to stop early on: (X, y), (X, y, sample_weight), or
            X alone if it holds the target. They are held in memory. Without them, training rows
            are held out for that, and then trained on too.
        groups : array or str, optional
            Each row's group, such as its customer, or the name of that column, which stays a
            feature. Give it if new rows come from new groups: a group stays on one side of every
            holdout. By default, copies of a row and ids that decide the target are found. Files
            that do not fit in memory need the name.
        side_tables : dict, optional
            For a column of ids, a table or file with that column and what is known of each id. The
            model keeps them, so later rows need only the ids.
        checkpoint : path, optional
            A folder to save progress in. The same fit then goes on where a killed one stopped.
        """
        arguments = FitArguments(X, y, sample_weight, eval_set, side_tables, groups=groups)
        settings = self._get_settings()
        if checkpoint:
            settings = replace(settings, checkpoint=prepare_checkpoint_folder(checkpoint))
        return self._train(arguments, settings, previous=None, is_incremental=False)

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
        """Train incrementally on these rows, learning the ids that are new.

        A gradient solver makes one pass. MCMC and ALS take the earlier rows' posterior as their
        prior, so give them each row once. `side_tables` replace those that the model has.

        A classifier whose first rows lack some classes needs all of them as `classes`. If the call
        fails, the model stays as it was.
        """
        arguments = FitArguments(X, y, sample_weight, eval_set, side_tables, classes)
        previous = None
        if is_fitted(self):
            if not self._fit.state and self._fit.solver != IMPORTED:
                raise ValueError(
                    "the model was saved without its training state, so partial_fit cannot go on "
                    "from it"
                )
            previous = WarmStart(replace(self._fit, model=self._get_model(side_tables)), self._task)
        return self._train(arguments, self._get_settings(), previous, is_incremental=True)

    def predict(self, X: Any, return_std: bool = False, *, side_tables: Any = None) -> Any:
        """The most probable label, or the expected value, of each row.

        `return_std` adds a standard deviation: of that label's probability, or of the target, with
        noise and the model's uncertainty together. `side_tables` replace the model's for this call.
        """
        if not return_std:
            return super().predict(X, side_tables=side_tables)
        scores, variances = self._score_with_variances(X, side_tables)
        link, classes = self._fit.model.link, self._task.classes
        deviations = compute_std(link, scores, variances)
        if classes is None:
            return link.predictions(scores), deviations
        numbers = select_classes(scores)
        if deviations.ndim > 1:
            deviations = deviations[np.arange(len(numbers)), numbers]
        return classes[numbers], deviations

    def predict_interval(
        self, X: Any, level: float = 0.9, *, side_tables: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """(lower, upper) bounds that hold with probability `level`, for a model from MCMC or ALS.

        A regressor bounds each row's target. A classifier bounds the probability of the positive
        class, or past two classes of each.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level!r}")
        scores, variances = self._score_with_variances(X, side_tables)
        return compute_interval(self._fit.model.link, scores, variances, level)

    def summary(self) -> Summary:
        """What was fitted, how each column was read, and the validation figures."""
        return summarise(type(self).__name__, self._fitted, self._task)

    def predict_one(self, row: Any) -> Any:
        """What `predict` gives for one row, in microseconds. Threads may share the estimator.

        `row` is a dict from column names to cells, with None for a missing cell. For a model of
        matrices or libsvm files it is `{index: value}` or a sequence of numbers, and for libffm
        files `{(field, index): value}`.
        """
        return self._get_scorer().predict_one(row)

    def raw_score_one(self, row: Any) -> Any:
        """What `raw_score` gives for one row, which is as `predict_one` takes it."""
        return self._get_scorer().raw_score_one(row)

    def to_onnx(self, path: str | os.PathLike[str], *, sparse: bool = False) -> None:
        """Write an ONNX graph from raw columns to predictions. It needs the extra `onnx`.

        A model of matrices takes a dense one, or with `sparse`, lists of indices and values.
        """
        from fieldwise.exporting.export import write_onnx

        write_onnx(self._fitted.model, self._task.classes, path, sparse)

    def onnx_inputs(self, X: Any, *, sparse: bool = False) -> dict[str, np.ndarray]:
        """The rows as the arrays that the graph of `to_onnx` takes, by input name."""
        from fieldwise.exporting.inputs import build_feeds

        return build_feeds(self._fitted.model, self._prepare_rows(X), sparse)

    def recommend(
        self,
        users: Any,
        n: int = 10,
        candidates: Any = None,
        *,
        exclude: Any = None,
        context: Any = None,
        label: Any = None,
        side_tables: Any = None,
    ) -> Any:
        """For each row of `users`, the `n` rows of `candidates` with the highest prediction.

        The result has the columns of both tables, then `score`: the expected value, or a class's
        probability. The two tables are never joined.

        Parameters
        ----------
        users, candidates : table or files
            Each of the model's columns is in one of them, or in `context`. Others are copied.
        exclude : table or files, optional
            Pairs to leave out, such as the training rows. They are matched by the first column of
            `users` and the first of `candidates`.
        context : dict, optional
            Columns that have one value for all users.
        label : optional
            The class to rank by. With two classes, the default is the positive one.
        side_tables : dict, optional
            They replace the model's for this call.
        """
        if isinstance(users, list) and users and isinstance(users[0], str | int):
            raise TypeError("users must be a table that names its columns, such as {'user': ids}")
        model = self._get_model(side_tables)
        classes, n_threads = self._task.classes, self._n_threads
        columns = rank_by_prediction(
            model, classes, users, candidates, n, exclude, context, label, n_threads
        )
        return to_frame_like(users, columns)

    def explain(
        self,
        X: Any,
        *,
        background: Any = None,
        label: Any = None,
        by: str | None = None,
        side_tables: Any = None,
    ) -> Any:
        """Exact Shapley values: a table with a column for each input column, then "(baseline)".

        Each row of it sums to that row's `raw_score`. Past two classes, and without a `label`, the
        result is a dict of such tables by class.

        Parameters
        ----------
        background : rows, optional
            What `X` is compared with, in the place of the training rows. The baseline is their
            mean raw score.
        label : optional
            The class whose score to explain.
        by : "column" or "field"
            "field" sums a matrix's columns by field, and lists a side table's columns apart. It is
            the default for libffm files.
        side_tables : dict, optional
            In the place of the model's, for `X` and `background`.
        """
        model = self._get_model(side_tables)
        output, data = self._select_output(label), self._prepare_rows(X)
        explainer = reports.get_explainer(model, self._prepare_background(background), by)
        values = explainer.explain(data, self._n_threads)

        def tabulate(output: Output) -> Any:
            columns = reports.tabulate_shapley_values(explainer, values, output)
            return to_frame_like(X, columns, keep_index=True)

        if output:
            return tabulate(output)
        labels = np.asarray(self._task.classes).tolist()
        return {label: tabulate(Output(position)) for position, label in enumerate(labels)}

    def explain_pairs(self, row: Any, *, background: Any = None, label: Any = None) -> Any:
        """One row's main and interaction effects, largest first: `first`, `second`, `value`.

        They sum to its raw score. An interaction effect is what two columns add together beyond
        what each adds alone. Lines with no `second` hold a column's main effect, which is the rest
        of its Shapley value, and lastly the baseline. Past two classes, `label` defaults to the
        predicted one.
        """
        encoded, _, output = self._encode_one_row(row, label)
        model, background = self._fitted.model, self._prepare_background(background)
        return to_frame_like(row, reports.explain_row_pairs(model, encoded, background, output))

    def field_importances(
        self, X: Any, *, background: Any = None, label: Any = None, by: str | None = None
    ) -> Any:
        """The mean size of each column's Shapley values in `X`: `field`, `importance`, best first.

        Past two classes, and without a `label`, it is also the mean over classes.
        """
        model, background = self._fitted.model, self._prepare_background(background)
        explainer = reports.get_explainer(model, background, by)
        importances = reports.Importances(explainer, self._select_output(label))
        importances.add(self._prepare_rows(X))
        return to_frame_like(X, importances.columns())

    def interaction_strengths(self, X: Any, *, background: Any = None, label: Any = None) -> Any:
        """The mean absolute interaction effect of each pair of columns in `X`: see `explain_pairs`.

        A square table, whose first column "(field)" names the rows; in pandas that is the index.
        """
        columns = reports.tabulate_strengths(*self._compute_strengths(X, background, label))
        return to_frame_like(X, columns, index=reports.FIELD)

    def strongest_pairs(self, X: Any, n: int = 20, *, min_rows: int = 1, label: Any = None) -> Any:
        """The `n` pairs of values in `X` that move the score most: `pair`, `effect`, `rows`.

        A pair is named like `user=7 × genre=Drama`. Its effect is on the raw score, beyond what
        either value does alone. Pairs in fewer than `min_rows` rows are left out. So is
        what the trees add, since they weigh ranges and not single values.
        """
        model, classes, output = self._fitted.model, self._task.classes, self._select_output(label)
        pairs = reports.find_strongest_pairs(
            model, classes, self._prepare_rows(X), n, min_rows, output
        )
        return to_frame_like(X, pairs)

    def plot_learning_curve(self, ax: Any = None) -> Any:
        """Draw the loss after each epoch, and return the axes. Plots need the extra `plot`."""
        from fieldwise.plots import draw_learning_curve

        fit = self._fitted
        if not fit.history:
            raise ValueError("an imported model has no history of training to plot")
        unit = "sweep" if fit.solver in GIBBS_SOLVERS else "epoch"
        loss_name = fit.model.link.loss_name
        return draw_learning_curve(fit.history, fit.best_iteration, loss_name, unit, ax)

    def plot_interactions(
        self, X: Any, ax: Any = None, *, background: Any = None, label: Any = None, n: int = 40
    ) -> Any:
        """Draw `interaction_strengths` as a heat map of the `n` columns that interact most."""
        from fieldwise.plots import draw_heat_map

        return draw_heat_map(*self._compute_strengths(X, background, label), n, ax)

    def plot_waterfall(
        self, row: Any, ax: Any = None, *, background: Any = None, label: Any = None, n: int = 12
    ) -> Any:
        """Draw how one row's `n` largest Shapley values lead from the baseline to its raw score."""
        from fieldwise.plots import draw_waterfall

        encoded, cells, output = self._encode_one_row(row, label)
        model, task = self._fit.model, self._task
        explainer = reports.get_explainer(model, self._prepare_background(background), None)
        values = output.sign * explainer.explain_rows(encoded)[:, output.position, 0]
        steps = [(name, cells.get(name)) for name in explainer.groups.names]
        baseline = output.sign * explainer.baseline[output.position]
        score_name = name_score(model.link, task.classes, task.target, output)
        return draw_waterfall(steps, values, baseline, score_name, n, ax)

    def _train(
        self,
        arguments: FitArguments,
        settings: Settings,
        previous: WarmStart | None,
        is_incremental: bool,
    ) -> Self:
        @interruptible
        def run(progress: Progress) -> tuple[Fit, Task]:
            job = build_job(arguments, settings, progress, previous, is_incremental)
            return solve(job), job.task

        with show_progress(self.verbose) as progress:
            self._fit, self._task = run(progress)
        return self

    def _get_settings(self) -> Settings:
        return Settings.from_params(self.get_params(), type(self).__name__)

    def _get_scorer(self) -> Scorer:
        model = self._fitted.model
        return model.get_or_build("scorer", lambda copy: Scorer(copy, self._task.classes))

    def _score_with_variances(self, X: Any, side_tables: Any) -> tuple[np.ndarray, np.ndarray]:
        model, n_threads = self._get_model(side_tables), self._n_threads
        if model.variance is None:
            raise ValueError(
                f"solver={self.solver_!r} gives no predictive variance: fit with solver='mcmc'"
            )
        data = self._prepare_rows(X)
        return model.scores(data, n_threads), model.variances(data, n_threads)

    def _prepare_background(self, rows: Any) -> Data | None:
        try:
            return None if rows is None else self._prepare_rows(rows)
        except (TypeError, ValueError) as error:
            raise ValueError(f"background: {error}") from None

    def _select_output(self, label: Any) -> Output | None:
        return reports.select_output(self._task.classes, label)

    def _compute_strengths(
        self, X: Any, background: Any, label: Any
    ) -> tuple[list[str], np.ndarray]:
        model, data = self._fitted.model, self._prepare_rows(X)
        background, output = self._prepare_background(background), self._select_output(label)
        return reports.compute_interaction_strengths(model, data, background, output)

    def _encode_one_row(self, row: Any, label: Any) -> tuple[Rows, dict[str, str], Output]:
        """The row encoded, its cells as text, and the output of `label` or of its prediction."""
        model = self._fitted.model
        encoded, cells = encode_single_row(model, row, self._prepare_rows)
        predicted = Output(int(np.argmax(model.score_rows(encoded))))
        return encoded, cells, self._select_output(label) or predicted


# Listing `BaseEstimator` again puts scikit-learn's mixin before it, yet after our own methods.
class FMClassifier(FMEstimator, ClassifierMixin, BaseEstimator):
    __doc__ = f"""A factorization machine for two classes (logistic) or more (softmax).

    {docstrings.format_section(docstrings.MODEL, docstrings.CLASSIFIER, docstrings.ROWS)}

    Examples
    --------
    >>> table = {{"user": ["ann", "ann", "bob", "bob"] * 20, "film": ["up", "it"] * 40}}
    >>> liked = ["yes", "no", "no", "yes"] * 20
    >>> FMClassifier(random_state=0).fit(table, liked).predict({{"user": ["bob"], "film": ["it"]}})
    array(['yes'], dtype='<U3')
    """

    def __init__(
        self,
        model: str = "auto",
        *,
        solver: str = "auto",
        n_factors: int | None = None,
        max_iter: int | None = None,
        learning_rate: float | None = None,
        l1: float = 0.0,
        l2: float | None = None,
        fit_linear: bool = True,
        class_weight: dict[Any, float] | str | None = None,
        early_stopping: bool | None = None,
        validation_fraction: float | None = None,
        eval_metric: str = "loss",
        fields: Any = None,
        categorical: Columns = None,
        numeric: Columns = None,
        continuous: Columns = None,
        lists: Columns = None,
        min_frequency: int | None = None,
        hash_size: int | None = None,
        time: str | Literal[False] | None = None,
        user_history: Any = None,
        embed_linear: bool = True,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        store_params(self, locals())

    def predict_proba_one(self, row: Any) -> np.ndarray:
        """What `predict_proba` gives for one row, which is as `predict_one` takes it."""
        return self._get_scorer().predict_proba_one(row)


class FMRegressor(FMEstimator, RegressorMixin, BaseEstimator):
    __doc__ = f"""A factorization machine for numbers and counts.

    {docstrings.format_section(docstrings.MODEL, docstrings.REGRESSOR, docstrings.ROWS)}

    Examples
    --------
    >>> table = {{"user": ["ann", "ann", "bob", "bob"] * 20, "film": ["up", "it"] * 40}}
    >>> model = FMRegressor(random_state=0).fit(table, [5, 1, 2, 4] * 20)
    >>> model.predict({{"user": ["bob"], "film": ["it"]}}).round()
    array([4.])
    """

    def __init__(
        self,
        model: str = "auto",
        *,
        solver: str = "auto",
        n_factors: int | None = None,
        max_iter: int | None = None,
        learning_rate: float | None = None,
        l1: float = 0.0,
        l2: float | None = None,
        fit_linear: bool = True,
        loss: str = "squared",
        early_stopping: bool | None = None,
        validation_fraction: float | None = None,
        eval_metric: str = "loss",
        fields: Any = None,
        categorical: Columns = None,
        numeric: Columns = None,
        continuous: Columns = None,
        lists: Columns = None,
        min_frequency: int | None = None,
        hash_size: int | None = None,
        time: str | Literal[False] | None = None,
        user_history: Any = None,
        embed_linear: bool = True,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        store_params(self, locals())
