"""Encode a data frame on the executors: fit the encoder, then shuffle the rows into shards.

The driver gets only knots and value counts, and never a row.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyspark import RDD
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import to_arrow_type

from fieldwise.encoding.column_encoders import (
    ColumnEncoder,
    Vocabulary,
    choose_min_frequency,
    clear_vocabularies,
)
from fieldwise.encoding.ids import IdCounts, concat_ids
from fieldwise.encoding.roles import SAMPLE_ROWS, EncodingSettings, fit_column, may_be_numeric
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import as_contiguous, as_table
from fieldwise.solvers.sgd.rounds import ShardPiece, ShuffleKeyGenerator, hash_rows
from fieldwise.spark.frames import IS_VALIDATION, LABEL, LabelledFrame, get_column
from fieldwise.spark.transport import (
    LargeBroadcast,
    collect_in_pieces,
    map_and_shuffle,
    tag_user_errors,
)
from fieldwise.training.examples import Examples, concatenate_examples
from fieldwise.training.groups import GroupKey, GroupSampling, to_unit_interval
from fieldwise.training.holdout import choose_validation_fraction

_ROW_KEY = "(content)"
"""A column for each row's hash, and then for its shuffle key."""
_MAX_BUFFERED_IDS = 1 << 22
"""A task sends its value counts on when it holds this many ids."""
_CELLS_PER_REDUCER = 50_000_000
_MAX_SHARD_ENTRIES = 50_000_000
"""200 MB of encoded rows. Up to this size, one worker is quicker than many that must merge."""
_MIN_WORKER_ENTRIES = 10_000_000
_MIN_SHARD_ROWS = 100
_BUFFERED_ENTRIES = 8_000_000
"""Rows are buffered before they are split by shard, or the pieces would be tiny."""


# Fitting the encoder


class ValueCounts(NamedTuple):
    """The counts of some of one vocabulary's ids."""

    vocabulary: int
    """Its position among the column encoders."""
    keys: np.ndarray
    ids: pa.Array
    counts: np.ndarray
    min_frequency: int = 1
    """Rarer ids were left out."""


def fit_encoder(data: LabelledFrame, settings: EncodingSettings) -> TableEncoder:
    encoders = _choose_column_encoders(data, settings)
    vocabularies = {
        at: encoder for at, encoder in enumerate(encoders) if isinstance(encoder, Vocabulary)
    }
    by_vocabulary = defaultdict(list)
    if vocabularies:
        for value_counts in _count_values(data, vocabularies, settings.min_frequency):
            by_vocabulary[value_counts.vocabulary].append(value_counts)
    for at, pieces in by_vocabulary.items():
        id_counts = _concatenate_counts(pieces)
        min_frequency = settings.min_frequency or max(
            choose_min_frequency(id_counts.counts), *(piece.min_frequency for piece in pieces)
        )
        encoders[at] = vocabularies[at].with_counted(id_counts, min_frequency)
    return TableEncoder(encoders)


def _choose_column_encoders(data: LabelledFrame, settings: EncodingSettings) -> list[ColumnEncoder]:
    """Return the encoders of all columns, whose vocabularies are still empty."""
    roles = settings.check_roles(data.inputs)
    dtypes = {name: to_arrow_type(data.frame.schema[name].dataType) for name in data.inputs}
    settings = settings.adapt_to(pa.schema(dtypes), data.n_rows)
    sampled = [name for name, dtype in dtypes.items() if may_be_numeric(dtype, roles.get(name))]
    by_column = _fit_on_sample(data, sampled, roles, settings) if sampled else {}
    for name in dtypes.keys() - by_column.keys():
        no_cells = as_contiguous(pa.array([], dtypes[name]))
        by_column[name] = fit_column(name, no_cells, roles.get(name), np.zeros(0), settings)
    return [encoder for name in data.inputs for encoder in by_column[name]]


