"""Models of every released format keep loading, and saving writes the keys that they have.

`write_models.py` wrote them.
"""

import json
import re
import runpy
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from fieldwise import FMClassifier, import_model, load
from fieldwise.archive import FORMAT_VERSION, read_archive

FOLDER = Path(__file__).parent
MODELS = sorted(path.relative_to(FOLDER).as_posix() for path in FOLDER.glob("format_*/*.fm"))
CURRENT = sorted(name for name in MODELS if name.startswith(f"format_{FORMAT_VERSION}/"))
OTHER_TOOLS = FOLDER.parent / "persistence" / "other_tools"
DATA_DEPENDENT_KEY = re.compile(r"fit/chosen/(weight|share|power) of ")
"""A stack names only the learners that it keeps."""


def test_every_format_has_models():
    formats = {Path(name).parent.name for name in MODELS}
    assert formats == {f"format_{version}" for version in range(1, FORMAT_VERSION + 1)}


@pytest.mark.parametrize("name", MODELS)
def test_an_old_model_scores_as_it_did_and_trains_on(name):
    estimator = load(FOLDER / name)
    expected = json.loads((FOLDER / name).with_suffix(".json").read_text())
    if "lists" in expected:
        lists = estimator.recommend(expected["users"], n=3)
        assert lists["item"].tolist() == expected["lists"]["item"]
        assert_allclose(lists["score"], expected["lists"]["score"], atol=1e-5)
        return
    methods = {"raw_scores": "raw_score", "explained": "explain", "interval": "predict_interval"}
    for key in methods.keys() & expected.keys():
        assert_allclose(
            getattr(estimator, methods[key])(expected["rows"]), expected[key], atol=1e-5
        )
    if hasattr(estimator, "partial_fit"):
        n_epochs = estimator.n_iter_
        assert estimator.partial_fit(expected["rows"], expected["targets"]).n_iter_ > n_epochs


def read_header(path):
    """The JSON content of a model file, and the type and shape of each tensor by its name."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    content = json.loads(header.pop("__metadata__")["content"])
    return content, {name: (entry["dtype"], entry["shape"]) for name, entry in header.items()}


@pytest.mark.parametrize("name", CURRENT)
def test_saving_an_old_model_writes_the_same_keys_values_and_tensors(name, tmp_path):
    load(FOLDER / name).save(tmp_path / "again.fm")
    assert read_header(tmp_path / "again.fm") == read_header(FOLDER / name)


@pytest.mark.parametrize("name", [name for name in MODELS if name.startswith("format_1/")])
def test_migrating_format_1_only_adds_nulls(name, tmp_path):
    load(FOLDER / name).save(tmp_path / "again.fm")
    expected, tensors = read_header(FOLDER / name)
    if expected["estimator"] != "FMRecommender":
        model = expected["network"]["fm"] if "network" in expected else expected
        model["trees"] = None
        if "network" not in expected:
            expected["parameters"]["time"] = None
        if model["background"]:
            model["background"]["leaf_counts"] = None
    assert read_header(tmp_path / "again.fm") == (expected, tensors)
    assert read_archive(FOLDER / name).keys() == expected.keys()


def list_keys(item, path=""):
    """The path of every value in a file's content. The items of a list share the step `*`."""
    if isinstance(item, list):
        return {key for child in item for key in list_keys(child, f"{path}/*")}
    children = item.items() if isinstance(item, dict) and "$tensor" not in item else []
    return {path[1:]}.union(*(list_keys(child, f"{path}/{key}") for key, child in children))


def read_layout(path):
    """A file's keys, and the names and types of its tensors, whatever the lengths of its lists."""
    content, tensors = read_header(path)
    types = {re.sub(r"/\d+", "/*", name): dtype for name, (dtype, _) in tensors.items()}
    return {key for key in list_keys(content) if not DATA_DEPENDENT_KEY.match(key)}, types


# Whether that stack keeps its trees is too close to hold on every CPU.
@pytest.mark.parametrize("name", [name for name in CURRENT if "mcmc_encoding" not in name])
def test_a_new_fit_writes_the_same_keys_and_tensor_names(name, tmp_path):
    writer, case = runpy.run_path(FOLDER / "write_models.py"), Path(name).stem
    if case in ("fnn", "deepfm"):
        pytest.importorskip("torch")
    estimator = writer["fit_recommender"]() if case == "recommender" else writer["fit"](case)
    estimator.save(tmp_path / "new.fm")
    keys, tensors = read_layout(tmp_path / "new.fm")
    saved_keys, saved_tensors = read_layout(FOLDER / name)
    # Whether a stack keeps its target encoding is a close call, so another file stands for that.
    _, encoding = read_layout(FOLDER / "format_2" / "mcmc_encoding.fm")
    optional = {name: kind for name, kind in encoding.items() if "/encoding_" in name}
    assert keys | set(optional) == saved_keys | set(optional)
    assert optional | tensors == optional | saved_tensors


@pytest.mark.parametrize("case", ["mcmc", "mcmc_history"])
def test_the_stacked_models_hold_every_term(case, tmp_path):
    runpy.run_path(FOLDER / "write_models.py")["fit"](case).save(tmp_path / "new.fm")
    content, tensors = read_header(tmp_path / "new.fm")
    assert load(tmp_path / "new.fm").model_.endswith("fm+crosses+trees")
    assert any(key.endswith("/knots") for key in list_keys(content))
    assert "fit/state/offset_linear" in tensors


def test_a_saved_model_holds_a_target_encoding():
    assert "fit/state/encoding_sums" in read_header(FOLDER / "format_2" / "mcmc_encoding.fm")[1]


def test_the_encoders_of_sparse_files_and_of_imported_models_keep_their_keys(tmp_path):
    keys = ["fields", "field_names", "centres", "scales", "keys", "has_fields", "hash_size"]
    estimator = FMClassifier("fm", solver="adagrad", n_factors=3, max_iter=1)
    estimator.fit(OTHER_TOOLS / "test.binary.ffm").save(tmp_path / "sparse.fm")
    import_model(OTHER_TOOLS / "libffm-norm.model", "libffm").save(tmp_path / "imported.fm")
    assert list(read_header(tmp_path / "sparse.fm")[0]["encoder"]) == keys
    assert list(read_header(tmp_path / "imported.fm")[0]["encoder"]) == [*keys, "normalization"]
