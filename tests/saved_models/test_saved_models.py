"""Models of every released format keep loading; `write_models.py` wrote them."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from fieldwise import load
from fieldwise.archive import FORMAT_VERSION

FOLDER = Path(__file__).parent
MODELS = sorted(path.relative_to(FOLDER).as_posix() for path in FOLDER.glob("format_*/*.fm"))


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


@pytest.mark.parametrize("name", MODELS)
def test_saving_an_old_model_writes_the_same_keys_values_and_tensors(name, tmp_path):
    load(FOLDER / name).save(tmp_path / "again.fm")
    assert read_header(tmp_path / "again.fm") == read_header(FOLDER / name)
