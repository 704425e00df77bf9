"""The commands that train: `train` and `train-recommender`."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fieldwise.cli import options
from fieldwise.cli.models import is_recommender, print_model
from fieldwise.cli.options import column_option
from fieldwise.files.source import Files
from fieldwise.progress import show_progress

if TYPE_CHECKING:
    import numpy as np

    from fieldwise.files.scan import Scan
    from fieldwise.training.inputs import FitArguments

type _Params = dict[str, Any]
"""The options that the user has set, by the names of the estimators' parameters."""

_model, _training = options.in_panel("Model"), options.in_panel("Training")
_network = options.in_panel("Networks (--model fnn or deepfm)")
_N_FACTORS_HELP = "The length of a factor vector."
_RandomState = Annotated[int | None, _training(options.RANDOM_STATE_HELP)]

_MODEL_OPTIONS: options.OptionGroup = {
    "task": Annotated[
        Literal["classification", "regression"] | None,
        _model(
            "classification (if the target is text or has two values) or regression.",
            metavar="NAME",
        ),
    ],
    "model": Annotated[str | None, _model("auto, linear, poly2, fm, ffm, fwfm, fnn or deepfm.")],
    "n_factors": Annotated[int | None, _model(_N_FACTORS_HELP)],
    "fit_linear": Annotated[bool | None, _model("Whether features have linear weights.")],
    "loss": Annotated[str | None, _model("For regression: squared, or poisson for counts.")],
    "user_history": Annotated[
        str | None, _model("Add each user's items as features.", metavar="USER,ITEM[,TIME]")
    ],
    "time": Annotated[
        str | None, _model("The column of each row's time, if not the one found.", metavar="COLUMN")
    ],
    "no_time": Annotated[bool | None, _model("Take no column for the time.", "--no-time")],
    "past_only": Annotated[bool | None, _model("Give each row only its earlier history.")],
    "solver": Annotated[str | None, _training("auto, adagrad, ftrl, sgd, als or mcmc.")],
    "max_iter": Annotated[int | None, _training("The most epochs, or MCMC's sweeps.")],
    "learning_rate": Annotated[float | None, _training("The step of gradient solvers.")],
    "l1": Annotated[float | None, _training("FTRL's L1 penalty.")],
    "l2": Annotated[float | None, _training("The L2 penalty, on the summed loss.")],
    "class_weight": Annotated[str | None, _training("balanced, or such as no=1,yes=3.")],
    "groups": Annotated[
        str | None, _training("Keep this column's groups whole in holdouts.", metavar="COLUMN")
    ],
    "early_stopping": Annotated[bool | None, _training("Whether to keep the best epoch.")],
    "validation_fraction": Annotated[float | None, _training("The share of rows held out.")],
    "eval_metric": Annotated[str | None, _training("What picks the epoch: loss or auc.")],
    "random_state": _RandomState,
}
_NETWORK_OPTIONS: options.OptionGroup = {
    "fm": Annotated[Path | None, _network("Take this model's embeddings.", metavar="MODEL")],
    "pretrain": Annotated[bool | None, _network("Whether embeddings start from an FM's.")],
    "hidden_layers": Annotated[
        str | None, _network("Their sizes, such as 128,64.", metavar="SIZES")
    ],
    "freeze_embeddings": Annotated[
        bool | None, _network("Whether to keep the FM's embeddings fixed.")
    ],
    "dropout": Annotated[
        float | None, _network("The share of units left out of each training row.")
    ],
    "batch_size": Annotated[int | None, _network("Rows in one step.")],
    "device": Annotated[str | None, _network("Where PyTorch trains: cpu, or such as cuda.")],
}
_RECOMMENDER_OPTIONS: options.OptionGroup = {
    "n_factors": Annotated[int | None, _training(_N_FACTORS_HELP)],
    "max_iter": Annotated[int | None, _training("Sweeps over all pairs, after the search.")],
    "confidence": Annotated[float | None, _training("How much more an observed pair counts.")],
    "l2": Annotated[float | None, _training("The penalty of a typical id.")],
    "l2_power": Annotated[float | None, _training("How the penalty grows with an id's pairs.")],
    "search": Annotated[bool | None, _training("Whether to try settings on held-out pairs.")],
    "validation_fraction": Annotated[float | None, _training("The share of pairs held out.")],
    "random_state": _RandomState,
}
_NETWORKS = {"fnn": "FNN", "deepfm": "DeepFM"}
"""For each `--model` that is a network, how its estimators' names begin."""
_NOT_FOR_NETWORKS = (
    "solver",
    "l1",
    "l2",
    "fit_linear",
    "user_history",
    "time",
    "no_time",
    "groups",
    "checkpoint",
    "continue_from",
)
_NOT_FOR_CONTINUING = ("task", "max_iter", "checkpoint", "groups", "early_stopping")


