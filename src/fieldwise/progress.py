"""Tell the user how a fit is going, on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fieldwise.interrupts import raise_if_cancelled

_MOST_SILENT_SECONDS = 5


class Progress:
    """Says nothing."""

    def start(self, label: str, total: int, unit: str = "") -> None:
        """Begin a stage of `total` steps, such as rows, or bytes if `unit` is "B"."""

    def advance(self, steps: int) -> None:
        """Count steps of the stage; called from any thread."""
        raise_if_cancelled()

    def report(self, figures: dict[str, float]) -> None:
        """Show an entry of the history."""

    def note(self, text: str) -> None:
        """Show one line of text."""

    def compiling(self, is_under_way: bool) -> None:
        """Explain a wait for kernels that are not on disk yet."""


def _as_text(figures: dict[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.5g}" for name, value in figures.items())


def _as_rate(per_second: float, unit: str) -> str:
    thousands = sum(per_second >= size for size in (1e3, 1e6, 1e9))
    return f"{per_second / 1000**thousands:.3g} {['', 'k', 'M', 'G'][thousands]}{unit}/s"


class _Lines(Progress):
    has_compiled = False

    def start(self, label: str, total: int, unit: str = "") -> None:
        self.label, self.total, self.done, self.last_line = label, total, 0, time.monotonic()

    def advance(self, steps: int) -> None:
        super().advance(steps)
        self.done += steps
        if time.monotonic() - self.last_line >= _MOST_SILENT_SECONDS:
            self.note(f"{self.label}: {min(1, self.done / max(1, self.total)):.0%}")

    def report(self, figures: dict[str, float]) -> None:
        self.note(f"{self.label}: {_as_text(figures)}")

    def compiling(self, is_under_way: bool) -> None:
        if not self.has_compiled:
            self.note("Compiling kernels, on first use only")
        self.has_compiled = True

    def note(self, text: str) -> None:
        self.last_line = time.monotonic()
        print(text, file=sys.stderr)


class _Bar(Progress):
    def __init__(self, display: Any, label: str) -> None:
        self.display = display
        self.task = display.add_task(label, total=None, figures="", unit="", note="")

    def start(self, label: str, total: int, unit: str = "") -> None:
        self.display.reset(
            self.task, description=label, total=total, unit=unit, figures="", note=""
        )

    def advance(self, steps: int) -> None:
        super().advance(steps)
        self.display.advance(self.task, steps)

    def report(self, figures: dict[str, float]) -> None:
        shown = {name: value for name, value in figures.items() if name.startswith("validation")}
        self.display.update(self.task, figures=_as_text(shown))

    def note(self, text: str) -> None:
        self.display.console.print(text, markup=False, highlight=False)

    def compiling(self, is_under_way: bool) -> None:
        self.display.update(self.task, note="compiling for first use" if is_under_way else "")


@contextmanager
def _told_of_compiling(progress: Progress) -> Iterator[Progress]:
    from numba.core import event  # slow to import

    class Listener(event.Listener):
        depth = 0  # a kernel's pieces compile within it

        def on_start(self, _: Any) -> None:
            self.depth += 1
            progress.compiling(True)

        def on_end(self, _: Any) -> None:
            self.depth -= 1
            progress.compiling(self.depth > 0)

    with event.install_listener("numba:compile", Listener()):
        yield progress


@contextmanager
def show_progress(verbose: bool | int, label: str = "Reading columns") -> Iterator[Progress]:
    """A bar on a terminal, lines of text elsewhere, or nothing unless `verbose`."""
    if not verbose:
        yield Progress()
    elif not sys.stderr.isatty():
        with _told_of_compiling(_Lines()) as lines:
            yield lines
    else:
        with _display() as display, _told_of_compiling(_Bar(display, label)) as bar:
            yield bar


def _display() -> Any:
    from rich import progress  # slow to import
    from rich.console import Console

    class Rate(progress.ProgressColumn):
        def render(self, task: Any) -> str:
            return _as_rate(task.speed, task.fields["unit"]) if task.speed else ""

    class Remark(progress.ProgressColumn):
        def render(self, task: Any) -> str:
            return task.fields["note"] or task.fields["figures"]

    columns = [*progress.Progress.get_default_columns(), Rate(), Remark()]
    # Results stay on standard output, wherever that leads.
    return progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    )
