"""`fieldwise convert`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from fieldwise.cli import options
from fieldwise.cli.outputs import check_output
from fieldwise.files.source import STANDARD_STREAM, Files
from fieldwise.progress import show_progress


@options.reads_files
def convert(
    files: Files,
    to: Annotated[Literal["libffm", "libsvm"], typer.Option(help="The text to write.")] = "libffm",
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The file to write; - is standard output.")
    ] = STANDARD_STREAM,
    target: options.Target = None,
    like: Annotated[
        list[str] | None,
        typer.Option(help="Number features as for this training file.", metavar="FILE"),
    ] = None,
    labels: Annotated[
        bool,
        typer.Option(help="Whether the file has the target, with --like; if not, 0 is written."),
    ] = True,
    names: Annotated[
        Path | None, typer.Option(help="Also write a table of what each index stands for.")
    ] = None,
    n_jobs: options.Threads = None,
    quiet: options.Quiet = False,
    categorical: options.Categorical = None,
    numeric: options.Numeric = None,
    continuous: options.Continuous = None,
    lists: options.Lists = None,
    min_frequency: options.MinFrequency = None,
    hash_size: options.HashSize = None,
) -> None:
    """Encode a table as libffm or libsvm text, for other tools.

    Numbers keep their value as labels; other labels count from 0 in sorted order. Convert a test
    file with --like and the training file, so that an index means the same in both.
    """
    given = locals().copy()
    training = replace(files, paths=like) if like else files
    for path in filter(None, [output, names]):
        check_output(path, [*files.expand_paths(), *training.expand_paths()], may_be_stream=True)
    if names == output:
        raise ValueError("--names and --output must differ")
    from fieldwise.files.writing import open_output, write_tables
    from fieldwise.training.conversion import Converter
    from fieldwise.training.settings import Settings

    with show_progress(options.shows_bar(quiet)) as progress, training.open() as found:
        conversion = Converter(
            found, training, target, Settings.from_params(given), to == "libffm", progress
        )
        with open_output(output) as stream:
            for text in (
                conversion.convert(files, labels) if like else conversion.convert_training_files()
            ):
                stream.write(text)
            if names:
                write_tables(names, [conversion.list_features()])
