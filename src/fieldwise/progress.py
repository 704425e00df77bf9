"""Tell the user how a fit is going, on standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Progress:
    """Says nothing."""

    def start(self, label: str, total: int, unit: str = "") -> None:
        """Begin a stage of `total` steps, such as rows, or bytes if `unit` is "B"."""

    def advance(self, steps: int) -> None:
        """Count steps of the stage; called from any thread."""

    def report(self, figures: dict[str, float]) -> None:
        """Show an entry of the history."""


def _as_text(figures: dict[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.5g}" for name, value in figures.items())


def _as_rate(per_second: float, unit: str) -> str:
    thousands = sum(per_second >= size for size in (1e3, 1e6, 1e9))
    return f"{per_second / 1000**thousands:.3g} {['', 'k', 'M', 'G'][thousands]}{unit}/s"


class _Lines(Progress):
    def start(self, label: str, total: int, unit: str = "") -> None:
        self.label = label

    def report(self, figures: dict[str, float]) -> None:
        print(f"{self.label}: {_as_text(figures)}", file=sys.stderr)


class _Bar(Progress):
    def __init__(self, display: Any) -> None:
        self.display = display
        self.task = display.add_task("Reading columns", total=None, figures="", unit="")

    def start(self, label: str, total: int, unit: str = "") -> None:
        self.display.reset(self.task, description=label, total=total, unit=unit, figures="")

    def advance(self, steps: int) -> None:
        self.display.advance(self.task, steps)

    def report(self, figures: dict[str, float]) -> None:
        shown = {name: value for name, value in figures.items() if name.startswith("validation")}
        self.display.update(self.task, figures=_as_text(shown))


@contextmanager
def showing_progress(verbose: bool | int) -> Iterator[Progress]:
    """A bar on a terminal, a line per epoch elsewhere, or nothing unless `verbose`."""
    if not verbose or not sys.stderr.isatty():
        yield _Lines() if verbose else Progress()
        return
    from rich import progress  # slow to import
    from rich.console import Console

    class Rate(progress.ProgressColumn):
        def render(self, task: Any) -> str:
            return _as_rate(task.speed, task.fields["unit"]) if task.speed else ""

    columns: list[Any] = [
        *progress.Progress.get_default_columns(),
        Rate(),
        "{task.fields[figures]}",
    ]
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as display:
        yield _Bar(display)
