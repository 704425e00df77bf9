"""Time every public operation on generated inputs, beside the fastest peer where there is one.

    pip install -r benchmarks/requirements.txt
    python -m benchmarks.operations
    python -m benchmarks.operations --only "^predict" --shapes mixed dense --redo

Results are kept in `--work`, so a run does only what is missing, and prints all that was selected.

Shapes   mixed (10 raw columns), ratings (2 ids), dense (a matrix of 10 reals), ids (10 million
         distinct texts) and plays (implicit feedback) have 5 million rows when large. wide (200
         fields), lists (100 ids a row) and classes (20 classes, 10 fields) have 50 million cells.
         A tenth of that shows the growth, and small is 1,000 rows. Whatever takes over 5 CPU
         seconds on the tenth is not run on the large input.
Passes   2 epochs or 6 sweeps, with 7 factors; networks get 1 epoch, and recommenders 23 factors.
         Lists and single rows are for 2,000 users, items or rows.
Seconds  Wall-clock on all cores with the kernels loaded: the best of up to five runs in a second.
         Each run has a freshly loaded model. Names with `$` are commands, timed as whole processes.
MB       Peak resident memory beyond the rows and the model; for a command, of its process.
Peers    Their time over ours. xLearn is timed without its process's start, and from libffm text;
         myFM and implicit get a ready matrix. CatBoost has 100 trees, a tenth of its default.

The exit status is 1 if an operation fails, or if its CPU time or memory grows over 20 times for
10 times the input.
"""

import argparse
import re
import sys

from benchmarks.data.shapes import SHAPES
from benchmarks.measure import in_fresh_process
from benchmarks.operations import running
from benchmarks.operations.catalogue import OPERATIONS
from benchmarks.operations.reporting import print_results
from benchmarks.operations.running import Case
from benchmarks.operations.workload import SIZES
from benchmarks.options import WORK, new_parser
from fieldwise.kernels.threads import resolve_n_jobs

_TOOLS = ("fieldwise", "peers")


def main() -> None:
    options = _parse_options()
    cases = [
        Case(name, shape)
        for name, operation in OPERATIONS.items()
        for shape in operation.shapes
        if shape in options.shapes and re.search(options.only, name)
    ]
    by_tool = {
        "fieldwise": cases,
        "peers": [case._replace(is_peer=True) for case in cases if case.peer],
    }
    step = running.prepare if options.prepare else running.measure
    failures = []
    for size in options.sizes:
        for shape in options.shapes:
            for tool in options.tools:
                due = [
                    case
                    for case in by_tool[tool]
                    if case.shape == shape
                    and (options.redo or not case.result(options.work, size))
                    and not case.is_too_slow(options.work, size)
                ]
                if due:
                    arguments = due, size, options.work
                    failures += (
                        in_fresh_process(step, *arguments, threads=resolve_n_jobs(None)) or []
                    )
    steep = print_results(cases, options.work)
    sys.exit("\n".join([*failures, *(f"{name} outgrows its input" for name in steep)]) or None)


def _parse_options() -> argparse.Namespace:
    parser = new_parser(work=WORK / "operations")
    add = parser.add_argument
    add("--only", default="", help="a regular expression for the operations' names")
    add("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    add("--sizes", nargs="*", choices=SIZES, default=SIZES, help="with none, only print")
    add("--tools", nargs="+", choices=_TOOLS, default=_TOOLS)
    add("--redo", action="store_true", help="measure again what has a result")
    add("--prepare", action="store_true", help="make rows, models and kernels; time nothing")
    return parser.parse_args()


if __name__ == "__main__":
    main()
