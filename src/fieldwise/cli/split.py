"""`fieldwise split`."""

from pathlib import Path
from typing import Annotated

import typer

from fieldwise.cli import options
from fieldwise.cli.outputs import check_output
from fieldwise.files.source import Files
from fieldwise.progress import show_progress


@options.reads_files
def split(
    files: Files,
    train: Annotated[Path, typer.Option(help="The file for the rows to train on.")],
    test: Annotated[Path, typer.Option(help="The file for the rows to test on.")],
    test_fraction: Annotated[float, typer.Option(help="The share of rows to test on.")] = 0.2,
    time: Annotated[
        str | None,
        typer.Option(help="Test on the latest rows, not on random ones.", metavar="COLUMN"),
    ] = None,
    user: Annotated[
        str | None, typer.Option(help="Take the share from each user's rows.", metavar="COLUMN")
    ] = None,
    random_state: Annotated[int | None, typer.Option(help="A seed, so that a run repeats.")] = None,
    quiet: options.Quiet = False,
) -> None:
    """Cut a table into rows to train on and rows to test on, at random or by time."""
    for output in (train, test):
        check_output(output, files.expand_paths(), may_be_stream=True)
    if train.resolve() == test.resolve():
        raise ValueError("--train and --test must be different files")
    from fieldwise.files.writing import write_tables
    from fieldwise.recommend.evaluation import random_split, time_split

    with show_progress(options.shows_bar(quiet, train, test), "Splitting"):
        if time:
            parts = time_split(files, time, test_fraction, user=user)
        else:
            parts = random_split(files, test_fraction, user=user, random_state=random_state)
        for output, part in zip((train, test), parts, strict=True):
            write_tables(output, [part])
