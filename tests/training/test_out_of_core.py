"""Out-of-core training, on files whose rows do not fit in memory."""

import re
import tempfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import log_loss, mean_squared_error
from support.logs import make_log, repeat_rows, validation_loss_of
from support.processes import run_python
from support.samples import TASKS, classifier, clicks, with_tags

from fieldwise import DataFileError, Files, FMClassifier, FMRegressor
from fieldwise.kernels.rows import NO_FIELDS, Rows
from fieldwise.training.examples import Examples, ShuffledWindows

N_ROWS = 30_000
SHORT = {"max_iter": 3, "early_stopping": False}


def write_files(table, folder, suffix="csv"):
    getattr(table, f"to_{suffix}")(folder / f"rows.{suffix}", index=False)
    return Files(folder / f"rows.{suffix}", memory="1MB")


def loss_of(estimator, X, y):
    if hasattr(estimator, "classes_"):
        return log_loss(y, estimator.predict_proba(X))
    return mean_squared_error(y, estimator.predict(X))


@pytest.mark.parametrize("loss", TASKS)
def test_a_file_sorted_by_target_trains_as_well_as_the_table_in_memory(loss, tmp_path):
    make, sample = TASKS[loss]
    (table, y), test = sample(N_ROWS), sample(5000, seed=1)
    for rows in (table, test[0]):  # or the loss would hang on where the bins' edges fall
        rows["price"] = rows["price"] > 200
    files = write_files(table.assign(y=y).sort_values("y"), tmp_path)
    from_file, in_memory = make(**SHORT).fit(files, "y"), make(**SHORT).fit(table, y)
    assert loss_of(from_file, *test) < 1.02 * loss_of(in_memory, *test)
    assert from_file.n_features_in_ == in_memory.n_features_in_


@pytest.mark.parametrize(
    "settings",
    [{}, {"model": "ffm", "n_jobs": 2}, {"model": "poly2"}, {"solver": "ftrl"}, {"hash_size": 64}],
    ids=str,
)
def test_models_and_solvers_stream_with_early_stopping(settings, tmp_path):
    (table, y), (new, new_y) = clicks(N_ROWS), clicks(5000, seed=1)
    table, new = with_tags(table), with_tags(new)
    settings = settings | {"max_iter": 4}
    from_file = classifier(**settings).fit(write_files(table.assign(y=y), tmp_path, "parquet"), "y")
    expected = loss_of(classifier(**settings).fit(table, y), new, new_y)
    assert loss_of(from_file, new, new_y) == pytest.approx(expected, rel=0.02)
    assert "validation_loss" in from_file.history_[0]


def test_a_libsvm_file_streams_with_the_scaling_of_its_matrix(tmp_path):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(1e6, 1e3, N_ROWS), rng.normal(size=N_ROWS), np.zeros(N_ROWS)])
    X[-1, 2] = 1e9  # in no sample
    y = (X[:, 0] - 1e6) * X[:, 1] + rng.normal(0, 300, N_ROWS) > 0
    dump_svmlight_file(X, y, str(tmp_path / "rows.svm"))
    from_file = classifier(**SHORT).fit(Files(tmp_path / "rows.svm", memory="1MB"))
    assert loss_of(from_file, X, y) == pytest.approx(
        loss_of(classifier(**SHORT).fit(X, y), X, y), rel=0.03
    )


def test_a_streamed_fit_repeats_and_finds_every_id_and_class(tmp_path):
    table, y = clicks(N_ROWS)
    table.loc[77, "user"], y[12_345] = "once", 2
    files = write_files(table.assign(y=y), tmp_path)
    first, second = (
        FMClassifier(n_factors=3, random_state=0, max_iter=2).fit(files, "y") for _ in "12"
    )
    assert (first.solver_, first.classes_.tolist()) == ("adagrad", [0, 1, 2])
    assert "user=once" in first.encoded_names_
    assert_array_equal(first.factors_, second.factors_)


@pytest.mark.parametrize("how", ["column", "array", "class_weight"])
def test_weights_count_in_a_stream(how, tmp_path):
    y = np.arange(60_000) % 3
    weights = np.array([1.0, 3.0, 0.0])[y]
    table = pd.DataFrame({"same": "a", "y": y} | ({"w": weights} if how == "column" else {}))
    estimator = classifier(model="linear", **SHORT)
    if how == "class_weight":
        estimator.set_params(class_weight={1: 3, 2: 0})
    estimator.fit(write_files(table, tmp_path), "y", {"column": "w", "array": weights}.get(how))
    assert_allclose(estimator.predict_proba(table[:1]), [[0.25, 0.75, 0]], atol=0.05)


def test_partial_fit_streams_and_learns_new_ids(tmp_path):
    estimator = classifier().fit(*clicks())
    table, y = clicks(N_ROWS, seed=2)
    table["user"] = "new " + table["user"]
    before = loss_of(estimator, table, y)
    estimator.partial_fit(write_files(table.assign(y=y), tmp_path), "y")
    assert "user=new u3" in estimator.encoded_names_
    assert loss_of(estimator, table, y) < 0.9 * before


