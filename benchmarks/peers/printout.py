"""What a native library prints, with the time at which each line came.

The peers round their own timings to 0.01 or 0.1 s, which is a whole epoch on small data. They
flush every line, though, so the gaps between lines time their phases to a fraction of a
millisecond.
"""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

# A process and not a thread, because a peer may hold the GIL for its whole run.
_STAMPER = """
import sys, time
print("ready", file=sys.stderr, flush=True)
for line in sys.stdin:
    print(time.perf_counter(), line, end="")
"""
_COLOUR = re.compile(r"\x1b\[\d+m")


@dataclass(frozen=True)
class Printout:
    lines: list[tuple[float, str]]

    def times(self, pattern: str) -> list[float]:
        """When each line that matches was printed."""
        return [time for time, _ in self._matches(pattern)]

    def numbers(self, pattern: str) -> list[float]:
        """The pattern's first group, in each line that matches."""
        return [float(match[1]) for _, match in self._matches(pattern)]

    def _matches(self, pattern: str) -> list[tuple[float, re.Match]]:
        found = [(time, match) for time, text in self.lines if (match := re.search(pattern, text))]
        if not found:
            printed = "\n".join(text for _, text in self.lines)
            raise RuntimeError(f"no line like {pattern!r} in the peer's output:\n{printed}")
        return found


def recorded[T](function: Callable[[], T]) -> tuple[Printout, T]:
    """Call `function`, and return what it wrote to standard output, and its result."""
    with tempfile.TemporaryFile("w+") as stamped:
        command = [sys.executable, "-S", "-c", _STAMPER]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=stamped, stderr=pipe) as stamper:
            stamper.stderr.readline()
            terminal = os.dup(1)
            os.dup2(stamper.stdin.fileno(), 1)
            try:
                result = function()
            finally:
                ctypes.CDLL(None).fflush(None)
                os.dup2(terminal, 1)
                os.close(terminal)
        stamped.seek(0)
        lines = [line.rstrip().partition(" ") for line in stamped]
    return Printout([(float(time), _COLOUR.sub("", text)) for time, _, text in lines]), result
