"""The commands that prepare data files: `convert` and `split`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fieldwise.cli import options
from fieldwise.files.source import STANDARD_STREAM, Files
from fieldwise.progress import show_progress


@options.accept_files(options.COLUMN_ENCODING)
def convert(
    files: Files,
    to: Annotated[Literal["libffm", "libsvm"], typer.Option(help="The text to write.")] = "libffm",
    output: Annotated[
        Path, options.output_option("The file to write; - is standard output.")
    ] = STANDARD_STREAM,
    target: options.Target = None,
    like: Annotated[
        list[str] | None, options.file_option("Number features as for this training file.")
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
    **params: Any,
) -> None:
    """Encode a table as libffm or libsvm text, for other tools.

    Numbers keep their value as labels; other labels count from 0 in sorted order. Convert a test
    file with --like and the training file, so that an index means the same in both.
    """
    training_files = replace(files, paths=like) if like else files
    for path in filter(None, [output, names]):
        options.check_output(path, files, training_files, may_be_stream=True)
    if names == output:
        raise ValueError("--names and --output must differ")
    from fieldwise.files.writing import open_output, write_tables
    from fieldwise.training.conversion import Converter
    from fieldwise.training.settings import Settings

    settings = Settings.from_params(params | {"n_jobs": n_jobs})
    with show_progress(options.should_show_bar(quiet)) as progress, training_files.open() as opened:
        converter = Converter(opened, training_files, target, settings, to == "libffm", progress)
        with open_output(output) as stream:
            texts = converter.convert(files, labels) if like else converter.convert_training_files()
            for text in texts:
                stream.write(text)
            if names:
                write_tables(names, [converter.list_features()])


@options.accept_files()
def split(
    files: Files,
    train: Annotated[Path, typer.Option(help="The file for the rows to train on.")],
    test: Annotated[Path, typer.Option(help="The file for the rows to test on.")],
    test_fraction: Annotated[float, typer.Option(help="The share of rows to test on.")] = 0.2,
    time: Annotated[
        str | None, options.column_option("Test on the latest rows, not on random ones.")
    ] = None,
    user: Annotated[
        str | None, options.column_option("Take the share from each user's rows.")
    ] = None,
    random_state: Annotated[int | None, typer.Option(help=options.RANDOM_STATE_HELP)] = None,
    quiet: options.Quiet = False,
) -> None:
    """Cut a table into rows to train on and rows to test on, at random or by time."""
    for output in (train, test):
        options.check_output(output, files, may_be_stream=True)
    if train.resolve() == test.resolve():
        raise ValueError("--train and --test must be different files")
    from fieldwise.files.writing import write_tables
    from fieldwise.recommend.evaluation import random_split, time_split

    with show_progress(options.should_show_bar(quiet, train, test), "Splitting"):
        if time:
            tables = time_split(files, time, test_fraction, user=user)
        else:
            tables = random_split(files, test_fraction, user=user, random_state=random_state)
        for output, table in zip((train, test), tables, strict=True):
            write_tables(output, [table])
