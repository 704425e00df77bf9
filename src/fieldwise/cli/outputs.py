"""Check where a command is to write, before it does any work."""

import os
from collections.abc import Iterable
from pathlib import Path


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    folder = output.resolve().parent
    if output.is_dir():
        raise IsADirectoryError(f"cannot write {output}: it is a folder")
    if not folder.is_dir():
        raise FileNotFoundError(f"cannot write {output}: the folder {folder} does not exist")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write {output}: the folder {folder} is read-only")
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise ValueError(f"cannot write {output}: it is an input of this command")
