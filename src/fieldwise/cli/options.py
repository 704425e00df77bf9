"""Arguments and options that several commands take."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fieldwise.files.source import STANDARD_STREAM, Files


def in_panel(panel: str) -> Callable[..., Any]:
    """A maker of options whose help is under the heading `panel`."""

    def make(help: str, *names: str, **settings: Any) -> Any:
        return typer.Option(
            *names, help=help, rich_help_panel=panel, show_default=False, **settings
        )

    return make


def column_list(help: str) -> Any:
    return in_panel("Columns")(help, metavar="COLUMN")


def _side_tables(effect: str) -> Any:
    help = f"A table that describes the ids of a column. {effect} Repeat for more columns."
    return typer.Option(help=help, metavar="COLUMN=FILE")


ModelPath = Annotated[Path, typer.Argument(help="A model file.", metavar="MODEL")]
ModelOutput = Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")]
TableOutput = Annotated[
    Path,
    typer.Option("--output", "-o", help="A .csv, .tsv or .parquet file; - is standard output."),
]
Keep = Annotated[
    list[str] | None, typer.Option(help="Copy this column to the output.", metavar="COLUMN")
]
Target = Annotated[
    str | None,
    typer.Option("--target", "-t", help="The column to predict, in a table.", metavar="COLUMN"),
]
Weight = Annotated[
    str | None, typer.Option(help="The column that says how much a row counts.", metavar="COLUMN")
]
KeptSideTables = Annotated[list[str] | None, _side_tables("The model keeps it.")]
SideTables = Annotated[
    list[str] | None,
    _side_tables("It replaces a classifier's or a regressor's own, and adds to a recommender's."),
]
Threads = Annotated[int | None, typer.Option(help="Threads; by default, all cores.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
Categorical = Annotated[list[str] | None, column_list("Read as ids. Repeat for more columns.")]
Numeric = Annotated[list[str] | None, column_list("Read as numbers in bins.")]
Continuous = Annotated[list[str] | None, column_list("Read as one real value.")]
Lists = Annotated[list[str] | None, column_list("Read as lists of ids, such as Action|Comedy.")]
MinFrequency = Annotated[
    int | None, in_panel("Columns")("Ids in fewer rows get no weights of their own.")
]
HashSize = Annotated[
    int | None, in_panel("Columns")("Hash each column's ids into this many features.")
]

_reading = in_panel("Reading")
_PATHS = Annotated[
    list[str],
    typer.Argument(
        help="CSV, TSV, Parquet, libsvm or libffm: files, globs or folders, compressed or not, "
        "or - for standard input.",
        metavar="FILE...",
    ),
]
_READING_OPTIONS = {
    "format": Annotated[
        Literal["csv", "parquet", "libsvm", "libffm"] | None,
        _reading("csv, parquet, libsvm or libffm.", metavar="NAME"),
    ],
    "separator": Annotated[str | None, _reading(r"Between CSV cells, such as ';' or '\t'.")],
    "quote": Annotated[str | None, _reading("Around CSV cells; '' if none are quoted.")],
    "header": Annotated[
        bool | None, _reading("Without one, columns are column0, column1 and so on.")
    ],
    "decimal": Annotated[str | None, _reading("'.' or ',', where numbers are ambiguous.")],
    "date_format": Annotated[str | None, _reading("Such as %d/%m/%Y.")],
    "encoding": Annotated[str | None, _reading("Such as cp1252; by default UTF-8.")],
    "ignore": Annotated[list[str] | None, column_list("Leave out.")],
    "allow_repeats": Annotated[
        bool | None, _reading("Count a libsvm line's repeated index twice.", "--allow-repeats")
    ],
    "memory": Annotated[
        str | None,
        _reading("The most for rows, such as 2GB; the rest goes to disk.", metavar="SIZE"),
    ],
}


def reads_files(command: Callable[..., None]) -> Callable[..., None]:
    """Put paths and the options of `Files` in the place of the command's parameter `files`."""

    @functools.wraps(command)
    def run(files: list[str], **arguments: Any) -> None:
        options = {name: arguments.pop(name) for name in _READING_OPTIONS}
        if options["separator"] == r"\t":
            options["separator"] = "\t"
        given = {name: value for name, value in options.items() if value is not None}
        command(files=Files(files or [], **given), **arguments)

    own = inspect.signature(command).parameters.values()
    parameters = [one.replace(annotation=_PATHS) if one.name == "files" else one for one in own]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in _READING_OPTIONS.items()
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def with_side_files(files: Files, pairs: list[str] | None) -> tuple[Files, dict[str, Files]]:
    """The main files and each side table's, which share the options on how text is written."""
    ignored, sides = list(files.ignore), {}
    for pair in pairs or []:
        key, _, path = pair.partition("=")
        if not (key and path):
            raise ValueError(f"--side-table must be like user=users.csv, not {pair!r}")
        if key in sides:
            raise ValueError(f"--side-table names {key!r} twice; a glob gives it several files")
        own = [name.removeprefix(f"{key}.") for name in ignored if name.startswith(f"{key}.")]
        ignored = [name for name in ignored if not name.startswith(f"{key}.")]
        sides[key] = replace(files, paths=path, format=None, header=None, ignore=own)
    return replace(files, ignore=ignored), sides


def other_file(files: Files, path: str | None) -> Files | None:
    """A further table, whose text is written as that of `files` is."""
    return replace(files, paths=path, format=None, header=None, ignore=()) if path else None


def paths_of(*all_files: Files | None) -> list[Path]:
    return [path for files in all_files if files for path in files.expand_paths()]


def kept_columns(keep: list[str] | None) -> list[str]:
    return list(dict.fromkeys(keep or []))


def shows_bar(quiet: bool, *outputs: Path) -> bool:
    """Only on a terminal, and not where it would be drawn over the rows of `outputs`."""
    prints_rows = STANDARD_STREAM in outputs and sys.stdout.isatty()
    return sys.stderr.isatty() and not (quiet or prints_rows)


def refuse(subject: str, **given: Any) -> None:
    """Stop at an option that is set, and that would do nothing for `subject`."""
    for name in sorted(filter(given.get, given)):
        raise ValueError(f"--{name.replace('_', '-')} does not apply to {subject}")
