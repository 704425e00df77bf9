import pyarrow as pa
import pytest

from fieldwise.files.formats import Batch
from fieldwise.files.source import Files
from fieldwise.files.type_inference import ColumnType, converted, spellings


def narrowed(*batches):
    column = ColumnType("x", spellings(Files("x.csv"), "anything", is_certain=False))
    for cells in batches:
        column.narrow(Batch(pa.table({"x": cells}), str, 0, separator=","))
    return column


@pytest.mark.parametrize(
    ("first", "second", "left"),
    [
        (["12", "NA"], ["1.5"], ["."]),
        (["9007199254740993"], ["1.5"], []),  # as a real it would be another id
        (["9007199254740993"], ["2"], ["integer"]),
        (["2024-03-31 10:00:00"], ["2024/4/1"], ["year first"]),
        (["2024-03-31"], ["2024-02-30"], []),
    ],
)
def test_the_type_does_not_depend_on_where_batches_end(first, second, left):
    for batches in [(first, second), (second, first), (first + second,)]:
        assert list(narrowed(*batches).open) == left


def test_every_real_that_fits_converts():
    cells = ["1e999", "-1e-999", "+1.5", "1.", "+.5e+3", "+Infinity", "1'234.5", " 2 "]
    [spelling] = narrowed(cells).open.values()
    numbers = converted(pa.chunked_array([cells]), spelling).to_pylist()
    assert numbers == [float(cell.replace("'", "")) for cell in cells]
