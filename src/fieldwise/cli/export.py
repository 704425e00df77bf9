"""`fieldwise export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from fieldwise.cli import options
from fieldwise.cli.outputs import check_output
from fieldwise.progress import show_progress


def export(
    model: options.ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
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
    check_output(output, [model])
    from fieldwise.archive import write_archive
    from fieldwise.persistence.inference import open_model_file, restore_model_and_task

    with open_model_file(model) as content:
        fitted, task = restore_model_and_task(content)
        content["fit"]["state"] = {}
    if not is_onnx:
        write_archive(output, content)
        return
    from fieldwise.exporting.export import write_onnx

    with show_progress(options.shows_bar(quiet), "Exporting"):
        write_onnx(fitted, task.classes, output, sparse)
