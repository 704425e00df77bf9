"""`fieldwise train`."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fieldwise.cli import networks, options
from fieldwise.cli.describing import print_model
from fieldwise.cli.outputs import check_output
from fieldwise.files.source import Files
from fieldwise.progress import show_progress

_model, _training = options.in_panel("Model"), options.in_panel("Training")


@options.reads_files
def train(
    files: Files,
    output: options.ModelOutput,
    target: options.Target = None,
    weight: options.Weight = None,
    side_table: options.KeptSideTables = None,
    validation: Annotated[
        list[str] | None,
        typer.Option(
            help="A file to stop early on; by default, rows are held out.", metavar="FILE"
        ),
    ] = None,
    continue_from: Annotated[
        Path | None, typer.Option(help="Go on training this model, on these rows.", metavar="MODEL")
    ] = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(help="Save each epoch here: the same command then resumes.", metavar="FOLDER"),
    ] = None,
    n_jobs: options.Threads = None,
    as_json: options.AsJson = False,
    quiet: options.Quiet = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Print each epoch if there is no terminal.")
    ] = False,
    task: Annotated[
        Literal["classification", "regression"] | None,
        _model(
            "classification (if the target is text or has two values) or regression.",
            metavar="NAME",
        ),
    ] = None,
    model: Annotated[
        str | None, _model("auto, linear, poly2, fm, ffm, fwfm, fnn or deepfm.")
    ] = None,
    n_factors: Annotated[int | None, _model("The length of a factor vector.")] = None,
    fit_linear: Annotated[bool | None, _model("Whether features have linear weights.")] = None,
    loss: Annotated[str | None, _model("For regression: squared, or poisson for counts.")] = None,
    solver: Annotated[str | None, _training("auto, adagrad, ftrl, sgd, als or mcmc.")] = None,
    max_iter: Annotated[int | None, _training("The most epochs, or MCMC's sweeps.")] = None,
    learning_rate: Annotated[float | None, _training("The step of gradient solvers.")] = None,
    l1: Annotated[float | None, _training("FTRL's L1 penalty.")] = None,
    l2: Annotated[float | None, _training("The L2 penalty, on the summed loss.")] = None,
    class_weight: Annotated[str | None, _training("balanced, or such as no=1,yes=3.")] = None,
    early_stopping: Annotated[bool | None, _training("Whether to keep the best epoch.")] = None,
    validation_fraction: Annotated[float | None, _training("The share of rows held out.")] = None,
    eval_metric: Annotated[str | None, _training("What picks the epoch: loss or auc.")] = None,
    random_state: Annotated[int | None, _training("A seed, so that a run repeats.")] = None,
    fm: networks.Start = None,
    pretrain: networks.Pretrain = None,
    hidden_layers: networks.HiddenLayers = None,
    freeze_embeddings: networks.FreezeEmbeddings = None,
    dropout: networks.Dropout = None,
    batch_size: networks.BatchSize = None,
    device: networks.Device = None,
    categorical: options.Categorical = None,
    numeric: options.Numeric = None,
    continuous: options.Continuous = None,
    lists: options.Lists = None,
    min_frequency: options.MinFrequency = None,
    hash_size: options.HashSize = None,
    user_history: Annotated[
        str | None, _model("Add each user's items as features.", metavar="USER,ITEM[,TIME]")
    ] = None,
    past_only: Annotated[bool | None, _model("Give each row only its earlier history.")] = None,
) -> None:
    """Train a model on files of any size, and save it.

    For example: fieldwise train clicks.csv --target click --output clicks.fm
    """
    given = {name: value for name, value in locals().items() if value is not None}
    if user_history or past_only:
        given["user_history"] = _history(user_history or "", bool(past_only))
    files, sides = options.with_side_files(files, side_table)
    held_out = replace(files, paths=validation) if validation else None
    check_output(output, [*options.paths_of(files, held_out, *sides.values()), continue_from, fm])
    classifier, regressor, given = networks.estimators_for(given)
    from fieldwise import load
    from fieldwise.files.tables import load_side_tables
    from fieldwise.solvers.sgd.epochs import clear_checkpoints
    from fieldwise.training.inputs import FitArguments, scan_files
    from fieldwise.training.job import WarmStart
    from fieldwise.training.settings import Settings, encoding_settings, prepare_checkpoint_folder

    if checkpoint:
        prepare_checkpoint_folder(checkpoint)
    task = task or ("regression" if loss else "classification" if class_weight else None)
    if start := given.get("fm"):
        own: Any = "classification" if hasattr(start, "classes_") else "regression"
        if given.get("task", own) != own:
            raise ValueError(f"--task is {task}, but {fm} is a model for {own}")
        task = own
    eval_set = held_out and (held_out, target, weight)
    is_shown = verbose or options.shows_bar(quiet)
    if continue_from:
        of_whole_fits = given.keys() & {"task", "max_iter", "checkpoint", "early_stopping"}
        options.refuse("--continue-from, which is one pass", **dict.fromkeys(of_whole_fits, True))
        if not hasattr(estimator := load(continue_from), "partial_fit"):
            kind = "recommender" if hasattr(estimator, "similar_items") else "network"
            raise ValueError(f"{continue_from} is a {kind}, which cannot be trained further")
        estimator = _with_options(estimator, given)
        side_tables = load_side_tables(sides, estimator._fitted.model.encoder) or None
        estimator.set_params(verbose=is_shown)
        estimator.partial_fit(files, target, weight, eval_set, side_tables=side_tables)
    else:
        # Until the target is read, a classifier stands in: it takes labels of any kind.
        kind = regressor if task == "regression" else classifier
        estimator = _with_options(kind(), given | {"class_weight": None})
        previous = start and WarmStart(start._fitted, start._task)
        reading = (
            previous.fit.model.encoder if previous else encoding_settings(estimator.get_params())
        )
        side_tables = load_side_tables(sides, reading) or None
        with ExitStack() as stack:
            with show_progress(is_shown) as progress:
                arguments = FitArguments(files, target, weight, None, side_tables)
                settings = Settings.from_params((start or estimator).get_params(deep=False))
                scan = stack.enter_context(scan_files(arguments, settings, previous, progress))
            if task is None and _guessed_task(scan, quiet) == "regression":
                estimator = _with_options(regressor(), given)
            if class_weight:
                given["class_weight"] = _class_weights(class_weight, scan.targets)
                estimator = _with_options(estimator, given)
            estimator.set_params(verbose=is_shown)
            resuming = {"checkpoint": checkpoint} if checkpoint else {}
            estimator.fit(scan, target, weight, eval_set, side_tables=side_tables, **resuming)
    estimator.set_params(verbose=False).save(output)
    if checkpoint:
        clear_checkpoints(checkpoint)
    print_model(estimator, output, as_json)


def _guessed_task(scan: Any, quiet: bool) -> str:
    y, name = scan.targets, scan.reader.request.target
    column = scan.reader.type_inference.types.get(name)
    if column and column.is_mismatch_suspicious:
        raise column.mismatch.make_error(
            "is no number, unlike the other targets: mend it, or set --task"
        )
    is_real = y.dtype.kind in "iuf" or type(y[0]).__name__ == "Decimal"
    task = "regression" if is_real and ((y != y.min()) & (y != y.max())).any() else "classification"
    if not quiet:
        subject = repr(name) if name else "the labels"
        print(f"Treating {subject} as {task}; --task overrides that.", file=sys.stderr)
    return task


def _history(columns: str, past_only: bool) -> dict[str, Any]:
    if len(names := columns.split(",")) not in (2, 3):
        raise ValueError("--user-history must name the columns USER,ITEM or USER,ITEM,TIME")
    return dict(zip(("user", "item", "time"), names, strict=False), past_only=past_only)


def _with_options(estimator: Any, given: dict[str, Any]) -> Any:
    names = estimator.get_params(deep=False).keys()
    others = {"loss", "class_weight"} - names
    options.refuse("this task", **{name: given.get(name) for name in others})
    if isinstance(text := given.get("class_weight"), str) and hasattr(estimator, "classes_"):
        given = given | {"class_weight": _class_weights(text, estimator.classes_)}
    estimator.set_params(**{name: given[name] for name in given.keys() & names})
    estimator._check_params()  # before a long file is read
    return estimator


def _class_weights(text: str, labels: Any) -> Any:
    if text == "balanced":
        return text
    known = {str(label).removesuffix(".0").lower(): label for label in set(labels.tolist())}
    pairs = [pair.strip().rpartition("=") for pair in text.split(",")]
    try:
        return {known.get(name.lower(), name): float(weight) for name, _, weight in pairs}
    except ValueError:
        raise ValueError(
            f"--class-weight must be balanced or like no=1,yes=3, not {text!r}"
        ) from None
