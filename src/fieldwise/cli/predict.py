"""`fieldwise predict`."""

from pathlib import Path
from typing import Annotated

import typer

from fieldwise.cli.outputs import check_output


def predict(
    model: Annotated[Path, typer.Argument(help="A model file.")],
    file: Annotated[Path, typer.Argument(help="A CSV or Parquet file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The CSV file to write.")],
) -> None:
    """Predict each row of a file: its value, or the positive class's probability."""
    check_output(output, [model, file])
    import pyarrow as pa
    import pyarrow.csv

    from fieldwise import FMClassifier, load
    from fieldwise.atomic import replacing
    from fieldwise.files.tables import read_table

    estimator, table = load(model), read_table(file)
    if not isinstance(estimator, FMClassifier):
        columns = {"prediction": estimator.predict(table)}
    elif len(estimator.classes_) == 2:
        columns = {"probability": estimator.predict_proba(table)[:, 1]}
    else:
        names = [f"probability_{label}" for label in estimator.classes_]
        columns = dict(zip(names, estimator.predict_proba(table).T, strict=True))
    with replacing(output) as draft:
        pyarrow.csv.write_csv(pa.table(columns), draft)
