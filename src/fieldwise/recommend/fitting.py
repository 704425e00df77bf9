"""Fit a recommender: encode the interactions, search for hyperparameters, then run ALS on all."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fieldwise.encoding.column_encoders import Vocabulary
from fieldwise.encoding.roles import ROLES
from fieldwise.encoding.side_tables import (
    JoinedEncoder,
    SideTable,
    check_side_table_keys,
    restrict_roles,
)
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import format_names, renumber_cell_errors
from fieldwise.files.tables import load_side_tables, load_table, restrict_to_main_table
from fieldwise.interrupts import interruptible
from fieldwise.kernels.memory import require_memory
from fieldwise.kernels.threads import limit_blas_threads, resolve_n_jobs
from fieldwise.kernels.vectors import padded_width
from fieldwise.progress import Progress
from fieldwise.recommend.als import ITEMS, USERS, FeatureRegression, Problem, State
from fieldwise.recommend.contexts import (
    ContextModel,
    ContextProblem,
    QueryTable,
    infer_context_columns,
)
from fieldwise.recommend.indexing import as_named_table, require_columns
from fieldwise.recommend.interactions import Interactions, Weighting
from fieldwise.recommend.job import RecommenderJob, RecommenderSettings
from fieldwise.recommend.model import (
    TYPES_STORED_AS_TEXT,
    RecommenderFit,
    RecommenderModel,
    Tower,
    take_features,
)
from fieldwise.recommend.search import FEATURE_TRUSTS, Solution, search_hyperparameters
from fieldwise.training.settings import draw_seed

_SWEEPS_AFTER_SEARCH, _SWEEPS_WITHOUT_SEARCH = 6, 12
_MIN_WORK_FOR_THREADS = 2e6
"""Below this many pairs times factors, a second thread costs more than it gains."""
_SUBJECT = "the table of interactions"


@interruptible
def fit_recommender(
    data: Any, side_tables: Any, settings: RecommenderSettings, progress: Progress
) -> RecommenderFit:
    """`data` is a table of interactions, or names the files of one."""
    id_columns, weight_column = settings.id_columns, settings.weight_column
    n_threads = resolve_n_jobs(settings.n_jobs)
    side_tables = check_side_table_keys({} if side_tables is None else side_tables, id_columns)
    table = _load_interactions(data, settings)
    interactions = Interactions.from_table(table, id_columns, weight_column, _SUBJECT, n_threads)
    if interactions.table.num_rows == 0:
        raise ValueError("every weight is zero" if len(table) else "the table has no rows")
    main_columns = (*id_columns, weight_column)
    other_columns = [name for name in table.column_names if name not in main_columns]
    context_columns = _select_context_columns(interactions, other_columns, settings)
    seed = draw_seed(settings.random_state)
    side_tables = load_side_tables(side_tables, settings.encoding)

    unit = interactions.median_weight
    counts = interactions.to_matrix(unit)
    weighting = Weighting.fit(counts, unit)
    problem = Problem(weighting.to_strengths(counts))
    vocabularies, context_encoder, queries = (interactions.users, interactions.items), None, None
    with renumber_cell_errors(interactions.is_kept, table):
        sides = {
            side: _encode_side_table(side_tables[ids.column], ids, problem.degrees[side], settings)
            for side, ids in enumerate(vocabularies)
            if ids.column in side_tables
        }
        side_columns = [name for side in sides.values() for name in side.encoder.field_names]
        settings.encoding.check_roles([*id_columns, *context_columns, *side_columns])
        regressions = {side: _build_regression(sides[side], vocabularies[side]) for side in sides}
        if context_columns:
            context_encoder = _fit_context_encoder(interactions, context_columns, problem, settings)
            queries = QueryTable.from_interactions(interactions, context_encoder, counts, unit)

    job = RecommenderJob(problem, regressions, queries, settings, seed, n_threads, progress)
    (hyperparameters, state, history), context, n_sweeps = _solve(job, context_encoder)

    users, items = (
        _build_tower(state, side, ids, sides.get(side), interactions.table[ids.column].type)
        for side, ids in enumerate(vocabularies)
    )
    if hyperparameters.weight_power != 1:
        weighting = Weighting.fit(counts, unit, hyperparameters.weight_power)
    model = RecommenderModel(users, items, counts, weighting, hyperparameters, context)
    unused_columns = [name for name in other_columns if name not in context_columns]
    return RecommenderFit(model, weight_column, unused_columns, n_sweeps, history)


def _load_interactions(data: Any, settings: RecommenderSettings) -> pa.Table:
    encoding = restrict_to_main_table(settings.encoding, settings.id_columns)
    if settings.weight_column:
        encoding = replace(encoding, numeric=(*encoding.numeric, settings.weight_column))
    return as_named_table(load_table(data, settings=encoding), "interactions")


def _select_context_columns(
    interactions: Interactions, other_columns: list[str], settings: RecommenderSettings
) -> list[str]:
    eligible = [name for name in other_columns if name != "score"]
    if (names := settings.context_columns) is None:
        return infer_context_columns(interactions, eligible)
    require_columns(interactions.table, names, _SUBJECT)
    if reserved := [name for name in names if name not in eligible]:
        raise ValueError(
            f"{format_names(reserved)} cannot be a context: it is an id, the weight or the score"
        )
    return names


def _encode_side_table(
    data: Any, ids: Vocabulary, degrees: np.ndarray, settings: RecommenderSettings
) -> SideTable:
    """Encode the ids' features. Role inference needs a target, and gets their log popularity."""
    key = ids.column
    declared = [name for role in ROLES for name in getattr(settings.encoding, role)]
    side_columns = [name for name in declared if name.startswith(f"{key}.")]
    encoding = replace(restrict_roles(settings.encoding, side_columns), basis="bins and line")
    table = pa.table({key: ids.ids})
    return JoinedEncoder.fit_joined(table, {key: data}, np.log(degrees), encoding, 1).sides[0]


