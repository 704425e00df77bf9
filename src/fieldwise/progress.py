"""Show the progress of a fit on standard error: a bar on a terminal, and lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from fieldwise.interrupts import raise_if_cancelled

if TYPE_CHECKING:
    import rich.progress

_MAX_SILENT_SECONDS = 5


class Progress:
    """The interface that long work reports to. This base class shows nothing."""

    def start(self, label: str, total: int, unit: str = "") -> None:
        """Begin a stage of `total` steps, such as rows, or bytes if `unit` is "B"."""

    def advance(self, steps: int) -> None:
        """Count steps of the stage, from any thread. Cancelled work stops here."""
        raise_if_cancelled()

    def report(self, metrics: dict[str, float]) -> None:
        """Show an entry of the history, such as an epoch's losses."""

    def note(self, text: str) -> None:
        """Show one line of text."""

    def set_compiling(self, is_compiling: bool) -> None:
        """Explain a wait for kernels that are not in the disk cache yet."""


@contextmanager
def show_progress(verbose: bool | int, label: str = "Reading columns") -> Iterator[Progress]:
    """A bar on a terminal, lines of text elsewhere, or nothing unless `verbose`."""
    progress = Progress()
    with ExitStack() as stack:
        if verbose:
            from fieldwise.kernels.numba_internals import watch_compiler  # slow to import

            if sys.stderr.isatty():
                progress = _Bar(stack.enter_context(_make_display()), label)
            else:
                progress = _Lines()
            stack.enter_context(watch_compiler(progress.set_compiling))
        yield progress


class _Lines(Progress):
    """A line for each report, and a percentage when a stage has been silent for long."""

    has_compiled = False

    def start(self, label: str, total: int, unit: str = "") -> None:
        self.label, self.total, self.done = label, total, 0
        self.last_line_time = time.monotonic()

    def advance(self, steps: int) -> None:
        super().advance(steps)
        self.done += steps
        if time.monotonic() - self.last_line_time >= _MAX_SILENT_SECONDS:
            self.note(f"{self.label}: {min(1, self.done / max(1, self.total)):.0%}")

    def report(self, metrics: dict[str, float]) -> None:
        self.note(f"{self.label}: {_format_metrics(metrics)}")

    def note(self, text: str) -> None:
        self.last_line_time = time.monotonic()
        print(text, file=sys.stderr)

    def set_compiling(self, is_compiling: bool) -> None:
        if not self.has_compiled:
            self.note("Compiling kernels, on first use only")
        self.has_compiled = True


class _Bar(Progress):
    """A progress bar with the speed and the latest validation metrics."""

    def __init__(self, display: rich.progress.Progress, label: str) -> None:
        self.display = display
        self.task = display.add_task(label, total=None, unit="", metrics="", status="")

    def start(self, label: str, total: int, unit: str = "") -> None:
        self.display.reset(
            self.task, description=label, total=total, unit=unit, metrics="", status=""
        )

    def advance(self, steps: int) -> None:
        super().advance(steps)
        self.display.advance(self.task, steps)

    def report(self, metrics: dict[str, float]) -> None:
        shown = {name: value for name, value in metrics.items() if name.startswith("validation")}
        self.display.update(self.task, metrics=_format_metrics(shown))

    def note(self, text: str) -> None:
        self.display.console.print(text, markup=False, highlight=False)

    def set_compiling(self, is_compiling: bool) -> None:
        self.display.update(self.task, status="compiling for first use" if is_compiling else "")


def _make_display() -> rich.progress.Progress:
    from rich import progress  # slow to import
    from rich.console import Console

    class SpeedColumn(progress.ProgressColumn):
        def render(self, task: progress.Task) -> str:
            return _format_speed(task.speed, task.fields["unit"]) if task.speed else ""

    class StatusColumn(progress.ProgressColumn):
        def render(self, task: progress.Task) -> str:
            return task.fields["status"] or task.fields["metrics"]

    columns = [*progress.Progress.get_default_columns(), SpeedColumn(), StatusColumn()]
    # Results stay on standard output, wherever that leads.
    return progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    )


def _format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.5g}" for name, value in metrics.items())


def _format_speed(per_second: float, unit: str) -> str:
    thousands = sum(per_second >= size for size in (1e3, 1e6, 1e9))
    return f"{per_second / 1000**thousands:.3g} {['', 'k', 'M', 'G'][thousands]}{unit}/s"
