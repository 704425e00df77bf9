"""Take raw columns from a Spark data frame."""

from pyspark.sql import Column, DataFrame, functions, types

from fieldwise.encoding.tables import format_names

_CELL_TYPES = (
    types.NumericType,
    types.StringType,
    types.CharType,
    types.VarcharType,
    types.BooleanType,
    types.BinaryType,
    types.DateType,
    types.TimestampType,
    types.TimestampNTZType,
    types.DayTimeIntervalType,
    types.NullType,
)


def field_of(frame: DataFrame, name: str) -> types.StructField:
    """As in Spark, another letter case will do."""
    fields = frame.schema.fields
    found = [field for field in fields if field.name == name]
    found = found or [field for field in fields if field.name.lower() == name.lower()]
    if len(found) != 1:
        problem = "more than one column" if found else "no column"
        raise ValueError(
            f"the data frame has {problem} {name!r}; it has {format_names(frame.columns)}"
        )
    return found[0]


def column_of(frame: DataFrame, name: str) -> Column:
    """Dots and backticks in the name stay text."""
    return functions.col("`" + field_of(frame, name).name.replace("`", "``") + "`")


def raw_column(frame: DataFrame, name: str) -> Column:
    """A column for the table encoder."""
    kind, column = field_of(frame, name).dataType, column_of(frame, name)
    if not isinstance(kind.elementType if isinstance(kind, types.ArrayType) else kind, _CELL_TYPES):
        raise TypeError(
            f"column {name!r} has the type {kind.simpleString()}: give fieldwise raw ids, numbers, "
            "dates and arrays of ids, or leave the column out of inputCols"
        )
    if isinstance(kind, types.TimestampType):
        # As the session shows it, which is also how `toPandas` and a CSV file give it.
        column = column.cast("timestamp_ntz")
    return column.alias(name)
