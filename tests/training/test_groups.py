import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.kernels.rows import Rows
from fieldwise.training.groups import Groups, GroupSampling, find_groups

N_ROWS = 1500


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_log(rng, n_rows=N_ROWS):
    sizes = {"user": n_rows // 5, "item": n_rows // 6, "site": 30, "hour": 24}
    table = pa.table({name: rng.integers(size, size=n_rows) for name, size in sizes.items()})
    return table, rng.integers(2, size=n_rows).astype(float)


def assert_same_partition(codes, expected):
    n_pairs = len(np.unique(np.column_stack([codes, expected]), axis=0))
    assert n_pairs == len(np.unique(codes)) == len(np.unique(expected))


def test_independent_rows_have_no_groups(rng):
    assert find_groups(*make_log(rng)) is None


def test_the_cells_of_a_design_are_no_groups(rng):
    first, second = rng.integers(5, size=(2, N_ROWS))
    assert find_groups(pa.table({"a": first, "b": second}), first * 10.0 + second) is None


@pytest.mark.parametrize("n_rows", [N_ROWS, 40_000])
def test_the_copies_of_a_row_share_one_observation(rng, n_rows):
    table, targets = make_log(rng, n_rows)
    source = rng.permutation(np.repeat(np.arange(n_rows), rng.integers(1, 4, n_rows)))
    table = table.take(source).append_column("row", pa.array(np.arange(len(source))))
    groups = find_groups(table, targets[source])
    assert_same_partition(groups.codes, source)
    assert_array_equal(np.sort(source[groups.originals]), np.arange(n_rows))
    assert_allclose(np.bincount(source, groups.shares), 1, rtol=1e-6)


def test_near_copies_differ_in_a_column(rng):
    table, targets = make_log(rng)
    source = np.repeat(np.arange(N_ROWS), 3)
    table = table.take(source).append_column("slot", pa.array(rng.integers(9, size=len(source))))
    groups = find_groups(table, targets[source])
    assert groups.description == "near copies of a row"
    assert_same_partition(groups.codes, source)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_copies_are_found_in_a_matrix(rng, convert):
    source = rng.integers(500, size=N_ROWS)
    matrix, targets = rng.normal(size=(500, 7)), rng.normal(size=500)
    assert_same_partition(find_groups(convert(matrix[source]), targets[source]).codes, source)


def test_an_id_that_decides_the_target_names_the_groups(rng):
    table, labels = make_log(rng)
    users = table["user"].to_numpy()
    groups = find_groups(table, labels[users])
    assert groups.column == "user"
    assert_same_partition(groups.codes, users)


def test_float_columns_identify_an_entity_without_an_id(rng):
    entity, traits = rng.integers(500, size=N_ROWS), rng.normal(size=(3, 500)).round(2)
    table = pa.table({"a": traits[0, entity], "b": traits[1, entity], "c": traits[2, entity]})
    table = table.append_column("amount", pa.array(rng.normal(size=N_ROWS)))
    assert_same_partition(find_groups(table, rng.integers(2, size=500)[entity]).codes, entity)


def test_a_row_without_a_label_is_a_group_of_its_own():
    groups = Groups.from_labels(pa.array([0, None, 1, 0, None]), None, np.arange(5.0))
    assert_same_partition(groups.codes, [0, 1, 2, 0, 3])


def test_given_groups_share_their_weight_only_if_they_decide_the_target(rng):
    labels, targets = np.repeat(np.arange(300), 5), rng.normal(size=N_ROWS)
    assert Groups.from_labels(pa.array(labels), None, targets).shares is None
    assert_allclose(Groups.from_labels(pa.array(labels), None, targets[labels]).shares, 0.2)


def test_unique_labels_and_a_null_are_numbered_without_gaps():
    groups = Groups.from_labels(pa.array([7, None, 9]), None, np.arange(3.0))
    assert_array_equal(np.sort(groups.codes), [0, 1, 2])


@pytest.mark.parametrize("form", ["table", "dense", "sparse", "file"])
def test_the_recurring_cells_of_a_noise_free_table_are_no_copies(rng, form):
    def find(first, second):
        matrix = sparse.csr_array(np.hstack([np.eye(200)[first], np.eye(200)[second]]))
        rows = Rows(matrix.indptr, matrix.indices.astype(np.int64), None, np.zeros(0, np.int32))
        forms = {
            "table": pa.table({"a": first, "b": second}),
            "dense": matrix.toarray(),
            "sparse": matrix,
            "file": SparseRows([rows], has_fields=False),
        }
        return find_groups(forms[form], rng.normal(size=(200, 200))[first, second])

    assert find(*rng.integers(25, size=(2, N_ROWS))) is None
    assert find(*np.tile(rng.integers(200, size=(2, N_ROWS // 2)), 2)) is not None


def test_equal_answers_to_a_survey_are_no_copies(rng):
    opinion = rng.normal(size=20_000)
    answers = np.clip(2.5 + opinion + rng.normal(0, 0.8, (14, 20_000)), 1, 4).round()
    table = pa.table({f"q{at}": answer.astype(int) for at, answer in enumerate(answers)})
    table = table.append_column("age", pa.array(rng.integers(20, size=20_000)))
    table = table.append_column("state", pa.array(rng.integers(5, size=20_000)))
    assert find_groups(table, (rng.logistic(size=20_000) < 3 * opinion) * 1.0) is None


def test_an_id_does_not_stand_in_for_the_copies_in_a_sparse_sample(rng):
    table, targets = make_log(rng)
    table = table.append_column("ad", pa.array(rng.integers(40_000, size=N_ROWS)))
    source = np.repeat(np.arange(N_ROWS), 3)
    sample = table.take(source), targets[source]
    key = GroupSampling([["user"]], rate=0.001, max_rows=10_000).find_key([sample])
    assert key.description.endswith("copies of a row")


def test_many_copies_are_found_even_in_a_small_design(rng):
    source = np.repeat(rng.permutation(900)[:300], 20)
    table = pa.table({"a": source // 30, "b": source % 30})
    assert_same_partition(find_groups(table, rng.normal(size=900)[source]).codes, source)
