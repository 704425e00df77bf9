"""Model files and pickles whose content is wrong though their checksum is right.

`.ci/matrix checked` runs these with bounds checks, where a kernel that leaves its arrays raises
`IndexError`.
"""

import pickle
from functools import reduce
from operator import getitem

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import damage, zoo

from fieldwise import ModelFileError, load
from fieldwise.archive import read_archive, write_archive

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*new indices")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fm"


def attempt(call, argument):
    """The result, or None after a refusal."""
    try:
        return call(argument)
    except (ValueError, TypeError, MemoryError) as error:
        cause = error
        while cause := cause.__context__:
            assert str(cause) not in ("index is out of bounds", "vector out of bounds")


@pytest.mark.parametrize("name", damage.MODELS)
def test_a_damaged_file_is_refused_or_can_be_used(name, path):
    estimator, rows, targets = damage.MODELS[name]()
    estimator.save(path)
    uses, content = damage.uses(path, rows, targets), read_archive(path)
    assert {"predict", "summary"} <= uses.keys()
    damages = [
        (place, value) for place, value in damage.damages(content) if place[0] != "parameters"
    ]
    loaded = []
    for number in np.random.default_rng(0).permutation(len(damages))[:40]:
        write_archive(path, damage.damaged(content, *damages[number]))
        loaded.append(attempt(load, path))
        for use in uses.values() if loaded[-1] else []:
            attempt(use, loaded[-1])
    assert None in loaded and any(loaded)


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("fm", "link/is_probit", True),
        ("fm", "link/low", 0.0),
        ("fm", "fit/best_iteration", 1.0),
        ("fm", "fit/chosen/multipliers", [np.nan, 1]),
        ("als", "spread", {}),
        ("als", "classes/dtype", []),
        ("als", "encoder/field_names", ["x0", "x1", "x1"]),
        ("als", "encoder/centres", np.full(3, 1e38)),
        ("als", "fit/chosen/l2", "high"),
        ("mcmc", "fit/chosen/model", "poly2"),
        ("mcmc", "fit/chosen/left_out", ["nothing"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_that_only_a_later_call_would_meet_is_refused_at_once(name, place, value, path):
    content = read_archive(damage.SAVED / f"{name}.fm")
    write_archive(path, damage.damaged(content, place.split("/"), value))
    with pytest.raises(ModelFileError, match=r"model\.fm is damaged"):
        load(path)


@pytest.mark.parametrize(
    ("place", "change"),
    [
        ("trees/positions", lambda array: array[:-1]),
        ("trees/positions", lambda array: array * np.inf),
        ("trees/parts", lambda array: array + 1),
        ("trees/parts", lambda array: array - 1),
        ("trees/parts", lambda array: array.astype("i8")),
        ("trees/thresholds", lambda array: array[:, :2]),
        ("trees/thresholds", lambda array: array * np.nan),
        ("trees/leaves", lambda array: array[:-1]),
        ("trees/leaves", lambda array: array[..., :1]),
        ("trees", lambda trees: None),
        ("background/leaf_counts", lambda array: None),
        ("background/leaf_counts", lambda array: array[:-1]),
        ("background/leaf_counts", np.zeros_like),
    ],
)
def test_trees_that_do_not_fit_are_refused(place, change, path):
    zoo.case("linear trees").estimator.save(path)
    content, keys = read_archive(path), place.split("/")
    write_archive(path, damage.damaged(content, keys, change(reduce(getitem, keys, content))))
    with pytest.raises(ModelFileError, match="does not fit"):
        load(path)


def test_partial_fit_names_a_samplers_array_that_is_cut_short(path):
    _, rows, targets = damage.MODELS["mcmc"]()
    content = read_archive(damage.SAVED / "mcmc.fm")
    for name in ["cross_counts", "cross_sizes", "noise_evidence", "calibration", "blend"]:
        short = content["fit"]["state"][name][:-1]
        write_archive(path, damage.damaged(content, ("fit", "state", name), short))
        with pytest.raises(ModelFileError, match=r"training state is damaged.*does not fit"):
            load(path).partial_fit(rows, targets)


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("mcmc", ["model", "crosses", "columns"]),
        ("mcmc_history", ["model", "encoder", "sides", 0, "rows", "features"]),
        ("fwfm", ["model", "encoder", "fields"]),
        ("recommender", ["model", "user_items", "indices"]),
    ],
)
def test_a_pickle_with_a_damaged_index_is_refused(name, route):
    def step(parent, key):
        return getitem(parent, key) if isinstance(key, int) else getattr(parent, key)

    estimator = load(damage.SAVED / f"{name}.fm")
    reduce(step, route, estimator._fit).flat[-1] = 30_000
    with pytest.raises(ValueError, match=r"does not fit|must be <"):
        pickle.loads(pickle.dumps(estimator))


@pytest.mark.parametrize("name", ["mcmc", "poly2", "fwfm", "deepfm"])
def test_writing_to_attributes_or_changing_settings_changes_no_score(name):
    estimator, rows, _ = damage.MODELS[name]()
    before = estimator.raw_score(rows)
    for attribute in [key for key in dir(estimator) if key.endswith("_") and key[0] != "_"]:
        value = getattr(estimator, attribute, None)
        if isinstance(value, np.ndarray) and value.dtype.kind in "if" and value.flags.writeable:
            value[...] = 30_000
        with pytest.raises(AttributeError):
            setattr(estimator, attribute, None)
    estimator.set_params(n_factors=500, fields=[9000] * 3, hash_size=2)
    assert_array_equal(estimator.raw_score(rows), before)
