"""Print the kept results, what grows faster than its input, and where a peer is ahead."""

from pathlib import Path

from benchmarks.measure import Usage
from benchmarks.operations.running import Case
from benchmarks.operations.workload import SIZES
from benchmarks.report import print_table

_MOST_GROWTH = 20
"""For ten times the input. Outgrowing the CPU's caches alone can double the cost of a row."""
_LEAST_SECONDS, _LEAST_MEGABYTES = 0.02, 20
"""Smaller figures are mostly noise, and count as these."""


def growth(tenth: Usage, large: Usage) -> tuple[float, float]:
    """In CPU time and in memory."""
    return (
        large.cpu_seconds / max(tenth.cpu_seconds, _LEAST_SECONDS),
        large.megabytes / max(tenth.megabytes, _LEAST_MEGABYTES),
    )


def print_results(cases: list[Case], work: Path) -> list[str]:
    """Return the cases that grow too fast."""
    header = ["", "small s", "tenth s", "large s", "MB", "CPU growth", "MB growth"]
    rows, steep, gaps = [[*header, "peer", "small", "tenth", "large", "its MB"]], [], []
    for case in cases:
        name = f"{case.operation} [{case.shape}]"
        ours = [case.result(work, size) for size in SIZES]
        row = [name, *(f"{one.seconds:.3f}" if one else "" for one in ours), _megabytes(ours[-1])]
        factors = growth(*ours[1:]) if all(ours[1:]) else ()
        row += [f"{factor:.0f}x" for factor in factors] or ["", ""]
        if any(factor > _MOST_GROWTH for factor in factors):
            steep.append(name)
        peer = case._replace(is_peer=True)
        theirs = [case.peer and peer.result(work, size) for size in SIZES]
        row.append(case.peer.name if case.peer else "")
        for size, our, their in zip(SIZES, ours, theirs, strict=True):
            row.append(f"{their.seconds / our.seconds:.2f}x" if our and their else "")
            if our and their and their.seconds < our.seconds:
                gaps.append((our.seconds / their.seconds, f"{name}, {size}", our, their))
        rows.append([*row, _megabytes(theirs[-1])])
    print_table(rows)
    if gaps:
        print()
        print_table(
            [["A peer is faster", "by", "our s", "its s"]]
            + [
                [name, f"{ratio:.1f}x", f"{our.seconds:.4f}", f"{their.seconds:.4f}"]
                for ratio, name, our, their in sorted(gaps, reverse=True)
            ]
        )
    return steep


def _megabytes(usage: Usage | None) -> str:
    return f"{usage.megabytes:.0f}" if usage else ""
