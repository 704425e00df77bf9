"""The options that the benchmark commands share."""

import argparse
import sys
from collections.abc import Collection
from pathlib import Path

WORK = Path.home() / ".cache" / "fieldwise-benchmarks"


def new_parser(parts: Collection[str] = (), work: Path | None = None) -> argparse.ArgumentParser:
    """The running command's docstring is its help."""
    command = sys.modules["__main__"]
    parser = argparse.ArgumentParser(
        prog=f"python -m {command.__spec__.name.removesuffix('.__main__')}",
        description=command.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if parts:
        parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    if work:
        kept = "keeps what is slow to make (default: %(default)s)"
        parser.add_argument("--work", type=Path, default=work, help=kept)
    return parser


def add_data(parser: argparse.ArgumentParser, required: bool = True) -> None:
    layout = "holds NAME/train.parquet and NAME/test.parquet for each public data set"
    parser.add_argument("--data", type=Path, required=required, help=layout)