def _build_regression(side_table: SideTable, ids: Vocabulary) -> FeatureRegression:
    side_rows, encoder = side_table.find_rows(ids.ids), side_table.encoder
    if not side_rows.any():
        raise ValueError(
            f"side table {side_table.key!r} has none of the ids in the interactions, such as "
            f"{ids.ids[0].as_py()!r}"
        )
    groups = np.repeat(np.arange(len(encoder.column_encoders)), np.diff(encoder.offsets))
    return FeatureRegression.from_features(take_features(side_table, side_rows), groups)


def _fit_context_encoder(
    interactions: Interactions, names: list[str], problem: Problem, settings: RecommenderSettings
) -> TableEncoder:
    log_popularity = np.log(problem.degrees[ITEMS])[interactions.item_indices]
    encoding = restrict_roles(settings.encoding, names)
    encoder = TableEncoder.fit(interactions.table.select(names), log_popularity, encoding, 1)
    for column_encoder in encoder.column_encoders:
        if not column_encoder.is_one_hot:
            raise ValueError(
                f"the context {column_encoder.column!r} is read as {column_encoder.describe()}, "
                "but a context must be one id, or one number or date to put in a bin"
            )
    return encoder


def _solve(
    job: RecommenderJob, context_encoder: TableEncoder | None
) -> tuple[Solution, ContextModel | None, int]:
    """Search for the hyperparameters that are unset, then sweep over all pairs.

    The last result is the number of those sweeps. In the solution, the items' Gramian is diagonal,
    and the user factors include each user's mean context.
    """
    _require_memory(job)
    if job.problem.strengths.nnz * job.max_factors < _MIN_WORK_FOR_THREADS:
        job = replace(job, n_threads=1)
    with limit_blas_threads():
        search = search_hyperparameters(job) if job.settings.search else None
        hyperparameters = search.hyperparameters if search else job.choose_defaults()
        default_sweeps = _SWEEPS_AFTER_SEARCH if search else _SWEEPS_WITHOUT_SEARCH
        n_sweeps = job.settings.max_iter or default_sweeps
        job.progress.start("Training", n_sweeps)
        problem = job.problem.temper(hyperparameters.weight_power)
        state = search.state if search else job.initialize_state(problem, hyperparameters)
        context_problem = ContextProblem(problem, job.queries) if job.queries else None
        if context_problem and not search:
            state = context_problem.add_context_factors(state, job.seed)
        for sweep in range(n_sweeps):
            if job.regressions and not search and sweep == (n_sweeps + 1) // 2:
                # Features join halfway, to tune their penalties on factors fitted without them.
                state.fit_feature_factors(job.regressions)
                hyperparameters = replace(hyperparameters, feature_trust=FEATURE_TRUSTS[0])
            (context_problem or problem).sweep(hyperparameters, state)
            job.progress.advance(1)
            job.progress.report({"sweep": sweep + 1})
        context = None
        if context_problem and context_encoder:
            frequencies = context_problem.compute_user_frequencies()
            factors = np.vstack(state.context_factors)
            state.factors[USERS] += frequencies @ factors
            unpadded = factors[:, : state.n_factors].copy()
            context = ContextModel(context_encoder, unpadded, frequencies)
        state.fit_feature_factors(job.regressions)
    return Solution(hyperparameters, state, search.history if search else []), context, n_sweeps


def _require_memory(job: RecommenderJob) -> None:
    n_ids, k = sum(job.problem.strengths.shape), job.max_factors
    n_vectors = n_ids * (4 if job.settings.search else 2)
    purpose = f"A recommender of {n_ids:,} users and items with {k} factors"
    remedy = "Lower n_factors."
    if job.queries:
        n_vectors += 3 * len(job.queries.users)
        purpose += f", for {len(job.queries.users):,} combinations of user and context,"
        remedy = "Lower n_factors, or name fewer columns as context."
    require_memory(4 * padded_width(k) * n_vectors, purpose, remedy)


def _build_tower(
    state: State, side: int, ids: Vocabulary, side_table: SideTable | None, id_type: pa.DataType
) -> Tower:
    factors = np.ascontiguousarray(state.factors[side][:, : state.n_factors])
    if not np.isfinite(factors).all():
        raise ValueError("the fit did not stay finite: raise l2, or lower confidence")
    feature_factors = None
    if side_table:
        feature_factors = state.feature_factors[side][:, : state.n_factors].copy()
    type_name = str(id_type.value_type if pa.types.is_dictionary(id_type) else id_type)
    text_type = type_name if type_name in TYPES_STORED_AS_TEXT else None
    return Tower(ids, factors, side_table, feature_factors, text_type)