def _fit_on_sample(
    data: LabelledFrame, names: list[str], roles: dict[str, str], settings: EncodingSettings
) -> dict[str, list[ColumnEncoder]]:
    """Each task gets a uniform sample of some of the columns, and fits them as one machine does."""
    task, sampling_rate = data.label_encoder.task, SAMPLE_ROWS / data.n_rows
    n_tasks = min(len(names), data.frame.sparkSession.sparkContext.defaultParallelism)

    def sample(tables: Iterator[pa.Table], partition: int) -> Iterator[tuple[int, pa.Table]]:
        generator = ShuffleKeyGenerator(0, partition)
        for table in tables:
            keys = generator.draw(table[_ROW_KEY].to_numpy())
            table = table.drop_columns(_ROW_KEY).append_column(_ROW_KEY, pa.array(keys))
            table = table.filter(keys < sampling_rate)
            for reducer in range(n_tasks):
                yield reducer, table.select([*names[reducer::n_tasks], LABEL, _ROW_KEY])

    def fit(tables: Iterable[pa.Table]) -> Iterator[tuple[str, list[ColumnEncoder]]]:
        table = pa.concat_tables(tables).sort_by(_ROW_KEY)
        targets = task.to_scalar_targets(task.encode_targets(table[LABEL].to_numpy()))
        for name in table.column_names[:-2]:
            with tag_user_errors():
                cells = as_contiguous(table[name])
                encoders = fit_column(name, cells, roles.get(name), targets, settings)
            yield name, clear_vocabularies(encoders)

    columns = [get_column(data.frame, name) for name in [*names, LABEL]]
    frame = data.training.select(*columns, sql.xxhash64(*columns).alias(_ROW_KEY))
    return dict(map_and_shuffle(frame, sample, n_tasks).mapPartitions(fit).collect())


def _count_values(
    data: LabelledFrame, vocabularies: dict[int, Vocabulary], min_frequency: int | None
) -> Iterator[ValueCounts]:
    """A map-reduce: count the ids in each partition, then add up the counts by the ids' keys."""
    n_reducers = math.ceil(data.n_rows * data.row_length / _CELLS_PER_REDUCER)

    def split_by_reducer(counts: dict[int, IdCounts]) -> Iterator[tuple[int, list[ValueCounts]]]:
        messages: list[list[ValueCounts]] = [[] for _ in range(n_reducers)]
        for at, id_counts in counts.items():
            keys, ids = id_counts.index.keys(), id_counts.ids
            reducers = keys % 1_000_003 % n_reducers  # the prime spreads evenly spaced ids
            order = np.argsort(reducers, kind="stable")
            bounds = np.searchsorted(reducers[order], np.arange(1, n_reducers))
            for message, rows in zip(messages, np.split(order, bounds), strict=True):
                message.append(ValueCounts(at, keys[rows], ids.take(rows), id_counts.counts[rows]))
        return enumerate(messages)

    def count(tables: Iterator[pa.Table], _: int) -> Iterator[tuple[int, list[ValueCounts]]]:
        counts: dict[int, IdCounts] = defaultdict(IdCounts)
        for table in tables:
            for at, vocabulary in vocabularies.items():
                vocabulary.count_new(as_contiguous(table[vocabulary.column]), counts[at])
            if sum(map(len, counts.values())) > _MAX_BUFFERED_IDS:
                yield from split_by_reducer(counts)
                counts.clear()
        yield from split_by_reducer(counts)

    def add_up(messages: Iterable[list[ValueCounts]]) -> Iterator[ValueCounts]:
        totals: dict[int, IdCounts] = defaultdict(IdCounts)
        for piece in (piece for message in messages for piece in message):
            totals[piece.vocabulary].add(piece.keys, ids=piece.ids, times=piece.counts)
        for at, total in totals.items():
            threshold = min_frequency or choose_min_frequency(total.counts)
            kept = np.flatnonzero(total.counts >= threshold)
            keys, ids, counts = total.index.keys()[kept], total.ids.take(kept), total.counts[kept]
            yield ValueCounts(at, keys, ids, counts, threshold)

    columns = [get_column(data.frame, vocabulary.column) for vocabulary in vocabularies.values()]
    shuffled = map_and_shuffle(data.training.select(*columns), count, n_reducers)
    return collect_in_pieces(shuffled.mapPartitions(add_up))


