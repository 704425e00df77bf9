"""Fitting and predicting libsvm and libffm files."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from support.samples import classifier, clicks, regressor

from fieldwise import DataFileError, Files, load
from fieldwise.kernels.rows import NO_FIELDS, Rows, concatenate_rows

SHORT = {"max_iter": 3, "early_stopping": False}


@pytest.fixture
def write(tmp_path):
    def write(lines, name="rows.txt"):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        return tmp_path / name

    return write


def real_matrix(n_rows=300):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 8)).round(3) * (rng.random((n_rows, 8)) < 0.5)
    X[:, 2] = rng.integers(5000, 6000, n_rows)  # gets centred
    return sparse.csr_matrix(X), (X[:, 0] * X[:, 1] + X[:, 3] > 0).astype(int)


@pytest.mark.parametrize("settings", [{}, {"model": "ffm", "fields": [0, 0, 1, 1, 1, 2, 2, 2]}])
def test_a_libsvm_file_gives_the_model_of_its_matrix(tmp_path, settings):
    X, y = real_matrix()
    dump_svmlight_file(X, y, path := str(tmp_path / "rows.svm"))
    from_file, from_matrix = classifier(**settings).fit(path), classifier(**settings).fit(X, y)
    assert_array_equal(from_file.factors_, from_matrix.factors_)
    for estimator in (from_file, from_matrix):
        assert_array_equal(estimator.raw_score(path), from_matrix.raw_score(X))
        assert_array_equal(estimator.raw_score(X), from_matrix.raw_score(X))
        assert (estimator.encode(path) != X).nnz == 0
    with pytest.raises(ValueError, match="zero_based=True"):
        from_file.predict(X[:, 1:])


def test_a_libffm_file_gives_the_model_of_its_matrix_and_fields(write):
    table, y = clicks()
    codes = np.column_stack([table[name].factorize()[0] for name in ("user", "item", "city")])
    indices, fields = codes + np.array([0, 12, 22]), np.repeat([0, 1, 2], [12, 10, 3])
    path = write(
        f"{label} 0:{a}:1 1:{b}:1 2:{c}:1" for label, (a, b, c) in zip(y, indices, strict=True)
    )
    X = sparse.csr_array(np.eye(25)[indices].sum(axis=1))
    from_file = classifier(model="ffm").fit(path)
    assert_array_equal(
        from_file.raw_score(X), classifier(model="ffm", fields=fields).fit(X, y).raw_score(X)
    )
    assert from_file.encoded_names_[12] == "1:12"


def test_an_index_in_two_fields_is_two_features(write):
    path = write(["1 3:0:1 7:1:1", "0 3:1:1 7:0:1"] * 100)
    estimator = classifier(model="ffm").fit(path)
    assert (estimator.field_names_, estimator.predict(path)[:2].tolist()) == (["3", "7"], [1, 0])
    with pytest.raises(ValueError, match="needs a libffm file"):
        estimator.predict(write(["1 0:1"], "other"))


def test_a_label_without_features_scores_the_bias(write):
    path = write(["1 1:1 2:1", "0 2:1 3:1", "1"] * 20)
    estimator = classifier(**SHORT).fit(path)
    assert estimator.raw_score(path)[2] == pytest.approx(estimator.intercept_)
    assert estimator.raw_score(write(["1", "0"], "labels")) == pytest.approx(
        [estimator.intercept_] * 2
    )


def test_blank_lines_give_no_predictions_and_rows_keep_their_order(write):
    estimator = regressor().fit(write(["1 1:1", "2 2:1", "3 3:1"] * 60))
    assert estimator.predict(write(["3:1", "1:1", "2:1", "", ""], "new")).round().tolist() == [
        3,
        1,
        2,
    ]


def test_a_line_of_twenty_thousand_entries_is_used_whole(write):
    long = "1 " + " ".join(f"{index}:1" for index in range(20_000))
    path = write([long, "0 0:1"] * 2)
    estimator = classifier(model="linear", **SHORT).fit(Files(path, memory="1MB"))
    assert np.count_nonzero(estimator.linear_weights_) == 20_000
    expected = estimator.intercept_ + estimator.linear_weights_.sum()
    assert estimator.raw_score(path)[0] == pytest.approx(expected, rel=1e-3)


def test_unsorted_indices_equal_sorted_ones(write):
    ordered = classifier(**SHORT).fit(write(["1 2:3 9:1", "0 1:1 2:0.5 5:1"] * 30))
    path = write(["1 9:1 2:3", "0 5:1 1:1 2:0.5"] * 30)
    assert_array_equal(classifier(**SHORT).fit(path).factors_, ordered.factors_)


def test_an_index_past_32_bits_is_kept_apart_and_costs_no_memory(write, tmp_path):
    path = write(["1 5:1", f"0 {2**32 + 5}:1", f"0 {2**48 - 1}:1"] * 50)
    classifier().fit(path).save(tmp_path / "model.fm")
    estimator = pickle.loads(pickle.dumps(load(tmp_path / "model.fm")))
    assert estimator.encoded_names_.tolist() == ["x5", f"x{2**32 + 5}", f"x{2**48 - 1}"]
    assert estimator.predict(path)[:3].tolist() == [1, 0, 0]


def test_unknown_indices_and_fields_are_left_out(write):
    estimator = classifier(model="ffm", **SHORT).fit(write(["1 0:1:1 1:2:1", "0 0:3:1 1:2:1"] * 30))
    scores = estimator.raw_score(write(["0:1:1", "0:1:1 1:99:1", "0:1:1 5:2:1"], "new"))
    assert scores[0] == scores[1] == scores[2]


def test_pruning_and_hashing_bound_the_features(write):
    path = write(f"{row % 2} 0:{row % 2}:1 1:{10**9 + row}:1" for row in range(400))
    assert classifier(min_frequency=2, **SHORT).fit(path).encoded_names_.tolist() == ["0:0", "0:1"]
    hashed = classifier(hash_size=16).fit(path)
    assert (hashed.n_features_in_, hashed.predict(path)[:2].tolist()) == (18, [0, 1])


def test_repeated_indices_count_twice_if_allowed(write):
    estimator = regressor(**SHORT).fit(write(["1 1:1", "2 1:2"] * 30))
    scores = estimator.raw_score(Files(write(["1:1 1:1", "1:2"], "new"), allow_repeats=True))
    assert scores[0] == scores[1]


def test_zero_and_minus_one_are_one_class_and_another_label_is_named(write):
    path = write(["+1 1:1", "-1 2:1"] * 30)
    estimator = classifier(**SHORT).fit(path, eval_set=write(["1 1:1", "0 2:1"], "valid"))
    assert estimator.classes_.tolist() == [-1, 1]
    with pytest.raises(DataFileError, match="valid, line 2: the target is none of -1, 1"):
        estimator.fit(path, eval_set=write(["1 1:1", "2 2:1"], "valid"))
    with pytest.raises(DataFileError, match="valid, line 2: the target is missing"):
        estimator.fit(write(["1 1:1", "2:1"], "valid"))


def test_partial_fit_learns_new_indices_and_keeps_old_ones(write):
    first = write(["1 0:5:1 1:9:1", "0 0:7:1 1:9:1"] * 100)
    estimator = classifier(model="ffm").fit(first)
    before = dict(zip(estimator.encoded_names_, estimator.factors_, strict=True))
    second = write(["1 0:6:1 1:9:1 4:1:1", "0 0:2:1 1:9:1"] * 500, "second")
    with pytest.warns(UserWarning, match="1 new indices are in no field"):
        estimator.partial_fit(second)
    assert estimator.encoded_names_.tolist() == ["0:2", "0:5", "0:6", "0:7", "1:9"]
    assert_array_equal(estimator.factors_[3], before["0:7"])
    assert estimator.predict(second)[:2].tolist() == [1, 0]


def test_a_model_of_matrices_grows_by_a_files_new_indices(write):
    estimator = classifier(**SHORT).fit(*real_matrix())
    assert estimator.partial_fit(write(["1 30:1", "0 1:1"] * 9)).encoded_names_[-1] == "x30"


def test_a_score_that_overflows_names_its_line(write):
    estimator = classifier(**SHORT).fit(write(["1 1:1 2:1", "0 3:1"] * 30))
    with pytest.raises(DataFileError, match="new, line 3: the row has no finite score"):
        estimator.predict(write(["1:1", "", "1:1e300 2:1e300"], "new"))


def test_concatenation_spells_out_what_some_chunks_leave_implied():
    regular = Rows(np.array([0, 2, 4]), np.int32([1, 2, 3, 4]), None, NO_FIELDS)
    ragged = Rows(np.array([0, 0, 1]), np.int32([9]), np.float32([5]), np.int16([1]))
    rows = concatenate_rows([regular, ragged, regular], 6)
    assert rows.starts.tolist() == [0, 2, 4, 4, 5, 7, 9]
    assert rows.features.tolist() == [1, 2, 3, 4, 9, 1, 2, 3, 4]
    assert rows.values.tolist() == [1, 1, 1, 1, 5, 1, 1, 1, 1]
    assert rows.fields.tolist() == [0, 1, 0, 1, 1, 0, 1, 0, 1]
