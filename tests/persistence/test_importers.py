"""Models that libFM, libffm and xLearn trained: see `other_tools/write_models.py`."""

import struct
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import log_loss
from support.mutations import mutations

from fieldwise import ModelFileError, import_model, load

FOLDER = Path(__file__).parent / "other_tools"
MODELS = sorted(path.name for path in FOLDER.iterdir() if path.suffix in (".model", ".txt"))


def options_for(name):
    words = Path(name).stem.split("-")
    options = {"tool": words[0], "task": "regression" if "regression" in words else "binary"}
    if words[0] == "libfm":
        return options | {"method": words[2], "target_range": (1, 5)}
    return options | {"normalized": "norm" in words}


def rows_for(name):
    if name.startswith("xlearn-ffm"):
        return FOLDER / "test.xlearn.ffm"
    return FOLDER / f"test.{options_for(name)['task']}.{'ffm' if 'ffm' in name else 'svm'}"


def predictions(estimator, rows):
    is_classifier = hasattr(estimator, "classes_")
    return estimator.predict_proba(rows)[:, 1] if is_classifier else estimator.predict(rows)


def imported(name):
    return import_model(FOLDER / name, **options_for(name))


@pytest.mark.parametrize("name", MODELS)
def test_an_imported_model_predicts_as_its_tool_did_also_after_saving(name, tmp_path):
    imported(name).save(tmp_path / "model.fm")
    estimator, theirs = load(tmp_path / "model.fm"), np.loadtxt((FOLDER / name).with_suffix(".out"))
    # Text models and predictions have six digits, so large values are that much less exact.
    assert_allclose(predictions(estimator, rows_for(name)), theirs, atol=1e-5, rtol=1e-5)
    assert "imported" in estimator.summary()


def test_an_imported_fm_takes_a_matrix_and_a_headerless_csv_file(tmp_path):
    name = "xlearn-fm-binary-adagrad-norm.model"
    X, y = load_svmlight_file(rows_for(name), zero_based=True)
    estimator = imported(name)
    assert_allclose(estimator.predict_proba(X), estimator.predict_proba(rows_for(name)))
    np.savetxt(tmp_path / "rows.csv", np.column_stack([y, X[:, :9].toarray()]), delimiter=",")
    assert_allclose(estimator.raw_score(tmp_path / "rows.csv"), estimator.raw_score(X[:, :9]))


def libffm_weights():
    content = (FOLDER / "libffm-norm.model").read_bytes()
    n, m, k, _ = struct.unpack("<iiiB", content[:13])
    return content[:13], np.frombuffer(content[13:], "<f4").reshape(n, m, 2, 4)[..., :k]


def test_libffm_models_of_a_build_without_sse_and_of_release_1_14(tmp_path):
    header, numbers = libffm_weights()
    (tmp_path / "scalar").write_bytes(header + numbers.swapaxes(2, 3).tobytes())
    n, m, _, k = numbers.shape
    lines = [f"w{j},{f} {' '.join(map(str, numbers[j, f, 0]))} \n" for j, f in np.ndindex(n, m)]
    (tmp_path / "text").write_text(f"n {n}\nm {m}\nk {k}\nnormalization 1\n" + "".join(lines))
    for path in tmp_path.iterdir():
        ours = predictions(import_model(path, "libffm"), FOLDER / "test.binary.ffm")
        assert_allclose(ours, np.loadtxt(FOLDER / "libffm-norm.out"), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("xlearn-fm-binary-adagrad-norm.model", "normalized"),
        ("xlearn-fm-binary-adagrad-norm.txt", "task"),
        ("libfm-binary-sgd-113.txt", "method"),
        ("libfm-regression-als-113.txt", "target_range"),
    ],
)
def test_what_the_file_does_not_record_is_asked_for(name, left_out):
    with pytest.raises(ValueError, match=f"does not record .*set {left_out}"):
        import_model(FOLDER / name, **options_for(name) | {left_out: None})


def test_an_option_that_contradicts_the_file_is_refused():
    with pytest.raises(ValueError, match="records normalized=True"):
        import_model(FOLDER / "libffm-norm.model", "libffm", normalized=False)


@pytest.mark.parametrize("name", [name for name in MODELS if "regression" not in name])
def test_incremental_training_resumes_an_imported_model_and_learns_new_indices(name, tmp_path):
    estimator, rows = imported(name), rows_for(name)
    labels = [int(line[0]) for line in rows.read_text().splitlines()]
    before, n_known = predictions(estimator, rows), estimator.n_features_in_
    estimator.set_params(random_state=0).partial_fit(rows)
    assert np.abs(predictions(estimator, rows) - before).mean() < 0.1  # it is not wiped out
    assert log_loss(labels, predictions(estimator.partial_fit(rows), rows)) < log_loss(
        labels, before
    )
    estimator.save(tmp_path / "model.fm")
    assert_array_equal(load(tmp_path / "model.fm").raw_score(rows), estimator.raw_score(rows))
    assert estimator.n_features_in_ > n_known or name.startswith("libfm")


@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_another_tool_or_one_cut_short_is_refused(name, tmp_path):
    options = options_for(name)
    for tool in {"libfm", "libffm", "xlearn"} - {options["tool"]}:
        with pytest.raises(ModelFileError, match=f"{name} is damaged, or is not a model of {tool}"):
            import_model(FOLDER / name, **options | {"tool": tool})
    (tmp_path / name).write_bytes((FOLDER / name).read_bytes()[:-3])
    if not name.endswith("110.txt"):  # which ends in empty lines
        with pytest.raises(ModelFileError):
            import_model(tmp_path / name, **options)


@pytest.mark.parametrize("name", MODELS)
def test_a_mutated_model_is_refused_or_gives_finite_scores(name, tmp_path):
    for number, content in enumerate(mutations((FOLDER / name).read_bytes(), 100)):
        path = tmp_path / str(number)
        path.write_bytes(content)
        try:
            estimator = import_model(path, **options_for(name))
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert np.isfinite(estimator.raw_score(rows_for(name))).all()
