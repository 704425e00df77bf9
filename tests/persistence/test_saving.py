"""Saving and loading estimators, and refusing files that are not whole."""

import pickle
import shutil
from functools import reduce
from operator import getitem

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file
from support import damage, samples
from support.processes import run_python

from fieldwise import ModelFileError, archive, load

TABLE, Y = samples.clicks(200)
MATRIX = np.random.default_rng(0).normal(5, 3, (200, 3))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fm"


def test_a_new_process_predicts_the_same_from_a_file_and_a_pickle(path, tmp_path):
    table = samples.with_tags(TABLE).assign(day=pd.date_range("2020", periods=200))
    estimator = samples.regressor(continuous=["price"], hash_size=64).fit(table, 1e6 + 1e3 * Y)
    estimator.save(path)
    (tmp_path / "pickled").write_bytes(pickle.dumps((estimator, table, estimator.predict(table))))
    script = """
        import pickle, fieldwise
        pickled, table, expected = pickle.load(open("pickled", "rb"))
        for model in (pickled, fieldwise.load("model.fm")):
            print((model.predict(table) == expected).all())
    """
    assert run_python(script, folder=tmp_path, PYTHONHASHSEED="7").stdout.split() == ["True"] * 2


def test_settings_history_and_summary_are_kept(path):
    settings = {"class_weight": {"a": 1, "b": 2}, "fields": ["x", "y", "x"], "l2": np.float32(2)}
    estimator = samples.classifier(**settings).fit(MATRIX, np.array(["a", "b"])[Y])
    estimator.save(path)
    loaded = load(path)
    assert loaded.get_params() == estimator.get_params()
    assert (loaded.history_, loaded.summary()) == (estimator.history_, estimator.summary())
    assert_array_equal(loaded.predict_proba(MATRIX), estimator.predict_proba(MATRIX))


def test_a_wrong_path_is_named(path):
    with pytest.raises(FileNotFoundError, match=r"model\.fm: there is no such file"):
        load(path)
    with pytest.raises(FileNotFoundError, match="it is a folder"):
        load(path.parent)


def test_a_file_cut_short_or_with_any_bit_changed_is_refused(path):
    samples.classifier().fit(TABLE, Y).save(path)
    whole = path.read_bytes()
    for at in range(0, len(whole), 29):
        flipped = whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]
        for damaged in (whole[:at], flipped):
            path.write_bytes(damaged)
            with pytest.raises(ModelFileError, match=r"model\.fm"):
                load(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not a fieldwise model"),
        ({"fieldwise_format": "3"}, "format 3, and this fieldwise reads formats 1 to 2: upgrade"),
        ({"fieldwise_format": "10"}, "format 10.*upgrade"),
    ],
)
def test_other_safetensors_files_are_refused(path, metadata, message):
    save_file({"weights": np.zeros(3)}, path, metadata)
    with pytest.raises(ModelFileError, match=message):
        load(path)


def rewrite(path, place, change):
    """Change one item of a model file, and give the file a valid checksum."""
    content = archive.read_archive(path)
    *parents, last = [int(key) if key.isdigit() else key for key in place.split("/")]
    parent = reduce(getitem, parents, content)
    parent[last] = change(parent[last]) if callable(change) else change
    archive.write_archive(path, content)


def truncate(array):
    return array[:-1]


