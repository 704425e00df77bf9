import io
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime import InferenceSession
from support import samples, zoo

from fieldwise import load

pytestmark = pytest.mark.usefixtures("trained")


def read_output(outcome):
    assert (outcome.status, outcome.err) == (0, "")
    return pd.read_csv(io.StringIO(outcome.out))


def test_explain_writes_what_the_estimator_gives(run):
    estimator, table = load("m.fm"), pd.read_csv("clicks.csv")
    values = read_output(run("explain m.fm clicks.csv --keep user --keep click"))
    assert_array_equal(values[["user (cell)", "click"]], table[["user", "click"]])
    pd.testing.assert_frame_equal(values.iloc[:, 2:], estimator.explain(table))
    table[:9].to_csv("few.csv", index=False)
    assert run("explain m.fm clicks.csv --background few.csv --label 0 -o why.parquet").status == 0
    expected = estimator.explain(table, background=table[:9], label=0)
    pd.testing.assert_frame_equal(pd.read_parquet("why.parquet"), expected)
    for options, expected in [
        ("importances", estimator.field_importances(table)),
        ("interactions", estimator.interaction_strengths(table).reset_index()),
        ("pairs --top 3", estimator.strongest_pairs(table, 3)),
    ]:
        pd.testing.assert_frame_equal(
            read_output(run(f"explain m.fm clicks.csv --show {options}")), expected
        )


def test_explain_gives_each_class_a_line(run):
    table, y = samples.grades(100)
    estimator = samples.classifier().fit(table, y)
    estimator.save("grades.fm")
    values = read_output(run("explain grades.fm clicks.csv"))
    assert values.pop("(class)").tolist() == ["high", "low", "mid"] * 600
    assert_allclose(values.sum(axis=1), estimator.raw_score("clicks.csv").ravel(), atol=1e-5)


def test_explain_takes_libffm_files(run):
    estimator, _, rows = zoo.case("ffm libffm")
    estimator.save("sparse.fm")
    assert_allclose(read_output(run("explain sparse.fm", str(rows))), estimator.explain(rows))


def test_export(run):
    estimator, table = load("m.fm"), pd.read_csv("clicks.csv")
    assert run("export m.fm -o m.onnx") == run("export m.fm -o small.fm") == (0, "", "")
    [probabilities] = InferenceSession("m.onnx").run(
        ["probabilities"], estimator.onnx_inputs(table)
    )
    assert_allclose(probabilities, estimator.predict_proba(table), atol=1e-5)
    assert Path("small.fm").stat().st_size < Path("m.fm").stat().st_size
    assert_array_equal(load("small.fm").raw_score(table), estimator.raw_score(table))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("explain m.fm bad.csv -o out.csv", "bad.csv, line 2, column 'price'"),
        ("explain m.fm clicks.csv --background bad.csv -o out.csv", "bad.csv, line 2"),
        ("explain m.fm clicks.csv --label maybe -o out.csv", "label must be one of 0, 1"),
        ("explain m.fm clicks.csv --show pairs --keep user", "--keep does not apply"),
        ("explain m.fm clicks.csv --background bad.csv -o bad.csv", "is an input"),
        ("export m.fm -o m.fm", "is an input"),
        ("export m.fm -o out.csv", "set --to"),
        ("export clicks.csv -o out.onnx", "not a fieldwise model"),
        ("export m.fm -o out.onnx --sparse", "this one takes a table"),
    ],
)
def test_failures_name_their_cause_and_write_nothing(run, command, message):
    Path("bad.csv").write_text("user,item,city,price\nu1,1,x,cheap\n")
    outcome = run(command)
    assert (outcome.status, outcome.out) == (1, "") and message in outcome.err
    assert list(Path().glob("out.*")) == []
