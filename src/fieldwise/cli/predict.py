"""`fieldwise predict`."""

from typing import Annotated, Any

import typer

from fieldwise.cli import options
from fieldwise.cli.models import stored_model
from fieldwise.cli.outputs import check_output
from fieldwise.files.source import STANDARD_STREAM, Files
from fieldwise.progress import show_progress


@options.reads_files
def predict(
    model: options.ModelPath,
    files: Files,
    output: options.TableOutput = STANDARD_STREAM,
    keep: options.Keep = None,
    raw: Annotated[bool, typer.Option("--raw", help="Write scores before the link.")] = False,
    interval: Annotated[
        float | None,
        typer.Option(
            help="Also write bounds that hold with this probability, such as 0.9.", metavar="LEVEL"
        ),
    ] = None,
    side_table: options.SideTables = None,
    n_jobs: options.Threads = None,
    quiet: options.Quiet = False,
) -> None:
    """Predict each row, in order: its value, or the positive class's probability.

    With more than two classes, each one's probability comes before the likeliest class.
    """
    if interval is not None and not 0 < interval < 1:
        raise ValueError(f"--interval must be between 0 and 1, such as 0.9, not {interval:g}")
    if interval and raw:
        raise ValueError("--interval bounds predictions, and not the scores of --raw")
    files, sides = options.with_side_files(files, side_table)
    check_output(output, [model, *options.paths_of(files, *sides.values())], may_be_stream=True)
    import pyarrow as pa

    from fieldwise.files.reader import Reader, ReadRequest
    from fieldwise.files.scoring import score_batches
    from fieldwise.files.writing import write_tables
    from fieldwise.kernels.threads import resolve_n_jobs

    fitted, task = stored_model(model, sides, may_be_network=True)
    if interval and fitted.variance is None:
        raise ValueError(f"{model} does not know how unsure it is: train it with --solver mcmc")
    kept = options.kept_columns(keep)

    def table(scored: Any) -> pa.Table:
        results = _columns(task, scored.scores, raw)
        if interval:
            results = _bounds(task, scored, interval) | results
        if clashes := [name for name in kept if name in results]:
            raise ValueError(f"cannot keep the column {clashes[0]!r}: a result has that name")
        return pa.table({name: scored.batch.data[name] for name in kept} | results)

    is_shown = options.shows_bar(quiet, output)
    with show_progress(is_shown) as progress, files.open() as found:
        reader = Reader(found, files, ReadRequest(fitted.encoder, kept=kept))
        batches = score_batches(fitted, reader, progress, resolve_n_jobs(n_jobs), bool(interval))
        write_tables(output, map(table, batches))


def _columns(task: Any, scores: Any, raw: bool) -> dict[str, Any]:
    import pyarrow as pa

    link, classes = task.link, task.classes
    numbers = link.raw_scores(scores) if raw else link.predictions(scores)
    name = "score" if raw else "prediction" if classes is None else "probability"
    if link.n_outputs == 1:
        return {name: numbers if numbers.ndim == 1 else numbers[:, -1]}
    names = [f"{name}_{label}" for label in classes.tolist()]
    likeliest = pa.array(classes).take(numbers.argmax(axis=1))
    return dict(zip(names, numbers.T, strict=True)) | {"prediction": likeliest}


def _bounds(task: Any, scored: Any, level: float) -> dict[str, Any]:
    from fieldwise.estimators.uncertainty import predictive_interval

    lower, upper = predictive_interval(task.link, scored.scores, scored.variances, level)
    if task.link.n_outputs == 1:
        return {"lower": lower, "upper": upper}
    return {
        f"{name}_{label}": bounds[:, at]
        for at, label in enumerate(task.classes.tolist())
        for name, bounds in [("lower", lower), ("upper", upper)]
    }