def _concatenate_counts(pieces: list[ValueCounts]) -> IdCounts:
    """In the order of their keys, so that ties do not depend on which task finished first."""
    keys = np.concatenate([piece.keys for piece in pieces])
    ids = concat_ids([piece.ids for piece in pieces])
    counts = np.concatenate([piece.counts for piece in pieces])
    order, id_counts = np.argsort(keys), IdCounts()
    id_counts.add(keys[order], ids=ids.take(order), times=counts[order])
    return id_counts


# Finding groups


def find_group_key(data: LabelledFrame) -> GroupKey | None:
    """One pass counts each column's values, and one brings samples of groups to an executor."""
    inputs, task = data.inputs, data.label_encoder.task
    columns = {name: get_column(data.frame, name) for name in [*inputs, LABEL]}
    counts = (sql.approx_count_distinct(columns[name], rsd=0.1) for name in inputs)
    [sizes] = data.training.agg(*counts).collect()
    sampling = GroupSampling.plan(dict(zip(inputs, sizes, strict=True)), data.n_rows)
    is_sampled = [
        sql.xxhash64(*(columns[name] for name in names)) / 2.0**64 + 0.5 <= sampling.rate
        for names in sampling.keys
    ]
    frame = (
        data.training.where(reduce(operator.or_, is_sampled))
        .orderBy(sql.xxhash64(*columns.values()))  # or the partitions' order would matter
        .limit(len(is_sampled) * sampling.max_rows)
        .select(
            *columns.values(), *(flag.alias(f"(sample {at})") for at, flag in enumerate(is_sampled))
        )
    )

    def find(tables: Iterator[pa.Table], _: int) -> Iterator[tuple[int, GroupKey | None]]:
        if batches := list(tables):
            table = pa.concat_tables(batches)
            samples = (table.filter(flags) for flags in table.columns[len(inputs) + 1 :])
            yield (
                0,
                sampling.find_key(
                    (as_table(sample, inputs), task.encode_targets(sample[LABEL].to_numpy()))
                    for sample in samples
                ),
            )

    return next(iter(map_and_shuffle(frame, find, 1).collect()), None)


# Shuffling rows into shards


def choose_n_workers(data: LabelledFrame) -> int:
    n_entries = (data.n_rows + data.n_validation_rows) * data.row_length
    if n_entries <= _MAX_SHARD_ENTRIES:
        return 1
    n_slots = data.frame.sparkSession.sparkContext.defaultParallelism
    return max(2, min(n_slots, math.ceil(n_entries / _MIN_WORKER_ENTRIES)))


class ShardLayout(NamedTuple):
    """The numbers of the shards in each round of each kind of rows."""

    training: list[range]
    holdout: list[range]
    """Training rows that may be held out."""
    validation: list[range]
    """The rows that the user flagged."""
    holdout_fraction: float

    @classmethod
    def plan(
        cls, data: LabelledFrame, n_workers: int, n_rounds: int | None, fraction: float | None
    ) -> Self:
        """`fraction` is the holdout's, or None for the default. A lone worker gets one shard."""
        if n_workers == 1:
            return cls([range(1)], [], [range(1, 2)] * bool(data.n_validation_rows), 0)
        fraction = choose_validation_fraction(data.n_rows) if fraction is None else fraction
        # The fewer the rows, the further each moves the model, and the more often workers merge.
        n_rounds = n_rounds or int(np.clip(16_000 / math.sqrt(data.n_rows), 8, 32))
        max_shard_rows, n_shards = _MAX_SHARD_ENTRIES / data.row_length, 0

        def add_rounds(n_rows: float, shard_rows: float) -> list[range]:
            nonlocal n_shards
            first, n_new = n_shards, math.ceil(n_rows / min(shard_rows, max_shard_rows) - 1e-6)
            n_shards += n_new
            edges = np.linspace(first, n_shards, math.ceil(n_new / n_workers) + 1).astype(int)
            return [range(*span) for span in pairwise(edges.tolist())]

        n_train, n_validation = data.n_rows * (1 - fraction), data.n_validation_rows
        shard_rows = max(_MIN_SHARD_ROWS, n_train / n_workers / n_rounds)
        training = add_rounds(n_train, shard_rows)
        holdout = add_rounds(data.n_rows * fraction, shard_rows)
        shard_rows = max(_MIN_WORKER_ENTRIES / data.row_length, n_validation / n_workers)
        return cls(training, holdout, add_rounds(n_validation, shard_rows), fraction)

    @property
    def n_shards(self) -> int:
        return [*self.training, *self.holdout, *self.validation][-1].stop

    @property
    def first_validation_shard(self) -> int:
        return [*self.training, *self.holdout][-1].stop

    def keep_groups_together(self, shuffle_keys: np.ndarray, hashes: np.ndarray) -> np.ndarray:
        """Shuffle keys that put rows on the side that their groups' `hashes` decide."""
        share = self.holdout_fraction
        is_held_out = to_unit_interval(hashes) < share
        return np.where(is_held_out, 1 - share * shuffle_keys, (1 - share) * shuffle_keys)

    def assign_shards(self, shuffle_keys: np.ndarray, is_validation: bool) -> np.ndarray:
        """Return each row's shard. Ascending keys give ascending shards."""
        first_holdout, first_validation = sum(map(len, self.training)), self.first_validation_shard
        if is_validation:
            keys, shards = [0.0, 1.0], [first_validation, self.n_shards]
        else:
            keys, shards = [0, 1 - self.holdout_fraction, 1], [0, first_holdout, first_validation]
        return np.minimum(np.interp(shuffle_keys, keys, shards).astype(int), shards[-1] - 1)