def test_a_solver_that_needs_all_rows_in_memory_says_so(tmp_path):
    table, y = clicks(N_ROWS)
    with pytest.raises(ValueError, match=r"in memory alone: use 'adagrad'.*--memory"):
        FMClassifier(solver="mcmc").fit(write_files(table.assign(y=y), tmp_path), "y")


def test_no_temporary_file_outlives_a_fit_or_an_error(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    table, y = clicks(N_ROWS)
    files = write_files(table.assign(y=y), tmp_path)
    classifier(**SHORT).fit(files, "y")
    with files.paths.open("a") as file:
        file.write("u1,2\n")
    with pytest.raises(DataFileError, match=f"line {N_ROWS + 2}: the row has 2 cells"):
        classifier(**SHORT).fit(files, "y")
    assert list(scratch.iterdir()) == []


def fit_stream(make, table, folder, params=None, **arguments):
    estimator = make(n_factors=4, max_iter=8, random_state=0, **params or {})
    return estimator.fit(write_files(table, folder, "parquet"), "y", **arguments)


@pytest.mark.parametrize("kind", ["copies", "near copies", "entity", "coarse copies"])
def test_a_stream_keeps_the_groups_that_it_finds_on_one_side(kind, tmp_path):
    """The targets are coin flips, so only a leak beats log 2. The sample has few pairs."""
    table = repeat_rows(kind, 10_000)
    fitted = fit_stream(FMClassifier, table, tmp_path)
    assert validation_loss_of(fitted) > 0.66
    groups = "groups of 'customer'" if kind == "entity" else "copies of a row"
    assert f"{groups} kept together" in fitted.summary()


def test_a_libsvm_stream_keeps_copies_on_one_side(tmp_path):
    rng = np.random.default_rng(0)
    lines = [
        f"{rng.integers(2)} {a}:1 {5000 + b}:1\n" for a, b in rng.integers(5000, size=(10_000, 2))
    ]
    (tmp_path / "rows.svm").write_text("".join(rng.permutation(lines * 4)))
    fitted = FMClassifier(max_iter=8, random_state=0).fit(
        Files(tmp_path / "rows.svm", memory="1MB")
    )
    assert validation_loss_of(fitted) > 0.66
    assert "copies of a row kept together" in fitted.summary()


def test_a_stream_of_independent_rows_holds_out_random_ones(tmp_path):
    fitted = fit_stream(FMRegressor, make_log(N_ROWS), tmp_path)
    n_rows = re.search(r"([\d,]+) random rows(?!,| and)", fitted.summary())[1]
    assert int(n_rows.replace(",", "")) == pytest.approx(N_ROWS / 10, rel=0.1)


@pytest.mark.parametrize(
    "shares",
    [[0.01] * 100, [0.25] * 4, [0.7, 0.1, 0.1, 0.1]],
    ids=["many", "few", "one has most rows"],
)
def test_named_groups_are_validated_as_new_ones(shares, tmp_path):
    table = make_log(N_ROWS)
    shop = np.random.default_rng(1).choice(len(shares), N_ROWS, p=shares)
    table = table.assign(shop=[f"s{at}" for at in shop], y=table["y"] + 4 * (shop % 2))
    fitted = fit_stream(FMRegressor, table, tmp_path, {"model": "linear"}, groups="shop")
    assert validation_loss_of(fitted) > 1  # the noise has a variance of 0.25
    assert "with groups of 'shop' kept together" in fitted.summary()
    assert loss_of(fitted, table, table["y"]) < 0.5  # the holdout was learnt too


@pytest.mark.parametrize(
    ("groups", "message"), [("shop", "groups names 'shop'"), ([0] * N_ROWS, "name their column")]
)
def test_groups_that_a_stream_cannot_read_are_refused(groups, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fit_stream(FMRegressor, make_log(N_ROWS), tmp_path, groups=groups)


@pytest.mark.parametrize(
    ("is_sorted", "time", "is_forecast"),
    [(True, None, True), (False, "day", True), (False, None, False), (True, False, False)],
)
def test_a_streamed_forecast_is_validated_on_the_last_day(is_sorted, time, is_forecast, tmp_path):
    table, rng = make_log(N_ROWS), np.random.default_rng(1)
    day = rng.integers(5, size=N_ROWS)
    ad = 20 * day + rng.integers(20, size=N_ROWS)  # each day has new ones
    table = table.assign(day=day, ad=[f"a{at}" for at in ad], y=table["y"] + 4 * (ad % 2))
    table = table.sort_values("day") if is_sorted else table
    fitted = fit_stream(FMRegressor, table, tmp_path, {"time": time})
    assert (validation_loss_of(fitted) > 1) == is_forecast
    assert (f"the latest {np.sum(day == 4):,} by 'day'" in fitted.summary()) == is_forecast
    assert loss_of(fitted, table, table["y"]) < 0.35


def test_the_latest_rows_are_those_that_have_weight(tmp_path):
    table = make_log(N_ROWS).assign(step=np.arange(N_ROWS) * 100 // N_ROWS)
    table["w"] = 1.0 * (table["step"] < 85)
    fitted = fit_stream(FMRegressor, table, tmp_path, {"time": "step"}, sample_weight="w")
    assert "and the latest" in fitted.summary()


def test_the_latest_rows_take_their_groups_along(tmp_path):
    table = make_log(N_ROWS).assign(step=np.arange(N_ROWS) // 300)
    table["visit"] = (np.arange(N_ROWS) + np.tile([0, 900], N_ROWS // 2)) // 30
    summary = fit_stream(FMRegressor, table, tmp_path, {"time": "step"}, groups="visit").summary()
    n_latest = int(re.search(r"the latest ([\d,]+) by 'step'", summary)[1].replace(",", ""))
    visits = [table["visit"][table["step"] >= step] for step in range(80, 100)]
    assert n_latest in [table["visit"].isin(latest).sum() for latest in visits]


@pytest.mark.parametrize("fault", ["target", "weight"])
def test_extreme_rows_do_not_spoil_a_stream(fault, tmp_path):
    table = make_log(N_ROWS).assign(w=1.0)
    faulty = table.copy()
    if fault == "target":  # so many that some are in the sample, and most are not
        faulty.loc[::1000, "y"] = 99_999
    else:
        faulty.loc[7, "w"] = 1e12
    fitted = fit_stream(FMRegressor, faulty, tmp_path, {"model": "fm"}, sample_weight="w")
    assert loss_of(fitted, table, table["y"]) < 0.28


def test_many_heavy_rows_keep_their_weight_in_a_stream(tmp_path):
    y = np.arange(60_000) % 100 == 0
    table = pd.DataFrame({"same": "a", "y": y, "w": np.where(y, 99.0, 1)})
    fitted = classifier(model="linear", **SHORT).fit(write_files(table, tmp_path), "y", "w")
    assert fitted.predict_proba(table[:1])[0, 1] == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize("max_buckets", [64, 3], ids=["at once", "in passes"])
def test_every_row_lands_in_one_window_and_each_window_is_an_even_sample(max_buckets, monkeypatch):
    monkeypatch.setattr("fieldwise.training.examples._MAX_BUCKETS", max_buckets)

    def batch(numbers):
        rows = Rows(np.arange(len(numbers) + 1), np.int32(numbers), None, NO_FIELDS)
        return Examples(rows, 1.0 * numbers, np.ones(len(numbers)))

    # Of each hundred rows, the first 35 are held out, which is more than one window takes.
    pairs = (
        tuple(map(batch, np.split(numbers, [35])[::-1]))
        for numbers in np.arange(10_000).reshape(-1, 100)
    )
    shuffled = ShuffledWindows(pairs, n_rows=10_000, window_rows=1000)
    numbers = np.arange(10_000)
    for side, expected, sizes in [
        (shuffled, numbers, [1000] * 10),
        (shuffled.train, numbers[numbers % 100 >= 35], [650] * 10),
        (shuffled.holdout, numbers[numbers % 100 < 35], [1750] * 2),
    ]:
        windows = [side.load(index) for index in range(len(side.sizes))]
        assert list(map(len, windows)) == side.sizes.tolist()
        assert_allclose(side.sizes, sizes, atol=10)
        assert_array_equal(np.sort(np.concatenate([rows.targets for rows in windows])), expected)
        for window in windows:
            assert_array_equal(window.rows.features, window.targets)
            assert window.targets.mean() == pytest.approx(5000, abs=250)


@pytest.mark.parametrize("suffix", ["csv", "ffm"])
def test_peak_memory_does_not_grow_with_the_rows(suffix, tmp_path):
    ids = np.random.default_rng(0).integers(1000, size=(10_000, 20))
    template = (
        "1" + ",x{}" * 20 if suffix == "csv" else "1" + "".join(f" {f}:{{}}:1" for f in range(20))
    )
    lines = "".join(f"{row[0] % 2}{template[1:].format(*row)}\n" for row in ids)
    copies = {"small": 10, "large": 60} if suffix == "csv" else {"small": 3, "large": 18}
    for name, n_copies in copies.items():
        (tmp_path / f"{name}.{suffix}").write_text(lines * n_copies)
    # Arrow's and NumPy's own counts, which do not depend on what the allocator keeps.
    code = """
        import sys, tracemalloc
        import pyarrow as pa
        from fieldwise import Files, FMClassifier

        model = FMClassifier("linear", max_iter=1, early_stopping=False, n_jobs=1)
        target = "column0" if sys.argv[1] == "csv" else None
        for name in ("small", "small", "large"):
            tracemalloc.start()
            model.fit(Files(f"{name}.{sys.argv[1]}", memory="8MB"), target)
            print(tracemalloc.get_traced_memory()[1] + pa.default_memory_pool().max_memory())
            tracemalloc.stop()
    """
    _, small, large = map(int, run_python(code, suffix, folder=tmp_path).stdout.split())
    # The further rows would take 40 or 12 MB even when encoded; Arrow reads up to 32 MB ahead.
    assert large - small < (30e6 if suffix == "csv" else 6e6)
