"""The `fieldwise` command. Commands import the library when they run, so that help is instant."""

import signal
import sys

import typer

from fieldwise.cli.predict import predict
from fieldwise.cli.train import train

app = typer.Typer(
    help="Factorization machines for tables of ids: fast, accurate and with no tuning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (train, predict):
    app.command(no_args_is_help=True)(command)


def main() -> None:
    # A `kill` then unwinds like Ctrl-C, which removes drafts and temporary files.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="fieldwise")
    except (ValueError, TypeError, OSError, MemoryError) as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        printable = "".join(char if char.isprintable() else repr(char)[1:-1] for char in cause)
        sys.exit(f"fieldwise: error: {printable}")
