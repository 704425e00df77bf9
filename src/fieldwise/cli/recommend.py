"""`fieldwise recommend`."""

from typing import Annotated

import typer

from fieldwise.cli import options
from fieldwise.cli.models import recommender_request, stored_model
from fieldwise.cli.outputs import check_output
from fieldwise.files.source import STANDARD_STREAM, Files
from fieldwise.progress import show_progress

PREDICTOR = "a classifier or a regressor"
_ROWS = 1 << 18
_recommender = options.in_panel("For a recommender")
_predictor = options.in_panel(f"For {PREDICTOR}")
ExcludeSeen = Annotated[bool, _recommender("Whether to leave out what a user has taken.")]


@options.reads_files
def recommend(
    model: options.ModelPath,
    files: Files = None,  # type: ignore[assignment]
    n: Annotated[int, typer.Option("--top", "-n", help="Items for each user.", min=1)] = 10,
    output: options.TableOutput = STANDARD_STREAM,
    candidates: Annotated[
        str | None, typer.Option(help="A table of the items to choose from.", metavar="FILE")
    ] = None,
    context: Annotated[
        list[str] | None, typer.Option(help="A value for all users.", metavar="COLUMN=VALUE")
    ] = None,
    side_table: options.SideTables = None,
    n_jobs: options.Threads = None,
    quiet: options.Quiet = False,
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
        options.other_file(files, path) for path in (candidates, interactions, exclude)
    )
    inputs = options.paths_of(users, offered, fresh, banned, *sides.values())
    check_output(output, [model, *inputs], may_be_stream=True)
    import pyarrow as pa

    from fieldwise.files.writing import write_tables
    from fieldwise.kernels.threads import resolve_n_jobs
    from fieldwise.persistence.inference import RecommenderFileError
    from fieldwise.recommend.retrieval import rank_by_prediction

    values = _assignments(context)
    if sum(map(bool, [users, user, similar_to])) > 1:
        raise ValueError("give only one of a file of users, --user and --similar-to")
    with show_progress(options.shows_bar(quiet), "Making lists"):
        try:
            fitted, task = stored_model(model, sides)
        except RecommenderFileError:
            options.refuse("a recommender", exclude=exclude, label=label)
            request = recommender_request(model, sides, n_jobs)
            if similar_to:
                options.refuse("--similar-to", context=context, interactions=fresh)
                columns = request.similar_items(similar_to, n, offered)
            else:
                columns = request.recommend(users or user, n, offered, exclude_seen, values, fresh)
        else:
            options.refuse(PREDICTOR, user=user, similar_to=similar_to, interactions=fresh)
            if users is None or offered is None:
                raise ValueError(f"{PREDICTOR} needs a file of users, and --candidates")
            classes = () if task.classes is None else task.classes.tolist()
            chosen = {str(one): one for one in classes}.get(str(label), label)
            n_threads = resolve_n_jobs(n_jobs)
            columns = rank_by_prediction(
                fitted, task.classes, users, offered, n, banned, values, chosen, n_threads
            )
    table = pa.table(columns)
    write_tables(
        output, [table[start : start + _ROWS] for start in range(0, len(table) + 1, _ROWS)]
    )


def _assignments(pairs: list[str] | None) -> dict[str, str]:
    parts = [pair.partition("=") for pair in pairs or []]
    for name, sign, _ in parts:
        if not (name and sign):
            raise ValueError(f"--context must be like daytime=morning, not {name!r}")
    return {name: value for name, _, value in parts}
