"""Who gets the credit for a feature: the input column that it came from, or its field."""

from typing import NamedTuple

import numpy as np

from fieldwise.encoding.imported_encoder import ImportedEncoder
from fieldwise.encoding.joined_encoder import JoinedEncoder
from fieldwise.encoding.sparse_encoder import SparseEncoder
from fieldwise.encoding.sparse_rows import MAX_INDEX
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.explaining.census import slot_fields, slot_shape
from fieldwise.model.model import Model


class Players(NamedTuple):
    names: list[str]
    owners: np.ndarray
    """int32 (features, slots per feature): positions in `names`."""


def default_grouping(model: Model) -> str:
    """A libffm file's fields are the columns of the table that it was made from."""
    has_fields = isinstance(model.encoder, SparseEncoder) and model.encoder.has_fields
    return "field" if has_fields or slot_shape(model)[1] > 1 else "column"


def players_of(model: Model, by: str) -> Players:
    encoder, shape = model.encoder, slot_shape(model)
    if by == "field":
        names, owners = encoder.field_names, slot_fields(model)
    elif by != "column":
        raise ValueError(f"by must be 'column' or 'field', not {by!r}")
    elif isinstance(encoder, TableEncoder):
        names, owners = encoder.inputs.field_names, source_columns(encoder)[encoder.fields]
    elif isinstance(encoder, ImportedEncoder):
        indices, owners = np.unique(encoder.keys & MAX_INDEX, return_inverse=True)
        names, owners = [f"x{index}" for index in indices.tolist()], np.repeat(owners, shape[1])
    else:
        names, owners = encoder.names(), np.arange(encoder.n_features)
    return Players(names, owners.astype(np.int32).reshape(shape))


def source_columns(encoder: TableEncoder) -> np.ndarray:
    """For each field, its input column: a side table's fields go to the column that it joins."""
    sides = encoder.sides if isinstance(encoder, JoinedEncoder) else []
    keys = {name: side.key for side in sides for name in side.encoder.field_names}
    positions = {name: position for position, name in enumerate(encoder.inputs.field_names)}
    return np.array([positions[keys.get(name, name)] for name in encoder.field_names], np.int32)
