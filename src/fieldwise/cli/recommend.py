"""`fieldwise recommend`, and what `fieldwise evaluate` does with a recommender."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fieldwise.cli import options
from fieldwise.cli.outputs import check_output
from fieldwise.files.source import STANDARD_STREAM, Files

if TYPE_CHECKING:
    from fieldwise.recommending.requests import Request

_recommender = options.in_panel("For a recommender")
_predictor = options.in_panel("For a classifier or a regressor")
Length = Annotated[int, _recommender("The length of the lists.", "-k", "--top", min=1)]
ExcludeSeen = Annotated[bool, _recommender("Whether to leave out what a user has taken.")]
KnownOnly = Annotated[
    bool, _recommender("Count only users and items that were trained on.", "--known-only")
]
ByContext = Annotated[bool, _recommender("Make a list for each user and context.", "--by-context")]


@options.reads_files
def recommend(
    model: options.ModelPath,
    files: Files = None,  # type: ignore[assignment]
    n: Annotated[int, typer.Option("-n", "--top", help="Items for each user.", min=1)] = 10,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A .csv, .tsv or .parquet file; - is standard output."),
    ] = STANDARD_STREAM,
    candidates: Annotated[
        str | None, typer.Option(help="A table of the items to choose from.", metavar="FILE")
    ] = None,
    context: Annotated[
        list[str] | None, typer.Option(help="A value for all users.", metavar="COLUMN=VALUE")
    ] = None,
    side_table: options.SideTables = None,
    n_jobs: options.Threads = None,
    user: Annotated[
        list[str] | None, _recommender("A user, instead of files.", metavar="ID")
    ] = None,
    similar_to: Annotated[
        list[str] | None, _recommender("List the items most like this one instead.", metavar="ID")
    ] = None,
    interactions: Annotated[
        str | None, _recommender("Fresh interactions, to use with no refit.", metavar="FILE")
    ] = None,
    exclude_seen: ExcludeSeen = True,
    exclude: Annotated[
        str | None, _predictor("Pairs to leave out, by the tables' first columns.", metavar="FILE")
    ] = None,
    label: Annotated[str | None, _predictor("The class to rank by.")] = None,
) -> None:
    """List the best items for each user in the files; without files, for all of a recommender's.

    A classifier or a regressor needs each of its columns in the files, --candidates or --context.
    """
    files, sides = options.with_side_files(files, side_table)
    users = files if files.paths else None
    offered, fresh, banned = (
        replace(files, paths=path, format=None, header=None, ignore=()) if path else None
        for path in (candidates, interactions, exclude)
    )
    inputs = options.paths_of(users, offered, fresh, banned, *sides.values())
    check_output(output, [model, *inputs], may_be_stream=True)
    import pyarrow as pa

    from fieldwise.cli.models import stored_model
    from fieldwise.estimators.stored import RecommenderFileError
    from fieldwise.files.writing import write_tables
    from fieldwise.kernels.threads import thread_count
    from fieldwise.ranking.predicted import top_columns

    values = _assignments(context)
    try:
        fitted, task = stored_model(model, sides)
    except RecommenderFileError:
        _refuse("a recommender", exclude=exclude, label=label)
        request = _request(model, sides, n_jobs)
        if similar_to:
            _refuse("--similar-to", files=users, user=user, context=context, interactions=fresh)
            columns = request.neighbours(similar_to, n, offered)
        else:
            _refuse("users from files", user=user and users)
            columns = request.lists(users or user, n, offered, exclude_seen, values, fresh)
    else:
        _refuse("a classifier or a regressor", user=user, similar_to=similar_to, interactions=fresh)
        if users is None or offered is None:
            raise ValueError("a classifier or a regressor needs a file of users, and --candidates")
        known = {str(one): one for one in (() if task.classes is None else task.classes.tolist())}
        chosen = known.get(str(label), label)
        columns = top_columns(
            fitted, task.classes, users, offered, n, banned, values, chosen, thread_count(n_jobs)
        )
    table = pa.table(columns)
    write_tables(
        output, [table[start : start + _ROWS] for start in range(0, len(table) + 1, _ROWS)]
    )


_ROWS = 1 << 18


def _assignments(pairs: list[str] | None) -> dict[str, str]:
    parts = [pair.partition("=") for pair in pairs or []]
    for name, sign, _ in parts:
        if not (name and sign):
            raise ValueError(f"--context must be like daytime=morning, not {name!r}")
    return {name: value for name, _, value in parts}


def _refuse(subject: str, **given: Any) -> None:
    for name in filter(given.get, given):
        shown = "a file of users" if name == "files" else f"--{name.replace('_', '-')}"
        raise ValueError(f"{shown} does not go with {subject}")


def _request(path: Path, sides: dict[str, Files], n_jobs: int | None) -> "Request":
    from fieldwise.estimators.stored import content_of
    from fieldwise.kernels.threads import thread_count
    from fieldwise.recommending.facts import Fit
    from fieldwise.recommending.requests import Request

    with content_of(path) as content:
        fit = Fit.stored_in(content)
    return Request.to(fit.ranker, sides, fit.weight, thread_count(n_jobs))


def ranking_figures(
    path: Path, files: Files, sides: dict[str, Files], n_jobs: int | None, k: int, *flags: bool
) -> dict[str, float]:
    """`flags` are `exclude_seen`, `known_only` and `by_context`."""
    from fieldwise.recommending.evaluating import measured

    figures = measured(_request(path, sides, n_jobs), files, k, None, *flags)
    return {"lists": figures.pop("lists")} | {
        f"{name}@{k}": value for name, value in figures.items()
    }
