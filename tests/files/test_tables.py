"""CSV and Parquet files, as people save them."""

import bz2
import gzip
import lzma
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss
from support.mutations import mutations
from support.samples import classifier, clicks, regressor

from fieldwise import DataFileError, Files
from fieldwise.files.reader import ReadRequest
from fieldwise.training.inputs import read_files

SHORT = {"max_iter": 2, "early_stopping": False}


@pytest.fixture(scope="module")
def table():
    table, y = clicks(200)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(200), "D")
    price = table.price.round(2).mask(np.arange(200) == 7)
    return table.assign(city=table.city + "ü", price=price, day=days, click=y)


@pytest.fixture(scope="module")
def model(table):
    return classifier(**SHORT).fit(table, "click")


@pytest.fixture
def write(tmp_path):
    def write(content, name="rows.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def csv(table, **options):
    return table.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def read_columns(path, **options):
    return read_files(Files(path, **options), ReadRequest(), 1).data.to_pydict()


def assert_as_in_memory(files, table, model):
    expected = model.raw_score(table)
    assert_array_equal(model.raw_score(files), expected)
    assert_array_equal(classifier(**SHORT).fit(files, "click").raw_score(files), expected)


SAVED_AS = {
    "plain": csv,
    "tabs": lambda table: csv(table, sep="\t"),
    "semicolons and decimal commas": lambda table: csv(table, sep=";", decimal=","),
    "thousands": lambda table: csv(table, float_format="{:,.2f}".format),
    "all quoted": lambda table: csv(table, quoting=1),
    "byte-order mark": lambda table: "\ufeff" + csv(table),
    "windows line ends": lambda table: csv(table, lineterminator="\r\n") + "\x1a",
    "old mac line ends": lambda table: csv(table, lineterminator="\r"),
    "mixed line ends": lambda table: csv(table).replace("\n", "\r\n", 50),
    "no last line end": lambda table: csv(table).rstrip(),
    "blank lines": lambda table: csv(table).replace("\n", "\n\n  \n", 9) + "\n\n",
    "title": lambda table: "Clicks, by day\n\n" + csv(table, sep=";"),
    "padded title": lambda table: "click,,,,,\n,,,,,\n" + csv(table),
    "separator line": lambda table: "sep=;\n" + csv(table, sep=";"),
    "header case and spaces": lambda table: csv(table.rename(columns=lambda c: f" {c.upper()} ")),
    "row numbers": lambda table: csv(table, index=True),
    "last separators": lambda table: csv(table).replace("\n", ",\n"),
    "missing as NA": lambda table: csv(table, na_rep="NA"),
    "day first": lambda table: csv(table, date_format="%d/%m/%Y"),
    "month first": lambda table: re.sub(
        r"\b0(\d[/:])", r"\1", csv(table, date_format="%m/%d/%Y %H:%M")
    ),
    "month names": lambda table: csv(table, date_format="%d %b %Y"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_csv_file_gives_the_predictions_of_its_table_in_memory(form, table, model, write):
    assert_as_in_memory(write(SAVED_AS[form](table)), table, model)


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
    ],
)
def test_compressed_files_are_read_and_cut_ones_refused(suffix, compress, table, model, write):
    content = compress(csv(table).encode())
    assert_as_in_memory(write(content, f"rows.csv.{suffix}"), table, model)
    with pytest.raises(DataFileError, match=f"cannot read .*cut.csv.{suffix}"):
        model.predict(write(content[:-30], f"cut.csv.{suffix}"))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_list_a_glob_and_a_folder_read_as_one_table(suffix, table, model, tmp_path):
    paths = [tmp_path / f"part [{number}].{suffix}" for number in range(3)]
    for path, part in zip(paths, [table[:80], table[:0], table[80:].iloc[:, ::-1]], strict=True):
        getattr(part, f"to_{suffix}")(path)
    (tmp_path / "_SUCCESS").touch()
    for files in (paths, str(tmp_path / f"*.{suffix}"), tmp_path):
        assert_as_in_memory(files, table, model)


def test_a_headerless_file_trains_and_its_test_file_needs_no_label(table, model, write):
    rows = table[["click", "user", "item", "city", "price", "day"]]
    path = write(csv(rows, sep="\t", header=False), "day_0")
    estimator = classifier(**SHORT).fit(path, "column0")
    test = write(csv(rows.drop(columns="click"), sep="\t", header=False), "test")
    for scores in (estimator.raw_score(path), estimator.raw_score(test)):
        assert_array_equal(scores, model.raw_score(table))
    assert_array_equal(model.raw_score(Files(test, header=False)), scores)
    with pytest.raises(DataFileError, match=r"no column 'click'.*no header.*'column0'"):
        estimator.fit(path, "click")
    with pytest.raises(DataFileError, match="no column 'column0'"):
        estimator.fit(write(csv(rows)), "column0")


def test_a_headerless_file_keeps_its_columns_when_the_label_is_read_too(table, write):
    path = write(csv(table[["click", "item", "price"]], header=False))
    estimator = classifier(max_iter=1).fit(path, "column0", eval_set=path)
    loss = log_loss(table.click, estimator.predict_proba(path))
    assert estimator.history_[0]["validation_loss"] == pytest.approx(loss, rel=1e-5)


def test_parquet_may_be_compressed_outside_or_only_by_name(table, model, write):
    for content in (gzip.compress(table.to_parquet()), table.to_parquet(compression="gzip")):
        assert_as_in_memory(write(content, "rows.parquet.gz"), table, model)


def test_a_text_column_can_be_declared_a_list(write):
    path = write("Genres,y\n" + "Action|Comedy,1\nDrama,0\n,0\n" * 9)
    names = classifier(lists="genres", **SHORT).fit(path, "y").encoded_names_[2:]
    assert names.tolist() == ["genres=Action", "genres=Comedy", "genres=Drama"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_list_past_the_limit_is_refused_in_training_and_prediction(suffix, tmp_path):
    def write_lists(length):
        tags = [["a"], ["b", "c"], list(map(str, range(length)))]
        table = pd.DataFrame({"tags": tags if suffix == "parquet" else map("|".join, tags)})
        getattr(table.assign(y=[0, 1, 1]), f"to_{suffix}")(tmp_path / f"rows.{suffix}")
        return tmp_path / f"rows.{suffix}"

    estimator = classifier(lists="tags", min_frequency=1, **SHORT).fit(write_lists(10_000), "y")
    assert len(estimator.encoded_names_) == 2 + 10_003
    for use in (estimator.predict, lambda path: estimator.fit(path, "y")):
        with pytest.raises(DataFileError, match=r"(line 4|row 3), column 'tags': .* 10,001 ids"):
            use(write_lists(10_001))


def test_ids_past_53_bits_are_not_rounded_to_fit_another_files_floats(tmp_path):
    pd.DataFrame({"a": [2**53 + 1, 2**53]}).to_parquet(tmp_path / "1.parquet")
    pd.DataFrame({"a": [1.0, None]}).to_parquet(tmp_path / "2.parquet")
    with pytest.raises(DataFileError, match="the files' columns differ in type"):
        read_columns(tmp_path)


def test_weights_and_ignored_columns_are_not_features(table, write):
    weights = np.arange(200) % 3
    expected = classifier(**SHORT).fit(table, "click", weights).raw_score(table)
    files = Files(write(csv(table.assign(w=weights, leak=table.click))), ignore="leak")
    assert_array_equal(classifier(**SHORT).fit(files, "click", "w").raw_score(table), expected)
    by_array = classifier(**SHORT).fit(write(csv(table)), "click", weights)
    assert_array_equal(by_array.raw_score(table), expected)


def test_eval_set_and_partial_fit_take_files(table, write):
    first, second = write(csv(table[:120]), "a.csv"), write(csv(table[120:]), "b.csv")
    on_disk = classifier().fit(first, "click", eval_set=second).partial_fit(second)
    in_memory = classifier().fit(table[:120], "click", eval_set=(table[120:], "click"))
    in_memory.partial_fit(table[120:], "click")
    assert_array_equal(on_disk.raw_score(table), in_memory.raw_score(table))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["007", "7"], ["007", "7"]),
        ([f"{2**53 + 1}", "NA"], [2**53 + 1, None]),
        ([f"{2**53 + 1}", "0.5"], [f"{2**53 + 1}", "0.5"]),
        ([f"{2**64 + 1}", "1"], [f"{2**64 + 1}", "1"]),
        (["NA", "NO"], ["NA", "NO"]),
        (["yes", "no"], ["yes", "no"]),
        (["0x1F", "#3"], ["0x1F", "#3"]),
        ([" +1 ", "-1e3"], [1, -1000]),
        (["1.234,5", "2"], [1234.5, 2]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*read as ids")
def test_no_cell_is_changed_by_its_columns_type(cells, expected, write):
    assert read_columns(write("a;b\n" + "".join(f"{cell};1\n" for cell in cells)))["a"] == expected


@pytest.mark.parametrize("memory", ["1MB", None])
def test_text_after_many_numbers_makes_ids_of_all_with_a_warning(memory, write):
    files = Files(write("a,y\n" + "1,1\n2,0\n" * 200_000 + "x,1\nx,0\n"), memory=memory)
    with pytest.warns(UserWarning, match="line 400002, column 'a': 'x' .*read as ids"):
        estimator = classifier(model="linear", max_iter=1).fit(files, "y")
    assert sorted(estimator.encoded_names_[2:]) == ["a=1", "a=2", "a=x"]


def test_amounts_with_signs_are_read_as_ids_with_a_warning(write):
    with pytest.warns(UserWarning, match=r"column 'a': '\$1.50' is no plain number"):
        assert read_columns(write("a,b\n$1.50,1\n$2.25,2\n"))["a"] == ["$1.50", "$2.25"]


def test_padded_ids_match_a_model_that_has_none_and_one_that_has_them(write):
    plain, padded = write("a,y\n" + "p,1\nq,0\n" * 9), write("y, a\n" + "1, p\n0, q\n" * 9, "b.csv")
    for path in (plain, padded):
        estimator = classifier(**SHORT).fit(path, "y")
        expected = estimator.raw_score(pd.read_csv(path).rename(columns=str.strip))
        assert expected[0] != expected[1]
        assert_array_equal(estimator.raw_score(padded), expected)
        assert_array_equal(estimator.raw_score(plain), expected)


def test_a_row_of_totals_is_refused_in_any_of_the_files(write):
    rows = "a,y\n" + "p,1\nq,0\n" * 20
    paths = [write(rows), write(rows + "Summe,20\n", "b.csv")]
    with pytest.raises(DataFileError, match=r"b\.csv, line 42, column 'y': .* row of totals"):
        regressor(**SHORT).fit(paths, "y")
    balanced = write(rows.replace("0", "-1") + "p,1\np,1\n")  # its last label is the sum, too
    assert classifier(**SHORT).fit(balanced, "y").classes_.tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("content", "name", "value", "expected"),
    [
        ("a;b\n1,234;1\n", "decimal", ",", [1.234]),
        ("a;b\n1.234;1\n", "decimal", ",", [1234]),
        ("a,b\n01/02/2024,1\n", "date_format", "%d/%m/%Y", [pd.Timestamp("2024-02-01")]),
        ("a,b\nZürich,1\n".encode("cp1252"), "encoding", "cp1252", ["Zürich"]),
        ("a,b\nZürich,1\n".encode("utf-16"), "encoding", "utf-16", ["Zürich"]),
        ('b,a\n1,"x\n2,y\n', "quote", "", ['"x', "y"]),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(content, name, value, expected, write):
    with pytest.raises(DataFileError, match=rf"rows\.csv, line \d.*set {name} \(--"):
        read_columns(write(content), ignore="b")
    assert read_columns(write(content), ignore="b", **{name: value})["a"] == expected


def test_quotes_escaped_by_backslashes_as_spark_writes_them(write):
    assert read_columns(write('a,b\n"5\\", wide",1\nx,2\n'), ignore="b") == {"a": ['5", wide', "x"]}


def test_another_column_settles_the_decimal_mark(write):
    assert read_columns(write("a;b\n1.234;0,5\n")) == {"a": [1234], "b": [0.5]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("p,1", "line 7: the row has 2 cells, and the table 3 columns: 'p,1'"),
        ("p,1,1,1", "line 7: the row has 4 cells"),
        ('p,1,"1', "line 7: a quote is not closed"),
        ("p,1,", "line 7, column 'y': the target is missing"),
        ("p,1,NaN", "line 7, column 'y': the target is missing"),
        ("p,1,one", "line 7, column 'y': 'one' is not a number"),
        ("p,x,1", "line 7, column 'b': 'x' is not a number"),
        ("p" * (3 << 20) + ",1,1", "line 7: the row is longer than the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_row_is_named_by_its_line(row, message, write):
    path = write(f'Title\na,b,y\n"two\nlines",1,0\n\nq,2,1\n{row}\nq,3,1\n')
    with pytest.raises(DataFileError, match=rf"rows\.csv, {message}"):
        regressor(numeric="b").fit(path, "y")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,y\n", "has no rows"),
        ("y\n1\n0\n", "has no columns to learn from"),
        ("a,b\n1,2\n", "has no column 'y'; it has 'a', 'b'"),
        ("a,a,y\n1,2,3\n", "more than one column named 'a'"),
        ("y" + ",c" * 40_000 + "\n", "40,001 columns, and the limit is 32,767"),
        (b"PK\x03\x04", "zip archive or a spreadsheet"),
        (gzip.compress(b"a,y\n"), "end its name in .gz"),
        (b"PAR1 and no more", "as Parquet"),
    ],
    ids=lambda text: repr(text[:20]),
)
def test_a_file_that_is_not_a_training_table_is_refused(content, message, write):
    with pytest.raises(DataFileError, match=rf"rows\.csv.*{message}"):
        classifier().fit(write(content), "y")


def test_rows_of_empty_cells_are_skipped_with_a_warning(table, model, write):
    with pytest.warns(UserWarning, match="skipped 2 rows of empty cells"):
        assert len(model.predict(write(csv(table[:3]) + ",,,,,\n,,,,,\n\n\n"))) == 3


def test_a_missing_file_a_url_and_a_wrong_kind_of_file_are_named(model, write):
    for path in ("nowhere.csv", "https://example.invalid/rows.csv"):
        with pytest.raises(FileNotFoundError, match=f"{path}: there is no such file"):
            model.predict(path)
    with pytest.raises(DataFileError, match="libsvm text, but the model was trained on a table"):
        model.predict(write("1 1:1\n", "rows.svm"))
    with pytest.raises(DataFileError, match="is a table: name its target"):
        classifier().fit(write("a,y\n1,1\n"))


def test_quotes_in_names_stay_text(write):
    path = write("a'); DROP TABLE t; --,y'\n" + "p,1\nq,0\n" * 9, "it's $1 [x].csv")
    assert classifier(**SHORT).fit(path, "y'").field_names_ == ["a'); DROP TABLE t; --"]


def test_a_model_of_matrices_takes_a_table_of_numbers(write):
    X = np.random.default_rng(0).normal(size=(50, 3))
    estimator = regressor(**SHORT).fit(X, X[:, 0])
    assert_allclose(
        estimator.predict(write(csv(pd.DataFrame(X).add_prefix("v")))), estimator.predict(X)
    )
    with pytest.raises(DataFileError, match="line 2, column 'column1': the model needs a finite"):
        estimator.predict(write("1,2,3\n1,,3\n"))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_mutated_file_is_scored_or_refused_by_name(table, model, write):
    for content in mutations(csv(table[:20]).encode(), 60):
        try:
            assert np.isfinite(model.raw_score(write(content))).all()
        except DataFileError as error:
            assert "rows.csv" in str(error)
