"""Check where a command is to write before it does any work, and print its result."""

import json
import math
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fieldwise.atomic import check_output_path
from fieldwise.files.source import STANDARD_STREAM


def check_output(output: Path, inputs: Iterable[Path | None], may_be_stream: bool = False) -> None:
    if output == STANDARD_STREAM:
        if not may_be_stream:
            raise ValueError("a model cannot go to standard output: give --output a file's name")
        return
    target = check_output_path(output)
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise type(error)(f"cannot write {output}: {error.strerror}") from None
    if target.exists() and any(_is_same(target, path) for path in inputs if path):
        raise ValueError(f"cannot write {output}: it is an input of this command")


def _is_same(output: Path, source: Path) -> bool:
    if source == STANDARD_STREAM:  # which may be redirected from a file
        return os.path.samestat(output.stat(), os.fstat(sys.stdin.fileno()))
    return source.exists() and output.samefile(source)


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(_plain(content), indent=2))


def _plain(value: Any) -> Any:
    """JSON has no NaN, and takes none of NumPy's types."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)
