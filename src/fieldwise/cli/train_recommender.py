"""`fieldwise train-recommender`."""

from typing import Annotated, Any

import typer

from fieldwise.cli import options
from fieldwise.cli.describing import print_model
from fieldwise.cli.outputs import check_output
from fieldwise.files.source import Files

_training = options.in_panel("Training")


def _column(help: str) -> Any:
    return typer.Option(help=help, metavar="COLUMN")


@options.reads_files
def train_recommender(
    files: Files,
    output: options.ModelOutput,
    user: Annotated[str, _column("The users' ids.")] = "user",
    item: Annotated[str, _column("The items' ids.")] = "item",
    weight: Annotated[str | None, _column("Counts or weights, such as plays.")] = None,
    context: Annotated[
        list[str] | None,
        _column("Describes the occasion. By default, text that recurs does; '' means none."),
    ] = None,
    side_table: options.KeptSideTables = None,
    n_jobs: options.Threads = None,
    as_json: options.AsJson = False,
    quiet: options.Quiet = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Print each trial if there is no terminal.")
    ] = False,
    n_factors: Annotated[int | None, _training("The length of a factor vector.")] = None,
    max_iter: Annotated[int | None, _training("Sweeps over all pairs, after the search.")] = None,
    confidence: Annotated[float | None, _training("How much more a taken pair counts.")] = None,
    l2: Annotated[float | None, _training("The penalty of a typical id.")] = None,
    l2_power: Annotated[
        float | None, _training("How the penalty grows with an id's pairs.")
    ] = None,
    search: Annotated[bool | None, _training("Whether to try settings on held-out pairs.")] = None,
    validation_fraction: Annotated[float | None, _training("The share of pairs held out.")] = None,
    random_state: Annotated[int | None, _training("A seed, so that a run repeats.")] = None,
    categorical: options.Categorical = None,
    numeric: options.Numeric = None,
    continuous: options.Continuous = None,
    lists: options.Lists = None,
) -> None:
    """Train a recommender on rows that say who took what, and save it.

    For example: fieldwise train-recommender plays.csv --item song --output songs.fm
    """
    given = {name: value for name, value in locals().items() if value is not None}
    files, sides = options.with_side_files(files, side_table)
    check_output(output, options.paths_of(files, *sides.values()))
    from fieldwise.estimators.recommender import FMRecommender

    recommender = FMRecommender()
    given |= {"context": list(filter(None, context)) if context else "auto"}
    given |= {"verbose": verbose or options.shows_bar(quiet)}
    recommender.set_params(
        **{name: given[name] for name in given.keys() & recommender.get_params()}
    )
    recommender.fit(files, side_tables=sides).set_params(verbose=False).save(output)
    print_model(recommender, output, as_json)
