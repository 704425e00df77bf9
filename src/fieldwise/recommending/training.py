"""From a table of interactions and side tables to a `Ranker`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import ROLES, EncodingSettings, Vocabulary
from fieldwise.encoding.side_tables import JoinedEncoder, SideTable
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import as_contiguous
from fieldwise.ranking.columns import distinct_rows
from fieldwise.ranking.pairs import owners, pair_matrix, values_at
from fieldwise.recommending.context import Context
from fieldwise.recommending.interactions import Interactions, Weighting
from fieldwise.recommending.ranker import Ranker
from fieldwise.recommending.tower import NUMBERS_AS_TEXT, Tower, side_rows
from fieldwise.solvers.implicit.contexts import Situations
from fieldwise.solvers.implicit.features import Regression
from fieldwise.solvers.implicit.fitting import Job, Solution, fit
from fieldwise.solvers.implicit.problem import Problem


def trained(
    data: Interactions,
    context: list[str],
    side_tables: Mapping[str, Any],
    settings: EncodingSettings,
    job_on: Callable[..., Job],
) -> tuple[Ranker, Solution]:
    """`job_on` takes a job's first three members."""
    unit = 1.0 if data.weights is None else float(np.quantile(data.weights, 0.5, method="lower"))
    taken = data.pairs(unit)
    weighting = Weighting.over(taken, unit)
    problem, vocabularies = Problem(weighting.strengths(taken)), (data.users, data.items)
    sides = {
        number: _side(ids, problem.counts[number], side_tables[ids.column], settings)
        for number, ids in enumerate(vocabularies)
        if ids.column in side_tables
    }
    side_names = [name for side in sides.values() for name in side.encoder.field_names]
    settings.declared_roles([*(ids.column for ids in vocabularies), *context, *side_names])
    regressions = {
        number: _regression(side, vocabularies[number]) for number, side in sides.items()
    }
    encoder = _context_encoder(data, problem, context, settings) if context else None
    solution = fit(
        job_on(problem, regressions, encoder and _situations(data, taken, unit, encoder))
    )
    users, items = (
        Tower(
            ids,
            solution.vectors[number],
            sides.get(number),
            solution.coefficients.get(number),
            _id_type(data.table[ids.column]),
        )
        for number, ids in enumerate(vocabularies)
    )
    if (power := solution.settings.weight_power) != 1:
        weighting = Weighting.over(taken, unit, power)
    fitted_context = Context(encoder, *solution.contexts) if encoder else None
    return Ranker(users, items, taken, weighting, solution.settings, fitted_context), solution


def _id_type(cells: pa.ChunkedArray) -> str | None:
    name = str(cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type)
    return name if name in NUMBERS_AS_TEXT else None


def _roles_where(settings: EncodingSettings, holds: Callable[[str], bool]) -> EncodingSettings:
    roles: Any = {role: tuple(filter(holds, getattr(settings, role))) for role in ROLES}
    return replace(settings, **roles)


def _side(ids: Vocabulary, counts: np.ndarray, data: Any, settings: EncodingSettings) -> SideTable:
    """Whether numbers are quantities is guessed from how they go with the ids' popularity."""
    key = ids.column
    own = replace(
        _roles_where(settings, lambda name: name.startswith(f"{key}.")), with_real_values=True
    )
    return JoinedEncoder.fit_joined(
        pa.table({key: ids.ids}), {key: data}, np.log(counts), own, 1
    ).sides[0]


def _regression(side: SideTable, ids: Vocabulary) -> Regression:
    numbers = side.find_rows(ids.ids)
    if not numbers.any():
        raise ValueError(
            f"side table {side.key!r} has none of the ids in the interactions, such as "
            f"{ids.ids[0].as_py()!r}"
        )
    parts = np.repeat(np.arange(len(side.encoder.column_encoders)), np.diff(side.encoder.offsets))
    return Regression.on(side_rows(side, numbers), parts)


def _context_encoder(
    data: Interactions, problem: Problem, names: list[str], settings: EncodingSettings
) -> TableEncoder:
    hints, own = (
        np.log(problem.counts[1])[data.item_places],
        _roles_where(settings, names.__contains__),
    )
    encoder = TableEncoder.fit(data.table.select(names), hints, own, 1)
    for part in encoder.column_encoders:
        if not part.is_one_hot:
            raise ValueError(
                f"the context {part.column!r} is read as {part.describe()}, but a context must be "
                "one id, or one number or date to put in a bin"
            )
    return encoder


def _situations(
    data: Interactions, taken: sparse.csr_array, unit: float, encoder: TableEncoder
) -> Situations:
    codes = [
        part.encode(as_contiguous(data.table[part.column])).codes
        for part in encoder.column_encoders
    ]
    numbers, firsts = distinct_rows([data.user_places, *codes])
    codes = [column[firsts] for column in (data.user_places, *codes)]
    shares = pair_matrix(
        numbers, data.item_places, (len(firsts), taken.shape[1]), data.counts(unit)
    )
    shares.data /= values_at(taken, codes[0][owners(shares)], shares.indices)
    return Situations(codes, [taken.shape[0], *np.diff(encoder.offsets).tolist()], shares)
