"""The commands that look inside a model: `explain` and `embed`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fieldwise.cli import options
from fieldwise.cli.models import load_model
from fieldwise.files.source import STANDARD_STREAM, Files
from fieldwise.progress import show_progress

if TYPE_CHECKING:
    import pyarrow as pa

    from fieldwise.explaining.reports import Output
    from fieldwise.explaining.shapley import Explainer
    from fieldwise.files.scoring import ScoredBatch

_CLASS_COLUMN = "(class)"


@options.accept_files()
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
        list[str] | None, options.file_option("Compare with these rows, not the training rows.")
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
    options.refuse(
        f"--show {show}",
        keep=keep and show != "rows",
        by=by and show not in ("rows", "importances"),
        background=background and show == "pairs",
    )
    files, side_files = options.parse_side_tables(files, side_table)
    background_files = replace(files, paths=background) if background else None
    inputs = model, files, background_files, *side_files.values()
    options.check_output(output, *inputs, may_be_stream=True)
    import pyarrow as pa

    from fieldwise.explaining import reports
    from fieldwise.files.reader import ReadRequest, concatenate_labelled_rows, open_reader
    from fieldwise.files.scoring import score_batches
    from fieldwise.files.writing import write_tables
    from fieldwise.kernels.threads import resolve_n_jobs

    fitted, task = load_model(model, side_files)
    explained, n_threads = reports.select_output(task.classes, label), resolve_n_jobs(n_jobs)
    kept = keep or []

    def read_batches(source: Files, kept: list[str]) -> Iterator[ScoredBatch]:
        # Scoring them reports a bad cell by its file and line.
        with open_reader(source, ReadRequest(fitted.encoder, kept=kept)) as reader:
            yield from score_batches(fitted, reader, progress, n_threads)

    def read_all(source: Files) -> Any:
        batches = [scored.rows for scored in read_batches(source, [])]
        return concatenate_labelled_rows(batches, str(source.paths)).data

    with show_progress(options.should_show_bar(quiet, output)) as progress:
        background_rows = read_all(background_files) if background_files else None
        if show == "rows":
            explainer = reports.get_explainer(fitted, background_rows, by)
            tables = (
                _explain_batch(explainer, scored, task.classes, explained, kept)
                for scored in read_batches(files, kept)
            )
            write_tables(output, tables)
            return
        if show == "importances":
            explainer = reports.get_explainer(fitted, background_rows, by)
            batches = (scored.rows.data for scored in read_batches(files, []))
            columns = reports.tabulate_importances(explainer, batches, explained)
        elif show == "interactions":
            names, strengths = reports.compute_interaction_strengths(
                fitted, read_all(files), background_rows, explained
            )
            columns = reports.tabulate_strengths(names, strengths)
        else:
            rows = read_all(files)
            columns = reports.find_strongest_pairs(fitted, task.classes, rows, top, 1, explained)
    write_tables(output, [pa.table(columns)])


def _explain_batch(
    explainer: Explainer, scored: ScoredBatch, classes: Any, output: Output | None, kept: list[str]
) -> pa.Table:
    """Tabulate kept cells and Shapley values. Without an `output`, a row has a line per class."""
    import numpy as np
    import pyarrow as pa

    from fieldwise.explaining.reports import Output, tabulate_shapley_values

    values, value_names = explainer.explain(scored.rows.data, 1), set(explainer.groups.names)
    cells = {
        f"{name} (cell)" if name in value_names else name: scored.batch.data[name] for name in kept
    }
    if output:
        return pa.table(cells | tabulate_shapley_values(explainer, values, output))
    n_classes, n_rows = values.shape[1:]
    by_class = [
        pa.table(
            cells
            | {_CLASS_COLUMN: pa.array(classes).take(np.full(n_rows, position))}
            | tabulate_shapley_values(explainer, values, Output(position))
        )
        for position in range(n_classes)
    ]
    interleaved = np.arange(n_classes * n_rows).reshape(n_classes, -1).ravel("F")
    return pa.concat_tables(by_class).take(interleaved)


@options.accept_files()
def embed(
    model: options.ModelPath,
    files: Files = None,  # type: ignore[assignment]
    field: Annotated[
        str | None, options.column_option("Write this field's vectors by id, and no rows.")
    ] = None,
    output: options.TableOutput = STANDARD_STREAM,
    keep: options.Keep = None,
    linear: Annotated[bool, typer.Option(help="Put each field's linear term in front.")] = True,
    side_table: options.SideTables = None,
    n_jobs: options.Threads = None,
    quiet: options.Quiet = False,
) -> None:
    """Write each row's FM embeddings, in order, or with --field the vector of each id.

    For example: fieldwise embed clicks.fm --field city --output cities.csv
    """
    if bool(files.paths) == (field is not None):
        raise ValueError("give either files of rows to embed, or --field")
    if field is not None:
        options.refuse("--field", keep=keep, side_table=side_table)
    files, side_files = options.parse_side_tables(files, side_table)
    inputs = model, files if files.paths else None, *side_files.values()
    options.check_output(output, *inputs, may_be_stream=True)
    import pyarrow as pa

    from fieldwise.encoding.encoder import sum_by_id
    from fieldwise.files.reader import ReadRequest, open_reader
    from fieldwise.files.scoring import as_columns, embed_batches
    from fieldwise.files.writing import write_tables
    from fieldwise.kernels.threads import resolve_n_jobs
    from fieldwise.model.embedding import (
        Embedder,
        get_field_embeddings,
        name_columns,
        name_coordinates,
    )
    from fieldwise.model.network import get_embedding_model

    fitted, task = load_model(model, side_files, may_be_network=True)
    fm = get_embedding_model(fitted)
    if field is not None:
        labels, vectors = sum_by_id(fm.encoder, field, *get_field_embeddings(fm, field, linear))
        columns = as_columns(vectors, name_coordinates(fm, linear, task.classes))
        write_tables(output, [pa.table({"id": list(map(str, labels))} | columns)])
        return
    embedder, names = (Embedder.from_model(fm, linear), name_columns(fm, linear, task.classes))
    with (
        show_progress(options.should_show_bar(quiet, output)) as progress,
        open_reader(files, ReadRequest(fm.encoder, kept=keep or ())) as reader,
    ):
        tables = embed_batches(embedder, names, reader, progress, resolve_n_jobs(n_jobs))
        write_tables(output, tables)
