"""Time a new process that fits and predicts the sample table, with and without cached kernels.

python -m benchmarks.startup
"""

import tempfile

from benchmarks.measure import run_script
from benchmarks.report import print_table

_IMPORTS = "import pandas, sklearn.linear_model"
_FIT = """
import pandas, fieldwise
table = pandas.read_csv("examples/clicks.csv")[:1000]
fieldwise.FMClassifier({}, random_state=0).fit(table, "click").predict_proba(table)
"""


def seconds(program: str, cache: str) -> float:
    only_there = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    return run_script(program, NUMBA_CACHE_DIR=cache, **only_there).seconds


if __name__ == "__main__":
    rows = [["", "first ever, s", "cached, s", "beyond importing scikit-learn and pandas, s"]]
    for settings in ("solver='auto'", "model='fm', solver='adagrad'", "model='ffm'"):
        with tempfile.TemporaryDirectory() as cache:
            first = seconds(_FIT.format(settings), cache)
            programs = _FIT.format(settings), _IMPORTS
            pairs = [[seconds(program, cache) for program in programs] for _ in range(3)]
        warm, imports = map(min, zip(*pairs, strict=True))
        rows.append([settings, f"{first:.1f}", f"{warm:.2f}", f"{warm - imports:.2f}"])
    print_table(rows)
