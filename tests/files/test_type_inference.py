"""Inference of a CSV column's type, batch by batch."""

import pyarrow as pa
import pytest

from fieldwise.files.formats import Batch
from fieldwise.files.source import Files
from fieldwise.files.type_inference import (
    ColumnKind,
    ColumnSpec,
    ColumnType,
    convert_cells,
    list_formats,
)


def infer_type(*batches):
    column = ColumnType("x", list_formats(ColumnSpec(ColumnKind.ANY), Files("x.csv")))
    for cells in batches:
        column.narrow(Batch(pa.table({"x": cells}), str, 0, separator=","))
    return column


@pytest.mark.parametrize(
    ("first", "second", "candidates"),
    [
        (["12", "NA"], ["1.5"], ["."]),
        (["9007199254740993"], ["1.5"], []),  # as a float it would be another id
        (["9007199254740993"], ["2"], ["integer"]),
        (["2024-03-31 10:00:00"], ["2024/4/1"], ["year first"]),
        (["2024-03-31"], ["2024-02-30"], []),
    ],
)
def test_the_type_does_not_depend_on_where_batches_end(first, second, candidates):
    for batches in [(first, second), (second, first), (first + second,)]:
        assert list(infer_type(*batches).candidates) == candidates


def test_every_float_that_fits_converts():
    cells = ["1e999", "-1e-999", "+1.5", "1.", "+.5e+3", "+Infinity", "1'234.5", " 2 "]
    [cell_format] = infer_type(cells).candidates.values()
    numbers = convert_cells(pa.chunked_array([cells]), cell_format).to_pylist()
    assert numbers == [float(cell.replace("'", "")) for cell in cells]
