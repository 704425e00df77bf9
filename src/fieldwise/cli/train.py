"""`fieldwise train`."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fieldwise.cli.outputs import check_output


def _model(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="Model", show_default=False)


def _training(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="Training", show_default=False)


def _columns(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="Columns", show_default=False)


def train(
    file: Annotated[Path, typer.Argument(help="A CSV or Parquet file.")],
    target: Annotated[str, typer.Option("--target", "-t", help="The column to predict.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    task: Annotated[
        Literal["classification", "regression"] | None,
        _model("By default, text or two values are classes, and other numbers are regression."),
    ] = None,
    model: Annotated[str | None, _model("auto, linear, poly2, fm, ffm or fwfm.")] = None,
    n_factors: Annotated[int | None, _model("The length of a factor vector.")] = None,
    fit_linear: Annotated[bool | None, _model("Whether features have linear weights.")] = None,
    loss: Annotated[str | None, _model("For regression: squared, or poisson for counts.")] = None,
    solver: Annotated[str | None, _training("auto, adagrad, ftrl or sgd.")] = None,
    max_iter: Annotated[int | None, _training("The most epochs.")] = None,
    learning_rate: Annotated[float | None, _training("The step of gradient solvers.")] = None,
    l1: Annotated[float | None, _training("FTRL's L1 penalty.")] = None,
    l2: Annotated[float | None, _training("The L2 penalty.")] = None,
    class_weight: Annotated[str | None, _training("'balanced' weights classes equally.")] = None,
    early_stopping: Annotated[bool | None, _training("Whether to keep the best epoch.")] = None,
    validation_fraction: Annotated[float | None, _training("The share of rows held out.")] = None,
    eval_metric: Annotated[str | None, _training("What picks the epoch: loss or auc.")] = None,
    n_jobs: Annotated[int | None, _training("Threads; by default, all cores.")] = None,
    random_state: Annotated[int | None, _training("A seed, so that a run repeats.")] = None,
    categorical: Annotated[list[str] | None, _columns("Read this column as ids.")] = None,
    numeric: Annotated[list[str] | None, _columns("Read this column as numbers in bins.")] = None,
    continuous: Annotated[list[str] | None, _columns("Read this column as a real value.")] = None,
    lists: Annotated[list[str] | None, _columns("Read this column as lists of ids.")] = None,
    min_frequency: Annotated[int | None, _columns("Ids in fewer rows share a feature.")] = None,
    hash_size: Annotated[int | None, _columns("Hash a column's ids into this many.")] = None,
) -> None:
    """Train a model on a file, and save it."""
    parameters = {name: value for name, value in locals().items() if value is not None}
    check_output(output, [file])
    import pyarrow.compute as pc

    from fieldwise import FMClassifier, FMRegressor
    from fieldwise.encoding.numbers import is_number
    from fieldwise.estimators.inputs import split_target
    from fieldwise.files.tables import read_table

    table, y = split_target(read_table(file), target)
    if task is None:
        is_real = is_number(y.type) and (loss or pc.count_distinct(y).as_py() > 2)
        task = "regression" if is_real else "classification"
        print(f"Treating {target!r} as {task}; --task overrides that.", file=sys.stderr)
    kind = FMClassifier if task == "classification" else FMRegressor
    for name in ("file", "target", "output", "task"):
        parameters.pop(name, None)
    for name in parameters.keys() - kind._get_param_names():
        raise ValueError(f"--{name.replace('_', '-')} does not apply to {task}")
    estimator = kind(**parameters, verbose=sys.stderr.isatty()).fit(table, y)
    estimator.set_params(verbose=False).save(output)
    print(estimator.summary())
