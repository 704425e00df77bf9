"""Arguments and options that several commands share: their declarations, parsing and checks."""

import functools
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fieldwise.atomic import check_output_path
from fieldwise.files.source import STANDARD_STREAM, Files

type Command = Callable[..., None]
type OptionGroup = dict[str, Any]
"""The annotation of each option, by its parameter's name. All are unset by default."""

RANDOM_STATE_HELP = "A seed, so that a run repeats."


def in_panel(panel: str) -> Callable[..., Any]:
    """Return a factory of options whose help is under the heading `panel`."""

    def make_option(help: str, *names: str, **settings: Any) -> Any:
        return typer.Option(
            *names, help=help, rich_help_panel=panel, show_default=False, **settings
        )

    return make_option


_columns, _reading = in_panel("Columns"), in_panel("Reading")


def column_option(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar="COLUMN")


def file_option(help: str) -> Any:
    return typer.Option(help=help, metavar="FILE")


def output_option(help: str) -> Any:
    return typer.Option("--output", "-o", help=help)


def _column_list(help: str) -> Any:
    return Annotated[list[str] | None, _columns(help, metavar="COLUMN")]


def _side_tables(effect: str) -> Any:
    help = f"A table that describes the ids of a column. {effect} Repeat for more columns."
    return typer.Option(help=help, metavar="COLUMN=FILE")


ModelPath = Annotated[Path, typer.Argument(help="A model file.", metavar="MODEL")]
ModelOutput = Annotated[Path, output_option("The model file to write.")]
TableOutput = Annotated[Path, output_option("A .csv, .tsv or .parquet file; - is standard output.")]
Keep = Annotated[list[str] | None, column_option("Copy this column to the output.")]
Target = Annotated[
    str | None, column_option("The column to predict, in a table.", "--target", "-t")
]
Weight = Annotated[str | None, column_option("The column that says how much a row counts.")]
KeptSideTables = Annotated[list[str] | None, _side_tables("The model keeps it.")]
SideTables = Annotated[
    list[str] | None,
    _side_tables("It replaces a classifier's or a regressor's own, and adds to a recommender's."),
]
Threads = Annotated[int | None, typer.Option(help="Threads; by default, all cores.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]

COLUMN_ROLES: OptionGroup = {
    "categorical": _column_list("Read as ids. Repeat for more columns."),
    "numeric": _column_list("Read as quantities, and not as ids."),
    "continuous": _column_list("Read as one real value."),
    "lists": _column_list("Read as lists of ids, such as Action|Comedy."),
}
COLUMN_ENCODING: OptionGroup = COLUMN_ROLES | {
    "min_frequency": Annotated[
        int | None, _columns("Ids in fewer rows get no weights of their own.")
    ],
    "hash_size": Annotated[int | None, _columns("Hash each column's ids into this many features.")],
}
_PATHS = Annotated[
    list[str],
    typer.Argument(
        help="CSV, TSV, Parquet, libsvm or libffm: files, globs or folders, compressed or not, "
        "or - for standard input.",
        metavar="FILE...",
    ),
]
_READING: OptionGroup = {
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
    "ignore": _column_list("Leave out."),
    "allow_repeats": Annotated[
        bool | None, _reading("Count a libsvm line's repeated index twice.", "--allow-repeats")
    ],
    "memory": Annotated[
        str | None,
        _reading("The most for rows, such as 2GB; the rest goes to disk.", metavar="SIZE"),
    ],
}


def accept_files(group: OptionGroup | None = None) -> Callable[[Command], Command]:
    """Give a command paths and the options of `Files`, which it receives together as `files`.

    It also gets the options in `group`: its `**params` receive those that the user sets.
    """
    group = group or {}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(files: list[str], **arguments: Any) -> None:
            reading, params = _pop_options(arguments, _READING), _pop_options(arguments, group)
            if reading.get("separator") == r"\t":
                reading["separator"] = "\t"
            command(files=Files(files or [], **reading), **arguments, **params)

        parameters = dict(signature(command).parameters)
        parameters.pop("params", None)
        parameters["files"] = parameters["files"].replace(annotation=_PATHS)
        for name, kind in (group | _READING).items():
            parameters[name] = Parameter(
                name, Parameter.KEYWORD_ONLY, default=None, annotation=kind
            )
        # Typer reads a command's options from its signature and its annotations.
        run.__signature__ = Signature(list(parameters.values()))  # type: ignore[attr-defined]
        run.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
        return run

    return decorate


def _pop_options(arguments: dict[str, Any], group: OptionGroup) -> dict[str, Any]:
    return drop_unset(**{name: arguments.pop(name) for name in group})


def drop_unset(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def refuse(subject: str, **options: Any) -> None:
    """Raise `ValueError` if any of the `options` is set, since it does nothing for `subject`."""
    if names := [name for name, value in options.items() if value]:
        raise ValueError(f"--{min(names).replace('_', '-')} does not apply to {subject}")


def parse_side_tables(files: Files, pairs: list[str] | None) -> tuple[Files, dict[str, Files]]:
    """Return the main files and each `--side-table`'s, which gets any `--ignore KEY.NAME`."""
    ignored, side_files = list(files.ignore), {}
    for pair in pairs or []:
        key, _, path = pair.partition("=")
        if not (key and path):
            raise ValueError(f"--side-table must be like user=users.csv, not {pair!r}")
        if key in side_files:
            raise ValueError(f"--side-table names {key!r} twice; a glob gives it several files")
        prefix = f"{key}."
        side_ignored = [name.removeprefix(prefix) for name in ignored if name.startswith(prefix)]
        ignored = [name for name in ignored if not name.startswith(prefix)]
        side_files[key] = replace(files, paths=path, format=None, header=None, ignore=side_ignored)
    return replace(files, ignore=ignored), side_files


def with_dialect(files: Files, path: str | None) -> Files | None:
    """Return another table, to be read with the separator, quotes and so on of `files`."""
    return replace(files, paths=path, format=None, header=None, ignore=()) if path else None


def should_show_bar(quiet: bool, *outputs: Path) -> bool:
    """Whether to draw a progress bar: only on a terminal, and not over the rows of `outputs`."""
    prints_rows = STANDARD_STREAM in outputs and sys.stdout.isatty()
    return sys.stderr.isatty() and not (quiet or prints_rows)


def check_output(output: Path, *inputs: Files | Path | None, may_be_stream: bool = False) -> None:
    """Fail before any work if data files are missing, or `output` is unwritable or an input."""
    paths = [path for source in inputs if source for path in _list_paths(source)]
    if output == STANDARD_STREAM:
        if not may_be_stream:
            raise ValueError("a model cannot go to standard output: give --output a file's name")
        return
    target = check_output_path(output)
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise type(error)(f"cannot write {output}: {error.strerror}") from None
    if target.exists() and any(_is_same_file(target, path) for path in paths):
        raise ValueError(f"cannot write {output}: it is an input of this command")


def _list_paths(source: Files | Path) -> list[Path]:
    return source.expand_paths() if isinstance(source, Files) else [source]


def _is_same_file(output: Path, source: Path) -> bool:
    if source == STANDARD_STREAM:  # which may be redirected from a file
        return os.path.samestat(output.stat(), os.fstat(sys.stdin.fileno()))
    return source.exists() and output.samefile(source)
