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
from fieldwise.cli.data import convert, split
from fieldwise.cli.explain import embed, explain
from fieldwise.cli.models import export, import_, inspect
from fieldwise.cli.predict import evaluate, predict, recommend
from fieldwise.cli.train import train, train_recommender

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


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print("fieldwise", fieldwise.__version__)
        raise typer.Exit


@app.callback()
def _accept_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if arguments is not None:
        return _run(arguments)
    # Garbage collection of the libraries' many objects would slow down imports and the exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # A `kill` then unwinds like Ctrl-C, which removes partial outputs and temporary files.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        status = _run(sys.argv[1:])
    except SystemExit as stop:
        if stop.code != 128 + signal.SIGTERM:
            raise
        status = stop.code
    if status in (128 + signal.SIGINT, 128 + signal.SIGTERM):
        # A normal exit would wait for the fit's thread, which may be in a long sort, compilation
        # or read from a pipe.
        atexit._run_exitfuncs()
        os._exit(status)
    return status


def _run(arguments: list[str]) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where: _print_message("warning", message)
            return app(arguments or ["--help"], "fieldwise", standalone_mode=False) or 0
    except typer.TyperException as error:
        _print_message("error", f"{error.format_message()} See --help.")
        return error.exit_code
    except (ValueError, TypeError, OSError, MemoryError, NotImplementedError, ImportError) as error:
        _print_message("error", str(error) or type(error).__name__)
        return 1


def _print_message(kind: str, message: Any) -> None:
    # Control characters from a file must not reach the terminal.
    line = " ".join(str(message).splitlines())
    printable = "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
    print(f"fieldwise: {kind}: {printable}", file=sys.stderr)
