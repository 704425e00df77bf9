"""`fieldwise import`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from fieldwise.cli.describing import print_model
from fieldwise.cli.options import AsJson, ModelOutput
from fieldwise.cli.outputs import check_output


def import_(
    model: Annotated[Path, typer.Argument(help="The other tool's model file.", metavar="MODEL")],
    tool: Annotated[
        Literal["libfm", "libffm", "xlearn"],
        typer.Option(help="The tool that wrote it.", case_sensitive=False),
    ],
    output: ModelOutput,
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
    as_json: AsJson = False,
) -> None:
    """Turn a libFM, libffm or xLearn model into a fieldwise model that predicts the same."""
    check_output(output, [model])
    from fieldwise import import_model

    estimator = import_model(
        model, tool, task=task, normalized=normalized, method=method, target_range=target_range
    )
    estimator.save(output)
    print_model(estimator, output, as_json)
