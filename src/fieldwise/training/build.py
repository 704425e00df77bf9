"""Build a `Job` from the arguments of `fit`: read, check, choose the solver, and encode."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldwise.encoding.column_encoders import Vocabulary
from fieldwise.encoding.encoder import Encoder, as_growable, find_key_encoder, leave_out_sides
from fieldwise.encoding.history import UserHistory, add_history, append_past_histories
from fieldwise.encoding.roles import EncodingSettings
from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.encoding.tables import as_column, as_contiguous, is_list, renumber_cell_errors
from fieldwise.files.reader import LabelledRows
from fieldwise.files.scan import Scan
from fieldwise.files.tables import load_side_tables
from fieldwise.kernels.rows import Rows
from fieldwise.progress import Progress
from fieldwise.training.examples import Examples
from fieldwise.training.holdout import RowStructure
from fieldwise.training.inputs import (
    Data,
    FitArguments,
    filter_labelled_rows,
    filter_rows,
    fit_encoder,
    open_eval_set,
    open_training_rows,
)
from fieldwise.training.job import MIN_ROWS_PER_KEY, Fit, Job, WarmStart
from fieldwise.training.out_of_core import Stream, run_first_pass, shuffle_into_windows
from fieldwise.training.outliers import Bounds
from fieldwise.training.settings import Settings
from fieldwise.training.solver_choice import DataSize, continue_settings, select_solver
from fieldwise.training.task import (
    Task,
    apply_class_weights,
    as_vector,
    compute_class_weights,
)


def build_job(
    arguments: FitArguments,
    settings: Settings,
    progress: Progress,
    previous: WarmStart | None = None,
    is_incremental: bool = False,
) -> Job:
    """The job for a table, a matrix or files of any size. `previous` is for `partial_fit`."""
    if previous:
        settings = continue_settings(settings, previous.fit)
        previous = _allow_new_indices(previous) if arguments.are_files else previous
    else:
        side_tables = load_side_tables(arguments.side_tables, settings.encoding)
        arguments = arguments._replace(side_tables=side_tables)
    previous_fit = previous.fit if previous else None
    with open_training_rows(arguments, settings, previous, progress) as (rows, eval_set):
        if isinstance(rows, Scan):
            _refuse_out_of_core(settings, arguments, previous_fit)
            job, class_weights = _build_out_of_core(
                rows, settings, progress, previous, arguments, is_incremental
            )
        else:
            rows = _bound_outliers(rows, settings)
            task = _create_task(rows, arguments, settings, previous)
            job, class_weights = _build_in_memory(
                rows, task, settings, progress, previous_fit, arguments, is_incremental
            )
    validation = None if eval_set is None else _encode_eval_set(eval_set, job, class_weights)
    return replace(job, validation=validation, previous=previous_fit, is_incremental=is_incremental)


def _allow_new_indices(previous: WarmStart) -> WarmStart:
    """A model of matrices has a fixed width, but files may bring further indices."""
    model = previous.fit.model
    model = replace(model, encoder=as_growable(model.encoder))
    return previous._replace(fit=replace(previous.fit, model=model))


def _bound_outliers(rows: LabelledRows, settings: Settings) -> LabelledRows:
    assert rows.weights is not None
    histogram = np.unique(rows.weights[rows.weights > 0], return_counts=True)
    return Bounds.find(rows, settings.loss, histogram).apply(rows)


def _create_task(
    rows: LabelledRows | Scan,
    arguments: FitArguments,
    settings: Settings,
    previous: WarmStart | None,
) -> Task:
    classes = arguments.classes
    weights: Any
    if isinstance(rows, Scan):  # a sample of the targets, and all of the classes
        y, weights = rows.rows.y, np.ones(len(rows.rows.y))
        classes = rows.targets if classes is None and not previous else classes
    else:
        y, weights = rows.y, rows.weights
    if previous:
        task = previous.task.adapt_to(y, classes)
    else:
        task = Task.from_targets(settings.loss, y, weights, classes)
    return replace(task, target=arguments.target or task.target)


def _choose_solver(settings: Settings, size: DataSize | None, progress: Progress) -> Settings:
    solver, reason = select_solver(settings, size)
    if settings.solver == "auto":
        progress.note(f"Solver {solver}: {reason}")
    return replace(settings, solver=solver)


def _refuse_out_of_core(settings: Settings, arguments: FitArguments, previous: Fit | None) -> None:
    if not isinstance(arguments.groups, str | None):
        raise ValueError(
            "an array of groups needs rows that fit in memory: name their column instead, or raise "
            "the files' memory"
        )
    has_sides = arguments.side_tables is not None or (previous and previous.model.encoder.sides)
    if has_sides or settings.user_history:
        raise ValueError(
            "side tables and user_history need rows that fit in memory: raise the files' memory, "
            "or join the tables first"
        )


def _build_out_of_core(
    scan: Scan,
    settings: Settings,
    progress: Progress,
    previous: WarmStart | None,
    arguments: FitArguments,
    is_incremental: bool,
) -> tuple[Job, np.ndarray | None]:
    """The job, and the weight of each class."""
    bounds = Bounds.find(scan.rows, settings.loss, scan.weight_histogram.summarise())
    scan.rows = filter_labelled_rows(scan.rows, bounds.contain(scan.rows.y))
    task = _create_task(scan, arguments, settings, previous)
    settings = _choose_solver(settings, None, progress)
    holds_out = not is_incremental and settings.early_stopping is not False
    stream = Stream(scan, task, bounds, settings, progress)
    previous_encoder = previous.fit.model.encoder if previous else None
    first_pass = run_first_pass(stream, previous_encoder, arguments.groups, holds_out)
    windows, description = shuffle_into_windows(stream, first_pass, holds_out)
    pa.default_memory_pool().release_unused()  # training does without Arrow
    largest = windows.load(int(np.argmax(windows.sizes)))
    sample = replace(largest, mean_weight=first_pass.mean_weight)
    job = Job.create(settings, task, first_pass.encoder, sample, progress)
    job = replace(job, windows=windows, holdout_description=description)
    return replace(job, new_to_old=first_pass.new_to_old), first_pass.class_weights


def _build_in_memory(
    rows: LabelledRows,
    task: Task,
    settings: Settings,
    progress: Progress,
    previous: Fit | None,
    arguments: FitArguments,
    is_incremental: bool,
) -> tuple[Job, np.ndarray | None]:
    """The job, and the weight of each class."""
    assert rows.weights is not None
    data, targets, side_tables = rows.data, task.encode_targets(rows.y), arguments.side_tables
    groups = _check_groups(arguments.groups, len(targets))
    class_weights = compute_class_weights(
        settings.class_weight, task.classes, targets, rows.weights
    )
    weights = weigh_rows(rows.weights, class_weights, targets)
    if not (is_used := weights > 0).all():
        data, targets, weights = filter_rows(data, is_used), targets[is_used], weights[is_used]
        groups = groups.filter(is_used) if isinstance(groups, pa.Array) else groups
    size = DataSize(len(targets), _count_entries(data), task.link.n_outputs, is_incremental)
    settings = _adapt_encoding(_choose_solver(settings, size, progress), data)
    with renumber_cell_errors(is_used, data):
        structure = RowStructure()
        if not (is_incremental and settings.has_gradient_solver):  # which needs no holdout
            structure = RowStructure.find(data, targets, settings.encoding, groups)
        if previous:
            encoder, new_to_old = previous.model.encoder.grow(data, settings.encoding)
            _require_same_history(encoder, settings.user_history)
        else:
            scalar_targets, new_to_old = task.to_scalar_targets(targets), np.zeros(0, np.int64)
            encoder = _fit_encoder(data, scalar_targets, structure, settings, side_tables)
        encoder, encoded, unjoined_sides = _encode_rows(data, encoder, settings, previous)
    train = Examples.from_raw_weights(encoded, targets, weights)
    job = replace(Job.create(settings, task, encoder, train, progress), structure=structure)
    return replace(job, unjoined_sides=unjoined_sides, new_to_old=new_to_old), class_weights


def _fit_encoder(
    data: Data, targets: np.ndarray, structure: RowStructure, settings: Settings, side_tables: Any
) -> Encoder:
    """A first encoder, which suits the `structure` of the rows."""
    encoding = replace(settings.encoding, is_forecast=structure.is_forecast)
    groups, settings = structure.groups, replace(settings, encoding=encoding)
    pools_rare_ids = isinstance(data, pa.Table) and not encoding.keeps_rare_ids
    if not (pools_rare_ids and groups) or groups.originals is None or groups.column:
        return fit_encoder(data, targets, settings, side_tables)
    # Copies must not make an id look frequent. If only one class were repeated, being rare would
    # give the other away.
    is_original = np.isin(np.arange(len(targets)), groups.originals)
    with renumber_cell_errors(is_original, data):
        return fit_encoder(
            filter_rows(data, is_original), targets[is_original], settings, side_tables
        )


def _check_groups(groups: Any, n_rows: int) -> pa.Array | str | None:
    if groups is None or isinstance(groups, str):
        return groups
    return as_contiguous(as_column(as_vector(groups, n_rows, "groups"), "groups"))


def weigh_rows(weights: Any, class_weights: np.ndarray | None, targets: np.ndarray) -> np.ndarray:
    """Apply the class weights, which must leave some row a weight."""
    if not (weights := apply_class_weights(weights, class_weights, targets)).any():
        raise ValueError("class_weight gives every row a weight of zero")
    return weights


def _count_entries(data: Data) -> int:
    """Roughly, the non-zero features in all rows together."""
    if isinstance(data, SparseRows):
        return sum(len(chunk.features) for chunk in data.chunks)
    if not isinstance(data, pa.Table):
        return data.size
    lists = [column for column in data.columns if is_list(column.type)]
    n_list_items = sum(pc.sum(pc.list_value_length(column)).as_py() or 0 for column in lists)
    return data.num_rows * data.num_columns + n_list_items


def _adapt_encoding(settings: Settings, data: Data) -> Settings:
    """Fit the encoding to the solver and to `user_history`."""
    encoding = settings.encoding
    if isinstance(data, pa.Table) and not settings.has_gradient_solver:
        # The priors of MCMC and ALS shrink rare ids and needless features, so all are kept.
        encoding = replace(encoding, keeps_rare_ids=True)
        if (settings.model, settings.solver) == ("auto", "mcmc"):
            encoding = replace(encoding, basis="stacked")
    if settings.user_history:
        encoding = settings.user_history.declare_roles(data, encoding)
    return replace(settings, encoding=encoding)


def _require_same_history(encoder: Encoder, history: UserHistory | None) -> None:
    expected_keys = [history.user] * (1 + bool(history.time)) if history else []
    if [side.key for side in encoder.sides if side.is_history] != expected_keys:
        raise ValueError("partial_fit cannot change user_history: use fit")


def _encode_rows(
    data: Data, encoder: Encoder, settings: Settings, previous: Fit | None
) -> tuple[Encoder, Rows, tuple[str, ...]]:
    """The encoder with any users' histories, the rows, and the side tables that they lack.

    MCMC and ALS read a side table once per id rather than once per row, as libFM's block structure
    does. Poly2 cannot, since it pairs each side feature with each other feature of the row.
    """
    reads_by_id = not settings.has_gradient_solver and settings.model != "poly2"
    with_fields, n_threads = settings.uses_fields, settings.n_threads
    pasts: list[Any] = []
    if history := settings.user_history:
        encoder, pasts = add_history(encoder, data, history, is_joined=not reads_by_id)
    if not encoder.sides:
        return encoder, encoder.encode(data, with_fields, n_threads), ()
    by_id: tuple[str, ...] = ()
    if reads_by_id and previous:
        by_id = tuple(previous.chosen["left_out"])
    elif reads_by_id:
        by_id = _select_unjoined_sides(encoder, data.shape[0], settings.encoding)
    by_row = tuple(side.name for side in encoder.sides if side.is_history and pasts)
    rows = leave_out_sides(encoder, by_id + by_row).encode(data, with_fields, n_threads)
    if pasts:
        rows = append_past_histories(rows, pasts, encoder, with_fields)
    return encoder, rows, by_id


def _select_unjoined_sides(
    encoder: Encoder, n_rows: int, encoding: EncodingSettings
) -> tuple[str, ...]:
    names = []
    for side in encoder.sides:
        key = find_key_encoder(encoder, side)[1]
        # Ids that share the "(rare)" feature would have no side row of their own.
        is_exact = isinstance(key, Vocabulary) and encoding.min_frequency in (None, 1)
        if side.is_history or (is_exact and n_rows >= MIN_ROWS_PER_KEY * key.n_features):
            names.append(side.name)
    return tuple(names)


def _encode_eval_set(eval_set: Any, job: Job, class_weights: np.ndarray | None) -> Examples:
    settings = job.settings
    # MCMC and ALS find out only later whether their model asks for fields.
    with_fields = settings.uses_fields or not settings.has_gradient_solver
    with open_eval_set(eval_set, job.encoder, job.task, settings) as (data, y, weights):
        targets = job.task.encode_targets(y)
        weights = weigh_rows(weights, class_weights, targets)
        rows = job.encoder.encode(data, with_fields, job.n_threads)
        return Examples.from_raw_weights(rows, targets, weights)
