"""What each command does."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from support.samples import classifier, clicks, counts, grades, ratings

import fieldwise
from fieldwise import load

OTHER_TOOLS = Path(__file__).parents[1] / "persistence" / "other_tools"


def write(sample, path="rows.csv", **columns):
    table, y = sample()
    table = table.assign(y=y, **columns)
    table.to_csv(path, index=False)
    return table


def test_train_gives_the_estimators_model_and_says_how_it_read_the_columns(run):
    status, out, err = run("train clicks.csv --target click --output m.fm")
    assert (status, err) == (0, "Treating 'click' as classification; --task overrides that.\n")
    assert "validation log loss" in out and "12 ids" in out
    table, y = clicks()
    assert_array_equal(
        load("m.fm").raw_score(table), classifier(max_iter=4).fit(table, y).raw_score(table)
    )


@pytest.mark.parametrize(
    ("labels", "options", "task"),
    [
        ([1, 2, 3, 4, 5], "", "regression"),
        ([1, 2, 3, 4, 5], "--task classification", "classification"),
        (["-1", "+1"], "", "classification"),
        ([0, 1], "--task regression", "regression"),
        ([0, 1], "--loss poisson", "regression"),
        (["a", "b", "c"], "", "classification"),
    ],
)
def test_the_task_follows_the_target_unless_it_is_given(run, labels, options, task):
    write(lambda: (clicks()[0], np.resize(labels, 600)))
    assert json.loads(run(f"train rows.csv -t y -o m.fm --json {options}").out)["task"] == task


def test_options_reach_the_estimator_and_the_reader(run):
    write(clicks, tags="a|b", weight=2, leak=0).to_csv("rows.csv", sep="^", index=False)
    options = "--categorical item --lists tags --weight weight --ignore leak --separator ^ --l2 3"
    status, out, _ = run(
        f"train rows.csv -t y -o m.fm --json {options} --class-weight 1=4 --validation rows.csv"
    )
    description = json.loads(out)
    assert (status, list(description["fields"])) == (0, ["user", "item", "city", "price", "tags"])
    assert (description["settings"]["l2"], description["settings"]["class_weight"]) == (3, {"1": 4})


def test_continue_from_trains_one_more_pass(run, trained):
    assert run("train clicks.csv --continue-from m.fm -o next.fm").status == 0
    assert load("next.fm").n_iter_ == load("m.fm").n_iter_ + 1


@pytest.mark.parametrize(
    "output", ["-", "out.csv", "out.tsv", "out.csv.gz", "out.csv.xz", "out.parquet"]
)
def test_predict_writes_kept_columns_and_then_the_probability(run, trained, output):
    status, out, err = run(f"predict m.fm clicks.csv --keep user --keep click --output {output}")
    source = io.StringIO(out) if output == "-" else output
    scores = (
        pd.read_parquet(source)
        if "parquet" in output
        else pd.read_csv(source, sep="\t" if "tsv" in output else ",")
    )
    assert (status, err, list(scores)) == (0, "", ["user", "click", "probability"])
    assert scores.user.tolist() == clicks()[0].user.tolist()
    assert_allclose(scores.probability, load("m.fm").predict_proba(clicks()[0])[:, 1], rtol=1e-12)


def test_predict_writes_values_raw_scores_and_classes(run):
    table = write(ratings)
    run("train rows.csv -t y -o m.fm")
    assert_allclose(
        pd.read_csv(io.StringIO(run("predict m.fm rows.csv").out)).prediction,
        load("m.fm").predict(table),
    )
    table = write(grades)
    run("train rows.csv -t y -o m.fm")
    scores = pd.read_csv(io.StringIO(run("predict m.fm rows.csv --raw").out))
    assert list(scores) == ["score_high", "score_low", "score_mid", "prediction"]
    assert_array_equal(scores.prediction, load("m.fm").predict(table))


def test_rows_keep_their_order_across_batches_and_files(run, trained):
    table = clicks(40_000)[0].assign(n=range(40_000))
    table[:30_000].to_csv("a.csv"), table[30_000:].to_csv("b.csv")
    run("predict m.fm a.csv b.csv --keep n --memory 1MB --n-jobs 2 -o out.csv")
    scores = pd.read_csv("out.csv")
    assert_array_equal(scores.n, table.n)
    assert_allclose(scores.probability, load("m.fm").predict_proba(table)[:, 1], rtol=1e-12)


def test_kept_text_is_unchanged_but_for_what_a_spreadsheet_would_run(run, trained):
    clicks()[0][:4].assign(id=["007", "-5", "=1+1", "@x"]).to_csv("new.csv")
    lines = run("predict m.fm new.csv --keep id").out.splitlines()
    assert [line.split(",")[0] for line in lines] == ["id", '"007"', '"-5"', '"\'=1+1"', '"\'@x"']


def test_a_table_without_rows_gives_a_header(run, trained):
    clicks()[0][:0].to_csv("new.csv")
    assert run("predict m.fm new.csv").out == "probability\n"


def test_evaluate_agrees_with_scikit_learn(run, trained):
    table, y = clicks()
    positive = load("m.fm").predict_proba(table)[:, 1]
    assert json.loads(run("evaluate m.fm clicks.csv --json").out) == pytest.approx(
        {
            "rows": 600,
            "log_loss": log_loss(y, positive),
            "auc": roc_auc_score(y, positive),
            "accuracy": np.mean((positive > 0.5) == y),
        }
    )
    table.assign(click=1).to_csv("ones.csv")
    assert json.loads(run("evaluate m.fm ones.csv --json").out)["auc"] is None
    table = write(counts, w=np.arange(600))
    run("train rows.csv -t y --ignore w --loss poisson -o m.fm")
    rmse = root_mean_squared_error(table.y, load("m.fm").predict(table), sample_weight=table.w)
    metrics = dict(map(str.split, run("evaluate m.fm rows.csv --weight w").out.splitlines()))
    assert list(metrics) == ["rows", "rmse", "mae", "r2", "poisson_deviance"]
    assert float(metrics["rmse"]) == pytest.approx(rmse, rel=1e-5)


def test_inspect_shows_settings_fields_and_size(run, trained):
    out, description = run("inspect m.fm").out, json.loads(run("inspect m.fm --json").out)
    assert description["file_bytes"] == Path("m.fm").stat().st_size
    assert description["n_weights"] == 1 + 4 * description["n_features"]
    assert all(
        text in out for text in (f"{description['file_bytes']:,} bytes", "n_factors", "12 ids")
    )


@pytest.mark.parametrize("memory", ["1MB", "1GB"])
def test_convert_writes_the_features_of_a_fit(run, memory):
    table, y = clicks(10_000)
    table.assign(y=np.where(y, "yes", "no")).to_csv("rows.csv", index=False)
    run(
        f"convert rows.csv -t y --to libsvm --continuous price -o rows.svm --names names.csv "
        f"--memory {memory}"
    )
    estimator = classifier(max_iter=1, continuous="price").fit(table, y)
    X, labels = load_svmlight_file("rows.svm", zero_based=False)
    assert_array_equal(labels, y)
    assert_allclose(
        X.toarray(),
        estimator.encode(table).toarray(),
        atol=0.1 if memory == "1MB" else 1e-6,
        rtol=0.1,
    )
    assert pd.read_csv("names.csv").name.tolist() == estimator.encoded_names_.tolist()


def test_a_test_file_converts_like_its_training_file(run):
    lines = run("convert clicks.csv -t click").out.splitlines()
    pd.read_csv("clicks.csv")[5:8].drop(columns="click").to_csv("test.csv", index=False)
    again = run("convert test.csv --like clicks.csv -t click --no-labels").out.splitlines()
    assert again == ["0" + line[1:] for line in lines[5:8]]
    assert [token.split(":")[0] for token in lines[0].split()[1:]] == list(
        "012333"
    )  # knots, a line


def test_import_makes_a_model_that_predicts_as_the_other_tool(run):
    options = "--tool libFM --task regression --target-range 1 5 -o m.fm"
    assert run(f"import {options}", str(OTHER_TOOLS / "libfm-regression-als-113.txt")).status == 0
    out = run("predict m.fm", str(OTHER_TOOLS / "test.regression.svm")).out
    theirs = np.loadtxt(OTHER_TOOLS / "libfm-regression-als-113.out")
    assert_allclose(np.loadtxt(io.StringIO(out), skiprows=1), theirs, rtol=1e-5)
    assert "imported" in run("inspect m.fm").out


def write_items(path, **changes):
    items = pd.DataFrame({"item": np.unique(clicks()[0].item)})
    items = items.assign(tags=np.resize(["a|b", "b", "c|a"], len(items)), size=items.index / 4)
    items = items.assign(**changes)
    items.assign(note="x").rename(columns=str.title).to_csv(path, index=False, sep=";", decimal=",")
    return items.rename(columns={"size": "Size"})


def test_side_tables_stay_in_the_model_and_later_ones_replace_them(run):
    items, (table, y) = write_items("items.csv"), clicks()
    options = "--side-table item=items.csv --lists item.tags --ignore item.note"
    assert run(f"train clicks.csv -t click -o m.fm {options}").status == 0
    expected = classifier(max_iter=4, lists="item.tags").fit(table, y, side_tables={"item": items})
    changed = {"item": write_items("changed.csv", tags="c")}
    for option, sides in [("", None), ("--side-table item=changed.csv", changed)]:
        positive = expected.predict_proba(table, side_tables=sides)[:, 1]
        out = run(f"predict m.fm clicks.csv {option}").out
        assert_allclose(pd.read_csv(io.StringIO(out)).probability, positive, rtol=1e-12)
        metrics = json.loads(run(f"evaluate m.fm clicks.csv --json {option}").out)
        assert metrics["log_loss"] == pytest.approx(log_loss(y, positive))
    run("train clicks.csv --continue-from m.fm -o next.fm --side-table item=changed.csv")
    later = load("next.fm")
    assert_array_equal(later.raw_score(table), later.raw_score(table, side_tables=changed))


@pytest.mark.parametrize(
    ("sample", "bounded"), [(ratings, [""]), (clicks, [""]), (grades, ["_high", "_low", "_mid"])]
)
def test_an_interval_comes_before_the_prediction(run, sample, bounded):
    table = write(sample)
    assert run("train rows.csv -t y -o m.fm --solver mcmc --model linear").status == 0
    scores = pd.read_csv(io.StringIO(run("predict m.fm rows.csv --interval 0.8").out))
    assert list(scores)[-1] == ("probability" if sample is clicks else "prediction")
    for name, bounds in zip(
        ["lower", "upper"], load("m.fm").predict_interval(table, 0.8), strict=True
    ):
        assert_allclose(scores[[name + end for end in bounded]].squeeze(), bounds, rtol=1e-6)


def test_the_version(run):
    assert run("--version") == (0, f"fieldwise {fieldwise.__version__}\n", "")
