"""Slow results kept as JSON files in the work folder."""

import json
from collections.abc import Callable
from pathlib import Path


def cached[T](path: Path, compute: Callable[[], T], refresh: bool = False) -> T:
    if refresh or not path.exists():
        text = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return json.loads(path.read_text())
