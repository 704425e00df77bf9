"""Read a CSV or Parquet file as an Arrow table."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def read_table(path: Path) -> pa.Table:
    if not path.is_file():
        raise FileNotFoundError(f"cannot read {path}: there is no such file")
    if path.suffix.lower() == ".parquet":
        return pq.ParquetFile(path).read()
    import duckdb

    config = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    query = (
        "FROM read_csv(?, sample_size = -1, comment = '', "
        "auto_type_candidates = ['BIGINT', 'DOUBLE', 'DATE', 'TIMESTAMP'])"
    )
    try:
        return duckdb.connect(config=config).execute(query, [str(path.resolve())]).to_arrow_table()
    except duckdb.Error as error:
        raise ValueError(f"cannot read {path}: {error}") from None
