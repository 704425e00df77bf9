"""Batches from files of any format."""

from collections.abc import Iterator
from dataclasses import replace

from fieldwise.files.batch import Batch
from fieldwise.files.columns import Wanted
from fieldwise.files.formats import SPARSE_FORMATS
from fieldwise.files.source import DataFile, Files
from fieldwise.progress import Progress


def raw_batches(
    found: list[DataFile],
    files: Files,
    file_format: str,
    wanted: Wanted,
    progress: Progress,
    n_threads: int,
) -> Iterator[Batch]:
    """The rows of all files in order. Later tables must have the columns read from the first."""
    progress.start("Reading", sum(file.path.stat().st_size for file in found), unit="B")
    names = None
    for file in found:
        asked = (
            wanted._replace(names=names, with_others=False)
            if names and wanted.with_others
            else wanted
        )
        for number, batch in enumerate(_batches(file, files, file_format, asked, n_threads)):
            if file_format not in SPARSE_FORMATS:
                names = names or batch.data.column_names
                batch = replace(batch, data=batch.data.select(names), starts_file=number == 0)
            yield batch
            progress.advance(batch.n_file_bytes)


def _batches(
    file: DataFile, files: Files, file_format: str, wanted: Wanted, n_threads: int
) -> Iterator[Batch]:
    # Each reader's library takes a while to import.
    if file_format == "csv":
        from fieldwise.files.csv_text import csv_batches

        return csv_batches(file, files, wanted)
    if file_format == "parquet":
        from fieldwise.files.parquet import parquet_batches

        return parquet_batches(file, files, wanted)
    from fieldwise.files.sparse_text import sparse_batches

    return sparse_batches(file, files, file_format == "libffm", n_threads)