@options.accept_files(_MODEL_OPTIONS | _NETWORK_OPTIONS | options.COLUMN_ENCODING)
def train(
    files: Files,
    output: options.ModelOutput,
    target: options.Target = None,
    weight: options.Weight = None,
    side_table: options.KeptSideTables = None,
    validation: Annotated[
        list[str] | None,
        options.file_option("A file to stop early on; by default, rows are held out."),
    ] = None,
    continue_from: Annotated[
        Path | None, typer.Option(help="Go on training this model, on these rows.", metavar="MODEL")
    ] = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(help="Save progress here: the same command then resumes.", metavar="FOLDER"),
    ] = None,
    n_jobs: options.Threads = None,
    as_json: options.AsJson = False,
    quiet: options.Quiet = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Print each epoch if there is no terminal.")
    ] = False,
    **params: Any,
) -> None:
    """Train a model on files of any size, and save it.

    For example: fieldwise train clicks.csv --target click --output clicks.fm
    """
    params |= options.drop_unset(continue_from=continue_from, checkpoint=checkpoint, n_jobs=n_jobs)
    params["verbose"] = verbose or options.should_show_bar(quiet)
    if params.get("user_history") or params.get("past_only"):
        params["user_history"] = _parse_user_history(params)
    files, side_files = options.parse_side_tables(files, side_table)
    validation_files = replace(files, paths=validation) if validation else None
    models = continue_from, params.get("fm")
    options.check_output(output, files, validation_files, *side_files.values(), *models)
    _check_model_options(params)
    if params.pop("no_time", None):
        _refuse("--no-time", params, ("time",))
        params["time"] = False
    from fieldwise.solvers.checkpoints import clear_checkpoints
    from fieldwise.training.inputs import FitArguments
    from fieldwise.training.settings import prepare_checkpoint_folder

    if checkpoint:
        prepare_checkpoint_folder(checkpoint)
    eval_set = validation_files and (validation_files, target, weight)
    arguments = FitArguments(files, target, weight, eval_set, side_files or None)
    if continue_from:
        estimator = _continue_training(continue_from, arguments, params)
    else:
        estimator = _train_from_scratch(arguments, params | _parse_network_options(params), quiet)
    estimator.set_params(verbose=False).save(output)
    if checkpoint:
        clear_checkpoints(checkpoint)
    print_model(estimator, output, as_json)


def _parse_user_history(params: _Params) -> dict[str, Any]:
    if len(names := params.get("user_history", "").split(",")) not in (2, 3):
        raise ValueError("--user-history must name the columns USER,ITEM or USER,ITEM,TIME")
    columns = zip(("user", "item", "time"), names, strict=False)
    return dict(columns, past_only=params.get("past_only", False))


