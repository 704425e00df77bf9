"""`fieldwise embed`."""

from typing import Annotated

import typer

from fieldwise.cli import options
from fieldwise.cli.models import stored_model
from fieldwise.cli.outputs import check_output
from fieldwise.files.source import STANDARD_STREAM, Files
from fieldwise.progress import show_progress


@options.reads_files
def embed(
    model: options.ModelPath,
    files: Files = None,  # type: ignore[assignment]
    field: Annotated[
        str | None,
        typer.Option(help="Write this field's vectors by id, and no rows.", metavar="COLUMN"),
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
    files, sides = options.with_side_files(files, side_table)
    inputs = [] if field is not None else options.paths_of(files, *sides.values())
    check_output(output, [model, *inputs], may_be_stream=True)
    import pyarrow as pa

    from fieldwise.files.reader import Reader, ReadRequest
    from fieldwise.files.scoring import as_columns, embed_batches
    from fieldwise.files.writing import write_tables
    from fieldwise.kernels.threads import resolve_n_jobs
    from fieldwise.model.embedding import Embedder, column_names, coordinate_names, field_embeddings
    from fieldwise.model.network import embedding_model

    stored, task = stored_model(model, sides, may_be_network=True)
    fitted = embedding_model(stored)
    if field is not None:
        labels, vectors = field_embeddings(fitted, field, linear)
        columns = as_columns(vectors, coordinate_names(fitted, linear, task.classes))
        write_tables(output, [pa.table({"id": list(map(str, labels))} | columns)])
        return
    embedder, names = (
        Embedder.from_model(fitted, linear),
        column_names(fitted, linear, task.classes),
    )
    is_shown = options.shows_bar(quiet, output)
    with show_progress(is_shown) as progress, files.open() as found:
        reader = Reader(found, files, ReadRequest(fitted.encoder, kept=options.kept_columns(keep)))
        write_tables(
            output, embed_batches(embedder, names, reader, progress, resolve_n_jobs(n_jobs))
        )
