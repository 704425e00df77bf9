"""The `fieldwise` command. Commands import the library when they run, so that help is instant."""

import atexit
import gc
import os
import signal
import sys
import warnings
from typing import Annotated, Any

import typer

import fieldwise
from fieldwise.cli.convert import convert
from fieldwise.cli.embed import embed
from fieldwise.cli.evaluate import evaluate
from fieldwise.cli.explain import explain
from fieldwise.cli.export import export
from fieldwise.cli.importing import import_
from fieldwise.cli.inspecting import inspect
from fieldwise.cli.predict import predict
from fieldwise.cli.recommend import recommend
from fieldwise.cli.split import split
from fieldwise.cli.train import train
from fieldwise.cli.train_recommender import train_recommender

app = typer.Typer(
    help="Factorization machines for tables of ids: fast, accurate and with no tuning.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    train,
    predict,
    evaluate,
    explain,
    embed,
    inspect,
    export,
    convert,
    import_,
    train_recommender,
    recommend,
    split,
):
    app.command(command.__name__.rstrip("_").replace("_", "-"))(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print("fieldwise", fieldwise.__version__)
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if arguments is not None:
        return _run(arguments)
    # Searching the libraries' objects for cycles, at import and at exit, is slow.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # A `kill` then unwinds like Ctrl-C, which removes drafts and temporary files.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        status = _run(sys.argv[1:])
    except SystemExit as stop:
        if stop.code != 128 + signal.SIGTERM:
            raise
        status = stop.code
    if status in (128 + signal.SIGINT, 128 + signal.SIGTERM):
        # Python's own exit would wait for the sort, compilation or pipe that the fit was left in.
        atexit._run_exitfuncs()
        os._exit(status)
    return status


def _run(arguments: list[str]) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where: _say("warning", message)
            return app(arguments or ["--help"], "fieldwise", standalone_mode=False) or 0
    except typer.TyperException as error:
        _say("error", f"{error.format_message()} See --help.")
        return error.exit_code
    except (ValueError, TypeError, OSError, MemoryError, NotImplementedError, ImportError) as error:
        _say("error", str(error) or type(error).__name__)
        return 1


def _say(kind: str, message: Any) -> None:
    # Control characters from a file must not reach the terminal.
    line = " ".join(str(message).splitlines())
    printable = "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
    print(f"fieldwise: {kind}: {printable}", file=sys.stderr)