def _check_model_options(params: _Params) -> None:
    """Refuse an unknown `--model`, options that do not apply to it, and a missing device."""
    from fieldwise.encoding.tables import format_names
    from fieldwise.model.terms import TERMS

    if (model := params.get("model", "auto")) not in (models := ["auto", *TERMS, *_NETWORKS]):
        raise ValueError(f"model must be one of {format_names(models)}, not {model!r}")
    if model not in _NETWORKS:
        _refuse(f"--model {model}: it needs --model fnn or deepfm", params, _NETWORK_OPTIONS)
        return
    _refuse(f"--model {model}", params, _NOT_FOR_NETWORKS)
    from fieldwise.nn.dependencies import require_torch

    require_torch()
    from fieldwise.nn.data import check_device

    check_device(params.get("device", "cpu"))


def _refuse(subject: str, params: _Params, names: Iterable[str]) -> None:
    """Refuse any of these options that is set, even to zero or false."""
    options.refuse(subject, **{name: name in params for name in names})


def _parse_network_options(params: _Params) -> _Params:
    """Parse `--hidden-layers`, and load `--fm`, which also implies a task and a loss."""
    parsed: _Params = {}
    if path := params.get("fm"):
        from fieldwise import load
        from fieldwise.estimators.exchange import as_fm_estimator

        fm = as_fm_estimator(load(path))
        task = "classification" if hasattr(fm, "classes_") else "regression"
        if params.get("task", task) != task:
            raise ValueError(f"--task is {params['task']}, but {path} is a model for {task}")
        loss = params.get("loss", fm.get_params().get("loss"))
        parsed = options.drop_unset(fm=fm, task=task, loss=loss)
    if text := params.get("hidden_layers"):
        try:
            parsed["hidden_layers"] = tuple(map(int, text.split(",")))
        except ValueError:
            raise ValueError(f"--hidden-layers must be like 128,64, not {text!r}") from None
    return parsed


def _continue_training(path: Path, arguments: FitArguments, params: _Params) -> Any:
    """Load a model, and train it incrementally."""
    from fieldwise import load

    _refuse("--continue-from, which is one pass", params, _NOT_FOR_CONTINUING)
    if not hasattr(estimator := load(path), "partial_fit"):
        kind = "recommender" if is_recommender(estimator) else "network"
        raise ValueError(f"{path} is a {kind}, which cannot be trained further")
    if "class_weight" in params and hasattr(estimator, "classes_"):
        params = params | _parse_class_weight(params["class_weight"], estimator.classes_)
    files, target, weight, eval_set, side_files, *_ = arguments
    _configure(estimator, params)
    return estimator.partial_fit(files, target, weight, eval_set, side_tables=side_files)


def _train_from_scratch(arguments: FitArguments, params: _Params, quiet: bool) -> Any:
    """Scan the files, settle the task and the class weights by their targets, and fit."""
    class_weight, task = params.get("class_weight"), params.get("task")
    params = params | {"class_weight": None}
    if task is None and (params.get("loss") or class_weight):
        task = "regression" if params.get("loss") else "classification"
    # Until the target is read, a classifier stands in: it takes labels of any kind.
    estimator = _create_estimator(task or "classification", params)
    with ExitStack() as stack:
        scan, side_tables = _scan_files(stack, arguments, estimator)
        if class_weight:
            params |= _parse_class_weight(class_weight, scan.targets)
        estimator = _create_estimator(task or _infer_task(scan, quiet), params)
        _, target, weight, eval_set, *_ = arguments
        # Networks take neither.
        extras = options.drop_unset(
            checkpoint=params.get("checkpoint"), groups=params.get("groups")
        )
        return estimator.fit(scan, target, weight, eval_set, side_tables=side_tables, **extras)


def _create_estimator(task: str, params: _Params) -> Any:
    network = _NETWORKS.get(params.get("model", "auto"))
    name = (network or "FM") + ("Regressor" if task == "regression" else "Classifier")
    estimator = getattr(import_module("fieldwise.nn" if network else "fieldwise"), name)()
    _configure(estimator, params)
    return estimator


def _configure(estimator: Any, params: _Params) -> None:
    """Set the estimator's parameters, and check them before a long file is read."""
    from fieldwise.training.settings import check_params

    names = estimator.get_params(deep=False).keys()
    for_other_task = {"loss", "class_weight"} - names
    options.refuse("this task", **{name: params.get(name) for name in for_other_task})
    estimator.set_params(**{name: params[name] for name in params.keys() & names})
    check_params(estimator.get_params(deep=False))


