"""Fit the table encoder on the executors. Only bins and counted ids come to the driver."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import to_arrow_type

from fieldwise.encoding.column_encoders import (
    SAMPLE_ROWS,
    ColumnEncoder,
    EncodingSettings,
    Vocabulary,
    choose_min_frequency,
    fit_column,
    may_be_numeric,
)
from fieldwise.encoding.ids import IdCounts
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import as_contiguous
from fieldwise.solvers.rounds.slices import Dealer
from fieldwise.spark.columns import column_of
from fieldwise.spark.errors import marking_refusals
from fieldwise.spark.labelled import LABEL, Labelled
from fieldwise.spark.transport import exchanged, fetched

_CONTENT = "(content)"
_MOST_HELD_IDS = 1 << 22
"""A task sends its counts on when it holds this many ids."""
_CELLS_PER_SHARD = 50_000_000


class Counted(NamedTuple):
    """Some of the ids of one part."""

    part: int
    keys: np.ndarray
    ids: pa.Array
    counts: np.ndarray
    least_count: int = 1
    """Rarer ids were left out."""


def fitted_encoder(data: Labelled, settings: EncodingSettings) -> TableEncoder:
    parts = _planned(data, settings)
    if any(isinstance(part, Vocabulary) for part in parts):
        for index, shards in _by_part(_counted(data, parts, settings.min_frequency)).items():
            counts = _added(shards)
            least = max(shard.least_count for shard in shards)
            least = settings.min_frequency or max(least, choose_min_frequency(counts.counts))
            parts[index] = parts[index].with_counted(counts, least)  # type: ignore[attr-defined]
    return TableEncoder(parts)


def _planned(data: Labelled, settings: EncodingSettings) -> list[ColumnEncoder]:
    """Each column's parts, with no ids yet."""
    roles = settings.check_roles(data.inputs)
    kinds = {name: to_arrow_type(data.frame.schema[name].dataType) for name in data.inputs}
    sampled = [name for name, kind in kinds.items() if may_be_numeric(kind, roles.get(name))]
    plans = dict(_planned_from_sample(data, sampled, roles, settings)) if sampled else {}
    for name in kinds.keys() - plans.keys():
        cells = as_contiguous(pa.array([], kinds[name]))
        plans[name] = fit_column(name, cells, roles.get(name), np.zeros(0), settings)
    return [part for name in data.inputs for part in plans[name]]


def _planned_from_sample(
    data: Labelled, names: list[str], roles: dict[str, str], settings: EncodingSettings
) -> Iterator[tuple[str, list[ColumnEncoder]]]:
    """Each task gets an even sample of some of the columns, and plans them as one machine does."""
    task, chance = data.targets.task, SAMPLE_ROWS / data.n_rows
    n_tasks = min(len(names), data.frame.sparkSession.sparkContext.defaultParallelism)

    def sample(tables: Iterator[pa.Table], partition: int) -> Iterator[tuple[int, pa.Table]]:
        dealer = Dealer(0, partition)
        for table in tables:
            lots = dealer.lots(table[_CONTENT].to_numpy())
            table = table.drop_columns(_CONTENT).append_column(_CONTENT, pa.array(lots))
            table = table.filter(lots < chance)
            for key in range(n_tasks):
                yield key, table.select([*names[key::n_tasks], LABEL, _CONTENT])

    def plan(tables: Iterable[pa.Table]) -> Iterator[tuple[str, list[ColumnEncoder]]]:
        table = pa.concat_tables(tables).sort_by(_CONTENT)
        hints = task.to_scalar_targets(task.encode_targets(table[LABEL].to_numpy()))
        for name in table.column_names[:-2]:
            with marking_refusals():
                parts = fit_column(
                    name, as_contiguous(table[name]), roles.get(name), hints, settings
                )
            yield (
                name,
                [part.without_ids() if isinstance(part, Vocabulary) else part for part in parts],
            )

    columns = [column_of(data.frame, name) for name in [*names, LABEL]]
    frame = data.training.select(*columns, sql.xxhash64(*columns).alias(_CONTENT))
    return iter(exchanged(frame, sample, n_tasks).mapPartitions(plan).collect())


def _counted(
    data: Labelled, parts: list[ColumnEncoder], min_frequency: int | None
) -> Iterator[Counted]:
    """Ids are counted in each partition, and then in shards by their keys."""
    vocabularies = {at: part for at, part in enumerate(parts) if isinstance(part, Vocabulary)}
    n_shards = math.ceil(data.n_rows * data.row_length / _CELLS_PER_SHARD)

    def in_shards(counts: dict[int, IdCounts]) -> Iterator[tuple[int, list[Counted]]]:
        shards: list[list[Counted]] = [[] for _ in range(n_shards)]
        for at, own in counts.items():
            keys, ids = own.index.keys(), own.ids
            owners = keys % 1_000_003 % n_shards  # whole-number ids may all be multiples
            order = np.argsort(owners, kind="stable")
            bounds = np.searchsorted(owners[order], np.arange(1, n_shards))
            for shard, chosen in zip(shards, np.split(order, bounds), strict=True):
                shard.append(Counted(at, keys[chosen], ids.take(chosen), own.counts[chosen]))
        return enumerate(shards)

    def count(tables: Iterator[pa.Table], _: int) -> Iterator[tuple[int, list[Counted]]]:
        counts: dict[int, IdCounts] = defaultdict(IdCounts)
        for table in tables:
            for at, part in vocabularies.items():
                part.count_new(as_contiguous(table[part.column]), counts[at])
            if sum(map(len, counts.values())) > _MOST_HELD_IDS:
                yield from in_shards(counts)
                counts.clear()
        yield from in_shards(counts)

    def add(lists: Iterable[list[Counted]]) -> Iterator[Counted]:
        totals: dict[int, IdCounts] = defaultdict(IdCounts)
        for piece in (piece for pieces in lists for piece in pieces):
            totals[piece.part].add(piece.keys, ids=piece.ids, times=piece.counts)
        for at, own in totals.items():
            least = min_frequency or choose_min_frequency(own.counts)
            kept = np.flatnonzero(own.counts >= least)
            yield Counted(at, own.index.keys()[kept], own.ids.take(kept), own.counts[kept], least)

    frame = data.training.select(
        *(column_of(data.frame, part.column) for part in vocabularies.values())
    )
    return fetched(exchanged(frame, count, n_shards).mapPartitions(add))


def _by_part(pieces: Iterable[Counted]) -> dict[int, list[Counted]]:
    groups = defaultdict(list)
    for piece in pieces:
        groups[piece.part].append(piece)
    return groups


def _added(shards: list[Counted]) -> IdCounts:
    """In the order of their keys, so that ties do not depend on which task finished first."""
    kind = pa.int64() if all(one.ids.type == pa.int64() for one in shards) else pa.large_string()
    ids = pa.concat_arrays([shard.ids.cast(kind) for shard in shards])
    keys, times = (
        np.concatenate(arrays)
        for arrays in zip(*((one.keys, one.counts) for one in shards), strict=True)
    )
    order, counts = np.argsort(keys), IdCounts()
    counts.add(keys[order], ids=ids.take(order), times=times[order])
    return counts