def shuffle_into_shards(
    data: LabelledFrame,
    encoder: LargeBroadcast[TableEncoder],
    with_fields: bool,
    layout: ShardLayout,
    group_key: GroupKey | None,
    seed: int,
) -> RDD:
    """Encode the rows, and return an RDD with a partition of `ShardPiece`s for each shard."""
    label_encoder, buffer_rows = data.label_encoder, int(_BUFFERED_ENTRIES / data.row_length)
    inputs = data.inputs

    def encode(tables: Iterator[pa.Table]) -> Iterator[tuple[bool, Examples]]:
        for table in tables:
            flags = table[IS_VALIDATION].to_numpy()
            for is_validation in (False, True):
                if (mask := flags == is_validation).any():
                    subset = table if mask.all() else table.filter(mask)
                    rows = encoder.value.encode(encoder.value.prepare(subset), with_fields)
                    examples = Examples(rows, *label_encoder.encode(subset))
                    if group_key:
                        hashes = group_key.hash_rows(as_table(subset, inputs))
                        examples = replace(examples, group_hashes=hashes)
                    yield is_validation, examples

    def split(tables: Iterator[pa.Table], partition: int) -> Iterator[tuple[int, ShardPiece]]:
        generators = {flag: ShuffleKeyGenerator(seed, partition) for flag in (False, True)}
        for is_validation, examples in _rebatch_by_flag(encode(tables), buffer_rows):
            keys = generators[is_validation].draw(hash_rows(examples))
            if examples.group_hashes is not None:
                keys = layout.keep_groups_together(keys, examples.group_hashes)
            order = np.argsort(keys)
            examples, keys = examples.take(order), keys[order]
            shards, starts = np.unique(layout.assign_shards(keys, is_validation), return_index=True)
            for shard, (start, stop) in zip(shards, pairwise([*starts, len(keys)]), strict=True):
                yield int(shard), ShardPiece(examples.slice(start, stop), keys[start:stop])

    return map_and_shuffle(data.frame, split, layout.n_shards)


def _rebatch_by_flag(
    batches: Iterator[tuple[bool, Examples]], min_rows: int
) -> Iterator[tuple[bool, Examples]]:
    """Concatenate batches of the same flag until each holds `min_rows`, as `rebatch` does."""
    buffers: dict[bool, list[Examples]] = defaultdict(list)
    for flag, examples in batches:
        buffers[flag].append(examples)
        if sum(map(len, buffers[flag])) >= min_rows:
            yield flag, concatenate_examples(buffers.pop(flag))
    for flag, buffer in buffers.items():
        yield flag, concatenate_examples(buffer)
