"""Write a file whole or not at all."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_output_path(path: str | os.PathLike[str]) -> Path:
    """The file that writing to `path` makes or replaces."""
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
    """Yield a draft to write, which takes the place of `path` only if the block succeeds."""
    target = check_output_path(path)
    draft = target.with_name(f".{uuid.uuid4().hex[:12]}.{target.name[-100:]}")
    try:
        draft.touch()
    except OSError as error:  # its message would name the draft
        raise type(error)(f"cannot write {path}: {error.strerror}") from None
    try:
        mode = (target if target.exists() else draft).stat().st_mode
        draft.chmod(mode | 0o600)  # a private file stays private, also while it is written
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)
        draft.replace(target)
    except OSError as error:
        if error.errno in _NO_ROOM:  # others may be about what the block reads
            raise OSError(f"cannot write {path}: {os.strerror(error.errno)}") from None
        raise
    finally:
        draft.unlink(missing_ok=True)
