import numpy as np
from support.processes import run_python

from fieldwise import FMClassifier, load_scorer


def test_a_scorer_starts_without_the_slowest_imports(tmp_path):
    table = {"shop_id": np.arange(60) % 5, "city": ["a", "b", "c"] * 20, "price": np.arange(60) / 7}
    FMClassifier("fm", solver="adagrad").fit(table, np.arange(60) % 2).save(path := tmp_path / "m")
    load_scorer(path)  # compiling would import more
    script = """
        import sys, fieldwise
        fieldwise.load_scorer(sys.argv[1]).predict_proba_one(dict(shop_id=1, city="z", price=2.5))
        print(*{"pandas", "scipy.special", "sklearn"} & set(sys.modules))
    """
    assert run_python(script, path).stdout.split() == []