@pytest.mark.parametrize(
    ("model", "data", "place", "change"),
    [
        ("fm", TABLE, "estimator", "os.system"),
        ("fm", TABLE, "classes/labels", [0, 1, 2]),
        ("fm", TABLE, "parameters/n_jobs", "many"),
        ("fm", TABLE, "link/loss", "hinge"),
        ("fm", TABLE, "link/n_outputs", 1.0),
        ("fm", TABLE, "link/scale", -1),
        ("fm", TABLE, "weights/kind", "ffm"),
        ("fm", TABLE, "weights/n_factors", 17),
        ("fm", TABLE, "weights/linear", truncate),
        ("fm", TABLE, "weights/vectors", lambda array: array.astype("f8")),
        ("fm", TABLE, "weights/intercept", lambda array: array * np.nan),
        ("fwfm", TABLE, "weights/shared", lambda array: array[:, 1:]),
        ("poly2", TABLE, "weights/pair_keys", lambda keys: keys + 1000),
        ("poly2", TABLE, "weights/pair_keys", lambda keys: keys[[0] * len(keys)]),
        ("poly2", TABLE, "weights/pair_weights", truncate),
        ("fm", TABLE, "encoder/parts", truncate),
        ("fm", TABLE, "encoder/parts/0/ids", truncate),
        ("fm", TABLE, "encoder/parts/0/ids", lambda ids: ids.to_pylist()),
        ("fm", TABLE, "encoder/parts/1/ids", lambda ids: pa.array([1] * len(ids))),
        ("fm", TABLE, "encoder/parts/2/column", "user"),
        ("fm", TABLE, "encoder/parts/3/knots", lambda knots: knots[::-1]),
        ("fm", TABLE, "encoder/parts/3/reading", "number of ms"),
        ("fm", TABLE, "encoder/parts/3/reading", "decade"),
        ("ffm", MATRIX, "encoder/fields", lambda fields: fields + 1),
        ("fm", MATRIX, "encoder/scales", truncate),
        ("fm", MATRIX, "encoder/centres", lambda array: array * np.nan),
        ("fm", TABLE, "fit/solver", "adam"),
        ("fm", TABLE, "fit/best_iteration", 1000),
        ("fm", TABLE, "fit/history", lambda history: [{"train_loss": "low"}] * len(history)),
        ("fm", TABLE, "fit/state/counts", "many"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_inconsistent_file_is_refused_despite_its_checksum(path, model, data, place, change):
    samples.classifier(model=model).fit(data, Y).save(path)
    rewrite(path, place, change)
    with pytest.raises(ModelFileError, match=r"model\.fm is damaged"):
        load(path)


@pytest.mark.parametrize("model", ["poly2", "fwfm"])
def test_partial_fit_names_a_damaged_training_state(path, model):
    estimator = samples.classifier(model=model, solver="ftrl").fit(TABLE, Y)
    estimator.save(path)
    state = archive.read_archive(path)["fit"]["state"]
    for name, array in state.items():
        changes = [{name: array[None]}, {name: array.astype("f2")}, {}]
        if array.size and array.dtype.kind == "f":
            changes += [{name: truncate(array)}, {name: array * np.nan}]
        for change in changes:
            rewrite(path, "fit/state", {key: state[key] for key in state if key != name} | change)
            loaded = load(path)
            with pytest.raises(ValueError, match=f"training state is damaged: '{name}'"):
                loaded.partial_fit(TABLE, Y)
            assert_array_equal(loaded.raw_score(TABLE), estimator.raw_score(TABLE))


@pytest.mark.parametrize(
    ("name", "place", "required"),
    [
        ("mcmc", "link", "loss"),
        ("mcmc", "crosses", "members"),
        ("mcmc", "spread", "noise"),
        ("mcmc", "background", "strays"),
        ("mcmc", "encoder/parts/0", "is_list"),
        ("mcmc", "fit", "history"),
        ("fwfm", "encoder", "scales"),
        ("fnn", "network/layers/0", "biases"),
    ],
)
def test_a_file_with_an_unknown_or_a_missing_key_is_refused(path, name, place, required):
    for change in (
        lambda item: item | {"unknown": 1},
        lambda item: {key: value for key, value in item.items() if key != required},
    ):
        shutil.copy(damage.SAVED / f"{name}.fm", path)
        rewrite(path, place, change)
        with pytest.raises(ModelFileError, match=r"model\.fm is damaged"):
            load(path)


def test_a_model_is_never_pickled_without_validation():
    script = """
        import pickle
        from fieldwise.model.model import Model
        from fieldwise.model.network import Network
        for model in (Model(None, None, None), Network(Model(None, None, None), [], 0.0)):
            try:
                pickle.dumps(model)
            except TypeError as error:
                print("fieldwise.persistence.model" in str(error))
    """
    assert run_python(script).stdout.split() == ["True"] * 2


def test_a_model_that_would_not_load_is_not_saved(path):
    with pytest.raises(ValueError, match="not fitted"):
        samples.classifier().save(path)
    with pytest.raises(ValueError, match="n_jobs must be"):
        samples.classifier().fit(TABLE, Y).set_params(n_jobs="many").save(path)
    assert not path.exists()
