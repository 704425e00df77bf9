"""`fieldwise explain`."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import typer

from fieldwise.cli import options
from fieldwise.cli.models import stored_model
from fieldwise.cli.outputs import check_output
from fieldwise.files.source import STANDARD_STREAM, Files
from fieldwise.progress import Progress, show_progress

_CLASS = "(class)"


@options.reads_files
def explain(
    model: options.ModelPath,
    files: Files,
    output: options.TableOutput = STANDARD_STREAM,
    show: Annotated[
        Literal["rows", "importances", "interactions", "pairs"],
        typer.Option(
            help="rows, the importances of columns, the interactions of columns, or the strongest "
            "pairs of values.",
            metavar="WHAT",
        ),
    ] = "rows",
    background: Annotated[
        list[str] | None,
        typer.Option(help="Compare with these rows, not the training rows.", metavar="FILE"),
    ] = None,
    label: Annotated[str | None, typer.Option(help="The class whose score to explain.")] = None,
    by: Annotated[
        Literal["column", "field"] | None, typer.Option(help="What gets a value of its own.")
    ] = None,
    top: Annotated[int, typer.Option("--top", "-n", help="How many pairs to show.", min=1)] = 20,
    keep: options.Keep = None,
    side_table: options.SideTables = None,
    n_jobs: options.Threads = None,
    quiet: options.Quiet = False,
) -> None:
    """Write each row's Shapley values: one for each column, and a baseline.

    They sum to the row's raw score. Past two classes, and without --label, a row gets a line for
    each class.
    """
    for name, given, uses in [
        ("keep", keep, ["rows"]),
        ("by", by, ["rows", "importances"]),
        ("background", background, ["rows", "importances", "interactions"]),
    ]:
        if show not in uses:
            options.refuse(f"--show {show}", **{name: given})
    files, sides = options.with_side_files(files, side_table)
    others = replace(files, paths=background) if background else None
    inputs = options.paths_of(files, others, *sides.values())
    check_output(output, [model, *inputs], may_be_stream=True)
    import pyarrow as pa

    from fieldwise.explaining import reports
    from fieldwise.files.reader import Reader, ReadRequest, concatenate_labelled_rows
    from fieldwise.files.scoring import score_batches
    from fieldwise.files.writing import write_tables
    from fieldwise.kernels.threads import resolve_n_jobs

    fitted, task = stored_model(model, sides)
    chosen, n_threads = reports.select_output(task.classes, label), resolve_n_jobs(n_jobs)
    kept = options.kept_columns(keep)

    def batches(source: Files, progress: Progress, kept: list[str]) -> Any:
        # Scoring them first refuses a bad cell by its file and line.
        with source.open() as found:
            reader = Reader(found, source, ReadRequest(fitted.encoder, kept=kept))
            yield from score_batches(fitted, reader, progress, n_threads)

    def whole(source: Files, progress: Progress) -> Any:
        return concatenate_labelled_rows(
            [one.rows for one in batches(source, progress, [])], str(source.paths)
        ).data

    is_shown = options.shows_bar(quiet, output)
    with show_progress(is_shown) as progress:
        against = whole(others, progress) if others else None
        if show == "pairs":
            rows = whole(files, progress)
            columns = reports.find_strongest_pairs(fitted, task.classes, rows, top, 1, chosen)
        elif show == "interactions":
            rows = whole(files, progress)
            columns = reports.tabulate_strengths(
                *reports.compute_interaction_strengths(fitted, rows, against, chosen)
            )
        elif show == "importances":
            importances = reports.Importances(reports.get_explainer(fitted, against, by), chosen)
            for scored in batches(files, progress, []):
                importances.add(scored.rows.data)
            columns = importances.columns()
        else:
            explainer, all_scored = (
                reports.get_explainer(fitted, against, by),
                batches(files, progress, kept),
            )
            tables = (_lines(explainer, one, task.classes, chosen, kept) for one in all_scored)
            write_tables(output, tables)
            return
    write_tables(output, [pa.table(columns)])


def _lines(explainer: Any, scored: Any, classes: Any, chosen: Any, kept: list[str]) -> Any:
    import numpy as np
    import pyarrow as pa

    from fieldwise.explaining.reports import Output, tabulate_shapley_values

    values = explainer.explain(scored.rows.data, 1)
    taken = {*explainer.groups.names}
    cells = {name + " (cell)" * (name in taken): scored.batch.data[name] for name in kept}
    if chosen:
        return pa.table(cells | tabulate_shapley_values(explainer, values, chosen))
    n_classes, n_rows = values.shape[1:]
    tables = [
        pa.table(
            cells
            | {_CLASS: pa.array(classes).take(np.full(n_rows, position))}
            | tabulate_shapley_values(explainer, values, Output(position))
        )
        for position in range(n_classes)
    ]
    return pa.concat_tables(tables).take(
        np.arange(n_classes * n_rows).reshape(n_classes, -1).ravel("F")
    )
