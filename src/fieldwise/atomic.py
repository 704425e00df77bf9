"""Atomic writes: a file is replaced whole or not at all."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_output_path(path: str | os.PathLike[str]) -> Path:
    """Return the file that writing to `path` makes or replaces, or raise if it cannot be one."""
    target = Path(path).resolve()  # through links, so that a link stays a link
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    return target


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary file to write, which replaces `path` only if the block succeeds."""
    target = check_output_path(path)
    temporary = target.with_name(f".{uuid.uuid4().hex[:12]}.{target.name[-100:]}")
    try:
        temporary.touch()
    except OSError as error:  # its message would name the temporary file
        raise type(error)(f"cannot write {path}: {error.strerror}") from None
    try:
        mode = (target if target.exists() else temporary).stat().st_mode
        temporary.chmod(mode | 0o600)  # a private file stays private, also while it is written
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        temporary.replace(target)
    except OSError as error:
        if error.errno in _DISK_FULL_ERRORS:  # other errors may concern what the block reads
            raise OSError(f"cannot write {path}: {os.strerror(error.errno)}") from None
        raise
    finally:
        temporary.unlink(missing_ok=True)
