"""Load and describe model files, and the commands on them: `inspect`, `export` and `import`."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fieldwise.cli import options
from fieldwise.files.source import Files
from fieldwise.progress import show_progress

if TYPE_CHECKING:
    from fieldwise.model.model import Model
    from fieldwise.recommend.requests import Request
    from fieldwise.training.task import Task


def inspect(model: options.ModelPath, as_json: options.AsJson = False) -> None:
    """Show a model's settings, fields and size."""
    from fieldwise import load
    from fieldwise.estimators.summary import align_lines

    estimator = load(model)
    description = _describe_model(estimator, model)
    if as_json:
        print_json(description)
        return
    settings = {name: f"{value!r:.80}" for name, value in description["settings"].items()}
    sizes = {
        "weights": f"{description['n_weights']:,}",
        "file": f"{description['file_bytes']:,} bytes",
    }
    print(estimator.summary(), "Size", *align_lines(sizes), sep="\n")
    if settings:
        print("Settings", *align_lines(settings), sep="\n")


def export(
    model: options.ModelPath,
    output: Annotated[Path, options.output_option("The file to write.")],
    to: Annotated[
        Literal["onnx", "fieldwise"] | None,
        typer.Option(help="By default onnx if the output ends in .onnx.", show_default=False),
    ] = None,
    sparse: Annotated[
        bool, typer.Option("--sparse", help="For ONNX: take a matrix as indices and values.")
    ] = False,
    quiet: options.Quiet = False,
) -> None:
    """Write a model for serving: as an ONNX graph, or as a model file without training state."""
    is_onnx = to == "onnx" if to else output.suffix.lower() == ".onnx"
    if not (to or is_onnx or output.suffix == model.suffix):
        raise ValueError(f"the name {output.name} does not tell the format: set --to")
    if not is_onnx:
        options.refuse("a model file: it is for ONNX", sparse=sparse)
    options.check_output(output, model)
    from fieldwise.archive import write_archive
    from fieldwise.persistence.inference import open_model_file, restore_model_and_task

    with open_model_file(model) as content:
        fitted, task = restore_model_and_task(content)
        content["fit"]["state"] = {}
    if not is_onnx:
        write_archive(output, content)
        return
    from fieldwise.exporting.export import write_onnx

    with show_progress(options.should_show_bar(quiet), "Exporting"):
        write_onnx(fitted, task.classes, output, sparse)


def import_(
    model: Annotated[Path, typer.Argument(help="The other tool's model file.", metavar="MODEL")],
    tool: Annotated[
        Literal["libfm", "libffm", "xlearn"],
        typer.Option(help="The tool that wrote it.", case_sensitive=False),
    ],
    output: options.ModelOutput,
    task: Annotated[
        Literal["binary", "regression"] | None,
        typer.Option(help="For libFM, and xLearn's text models."),
    ] = None,
    normalized: Annotated[
        bool | None,
        typer.Option(
            help="For xLearn: whether it was trained without --no-norm.", show_default=False
        ),
    ] = None,
    method: Annotated[
        Literal["sgd", "sgda", "als"] | None, typer.Option(help="For libFM's classifiers.")
    ] = None,
    target_range: Annotated[
        tuple[float, float] | None,
        typer.Option(help="For libFM's regression: the training targets'.", metavar="LOW HIGH"),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Turn a libFM, libffm or xLearn model into a fieldwise model that predicts the same."""
    options.check_output(output, model)
    from fieldwise import import_model

    estimator = import_model(
        model, tool, task=task, normalized=normalized, method=method, target_range=target_range
    )
    estimator.save(output)
    print_model(estimator, output, as_json)


def load_model(
    path: Path, side_files: dict[str, Files], may_be_network: bool = False
) -> tuple[Model, Task]:
    """Load a model to score with, without scikit-learn. `side_files` replace its side tables."""
    from fieldwise.files.tables import load_side_tables
    from fieldwise.persistence.inference import open_model_file, restore_model_and_task

    with open_model_file(path) as content:
        model, task = restore_model_and_task(content, may_be_network)
    return model.with_side_tables(load_side_tables(side_files, model.encoder) or None), task


def load_recommender(path: Path, side_files: dict[str, Files], n_threads: int) -> Request:
    """Load a recommender to query, without scikit-learn. `side_files` add to its side tables."""
    from fieldwise.persistence.inference import open_model_file
    from fieldwise.persistence.recommender import restore_recommender
    from fieldwise.recommend.requests import Request

    with open_model_file(path) as content:
        fit = restore_recommender(content)
    return Request.from_fit(fit, side_files, n_threads)


def is_recommender(estimator: Any) -> bool:
    return hasattr(estimator, "similar_items")


def print_model(estimator: Any, path: Path, as_json: bool) -> None:
    if as_json:
        print_json(_describe_model(estimator, path))
    else:
        print(estimator.summary())


def _describe_model(estimator: Any, path: Path) -> dict[str, Any]:
    """Describe a model for `--json`, with only the settings that differ from the defaults."""
    defaults = type(estimator)().get_params()
    describe = _describe_recommender if is_recommender(estimator) else _describe_predictor
    return describe(estimator) | {
        "file_bytes": path.stat().st_size,
        "settings": {
            name: value
            for name, value in estimator.get_params(deep=False).items()
            if repr(value) != repr(defaults[name])
        },
        "history": estimator.history_,
    }


def _describe_predictor(estimator: Any) -> dict[str, Any]:
    from fieldwise.estimators.base import get_fit
    from fieldwise.model.network import get_embedding_model

    model, task = get_fit(estimator).model, estimator._task
    fm = get_embedding_model(model)
    weights = fm.weights
    arrays = [weights.intercept, weights.linear, weights.factors, weights.pair_weights]
    arrays += [fm.crosses.weights] if fm.crosses else []
    arrays += [fm.trees.leaves] if fm.trees else []
    arrays += [array for layer in getattr(model, "layers", []) for array in layer]
    return {
        "task": "regression" if task.classes is None else "classification",
        "target": task.target,
        "classes": task.classes,
        "loss": task.link.loss,
        "model": estimator.model_,
        "solver": estimator.solver_,
        "n_factors": weights.n_factors,
        "n_features": weights.n_features,
        "n_trees": len(fm.trees.columns) if fm.trees else 0,
        "n_weights": sum(array.size for array in arrays),
        "fields": model.encoder.describe(),
        "best_iteration": estimator.best_iteration_,
    }


def _describe_recommender(recommender: Any) -> dict[str, Any]:
    from fieldwise.estimators.base import get_fit

    fit = get_fit(recommender)
    return {"task": "recommendation", **fit.sizes, "chosen": fit.settings, "fields": fit.columns}


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(_to_json_value(content), indent=2))


def _to_json_value(value: Any) -> Any:
    """Convert NumPy's types to Python's, and NaN and infinities, which JSON lacks, to None."""
    if isinstance(value, dict):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)