def _scan_files(stack: ExitStack, arguments: FitArguments, estimator: Any) -> tuple[Scan, Any]:
    """Read the files and the side tables as the estimator, or a network's fitted FM, takes them."""
    from fieldwise.files.tables import load_side_tables
    from fieldwise.training.inputs import scan_files
    from fieldwise.training.settings import Settings

    fm, previous = getattr(estimator, "fm", None), None
    settings = Settings.from_params((fm or estimator).get_params(deep=False))
    if fm:
        from fieldwise.estimators.exchange import get_warm_start

        previous = get_warm_start(fm)
    encoding = previous.fit.model.encoder if previous else settings.encoding
    side_tables = load_side_tables(arguments.side_tables, encoding)
    arguments = arguments._replace(side_tables=side_tables)
    with show_progress(estimator.verbose) as progress:
        return stack.enter_context(scan_files(arguments, settings, previous, progress)), side_tables


def _infer_task(scan: Scan, quiet: bool) -> str:
    """Choose regression for numbers with more than two values, and else classification."""
    y, name = scan.targets, scan.reader.request.target
    column = scan.reader.type_inference.types.get(name) if name else None
    if column and column.mismatch and column.is_mismatch_suspicious:
        raise column.mismatch.make_error(
            "is no number, unlike the other targets: mend it, or set --task"
        )
    is_numeric = y.dtype.kind in "iuf" or type(y[0]).__name__ == "Decimal"
    is_regression = is_numeric and ((y != y.min()) & (y != y.max())).any()
    task = "regression" if is_regression else "classification"
    if not quiet:
        subject = repr(name) if name else "the labels"
        print(f"Treating {subject} as {task}; --task overrides that.", file=sys.stderr)
    return task


def _parse_class_weight(text: str, labels: np.ndarray) -> _Params:
    if text == "balanced":
        return {"class_weight": text}
    by_name = {str(label).removesuffix(".0").lower(): label for label in set(labels.tolist())}
    pairs = [pair.strip().rpartition("=") for pair in text.split(",")]
    try:
        weights = {by_name.get(name.lower(), name): float(weight) for name, _, weight in pairs}
    except ValueError:
        raise ValueError(
            f"--class-weight must be balanced or like no=1,yes=3, not {text!r}"
        ) from None
    return {"class_weight": weights}


@options.accept_files(_RECOMMENDER_OPTIONS | options.COLUMN_ROLES)
def train_recommender(
    files: Files,
    output: options.ModelOutput,
    user: Annotated[str, column_option("The users' ids.")] = "user",
    item: Annotated[str, column_option("The items' ids.")] = "item",
    weight: Annotated[str | None, column_option("Counts or weights, such as plays.")] = None,
    context: Annotated[
        list[str] | None,
        column_option("A context column. By default, text that recurs is one; '' means none."),
    ] = None,
    side_table: options.KeptSideTables = None,
    n_jobs: options.Threads = None,
    as_json: options.AsJson = False,
    quiet: options.Quiet = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Print each trial if there is no terminal.")
    ] = False,
    **params: Any,
) -> None:
    """Train a recommender on interactions of users with items, and save it.

    For example: fieldwise train-recommender plays.csv --item song --output songs.fm
    """
    files, side_files = options.parse_side_tables(files, side_table)
    options.check_output(output, files, *side_files.values())
    from fieldwise import FMRecommender

    params["context"] = list(filter(None, context)) if context else "auto"
    params["verbose"] = verbose or options.should_show_bar(quiet)
    recommender = FMRecommender(user=user, item=item, weight=weight, n_jobs=n_jobs, **params)
    recommender.fit(files, side_tables=side_files).set_params(verbose=False).save(output)
    print_model(recommender, output, as_json)
