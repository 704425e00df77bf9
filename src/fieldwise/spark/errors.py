"""Bring a refusal from an executor to the user as itself, without Spark's page of tracebacks."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException

from fieldwise.encoding.tables import CellError
from fieldwise.model.model import ScoreError

_KINDS = (ValueError, TypeError, MemoryError)
_MARK = re.compile(r'fieldwise raised (\w+) (".*")$', re.MULTILINE)


@contextmanager
def marking_refusals() -> Iterator[None]:
    """On an executor. Row numbers are dropped, since a data frame has none."""
    try:
        yield
    except _KINDS as error:
        kind, text = next(kind for kind in _KINDS if isinstance(error, kind)), str(error)
        if isinstance(error, CellError):
            text = f"column {error.column!r}: {error.problem}"
        elif isinstance(error, ScoreError):
            text = f"a row {error.problem}"
        raise kind(f"fieldwise raised {kind.__name__} {json.dumps(text)}") from None


@contextmanager
def plain_refusals() -> Iterator[None]:
    """On the driver."""
    try:
        yield
    except (Py4JJavaError, PySparkException) as error:
        for name, text in _MARK.findall(str(error)):
            raise next(kind for kind in _KINDS if kind.__name__ == name)(json.loads(text)) from None
        raise
