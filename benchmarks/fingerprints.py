"""Pin what fieldwise computes, bit for bit, to show that a change alters no result.

    python -m benchmarks.fingerprints record FILE [PATTERN...]     # before the change
    python -m benchmarks.fingerprints compare FILE [PATTERN...]    # after it

Patterns such as 'sampler/*' choose cases. Each case is a seeded fit through the public API, and
yields named outputs, of which FILE keeps the SHA-256. Wording is not pinned. Fits repeat only on
one kind of CPU with the same libraries, so record and compare on one machine.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import chdir
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from onnxruntime import InferenceSession
from safetensors import safe_open
from scipy import sparse

import fieldwise
from fieldwise import Files, FMClassifier, FMRecommender, FMRegressor, load, nn

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = ROOT / "examples"
SEED = 0
GENRES = ([["a"], ["a", "b"], []] * 5)[:13]
ITEMS = pd.DataFrame({"item": range(1, 14), "maker": [*"mno" * 4, None], "genres": GENRES})
FIELDS = [0, 0, 1, 2, 2]


def plain(value):
    """The value as exact JSON data, without timings."""
    if isinstance(value, pd.DataFrame):
        return [plain(value.index.tolist()), [[name, plain(own)] for name, own in value.items()]]
    if sparse.issparse(value):
        return plain(value.toarray())
    if isinstance(value, np.ndarray | np.generic | pd.Series):
        array = np.asarray(value)
        cells = plain(array.tolist()) if array.dtype == object else array.tobytes().hex()
        return [array.dtype.str, array.shape, cells]
    if isinstance(value, dict):
        return {str(key): plain(own) for key, own in value.items() if key != "seconds"}
    if isinstance(value, list | tuple):
        return [plain(own) for own in value]
    return value.hex() if isinstance(value, bytes) else value


def digest(value):
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()


def under(prefix, outputs):
    return ((f"{prefix}.{name}", value) for name, value in outputs)


def sections(path):
    """Each top-level section of a model file: its JSON, and its tensors by name."""
    with safe_open(path, "np") as file:
        content, names = json.loads(file.metadata()["content"]), file.keys()
        yield "file.format", file.metadata()["fieldwise_format"]
        for section in sorted({*content, *(name.split("/")[0] for name in names)}):
            tensors = {n: file.get_tensor(n) for n in names if n.split("/")[0] == section}
            yield f"file.{section}", [content.get(section), tensors]


def state(model, rows):
    """What any fitted classifier or regressor is pinned by."""
    for name in ("history_", "best_iteration_", "n_iter_", "solver_", "model_", "classes_"):
        yield name, getattr(model, name, None)
    for name in ("raw_score", "predict_proba", "predict"):
        if hasattr(model, name):
            yield name, getattr(model, name)(rows)
    model.save("model.fm")
    yield from sections("model.fm")
    yield "loaded", load("model.fm").raw_score(rows)


def uses(model, rows, y):
    """All else that a fitted estimator computes."""
    yield "evaluate", model.evaluate(rows, y)
    yield "transform", [model.get_feature_names_out(), model.transform(rows)]
    yield "encode", [model.encoded_names_, model.encoded_fields_, model.encode(rows)]
    for name in ("intercept_", "linear_weights_", "factors_", "pair_weights_", "field_weights_"):
        yield name, getattr(model, name, None)
    yield "explain", model.explain(rows)
    if model.solver_ in ("mcmc", "als"):
        yield "interval", [model.predict_interval(rows), model.predict(rows, return_std=True)]
    if not model.hash_size:
        model.to_onnx("model.onnx")
        yield "onnx", InferenceSession("model.onnx").run(None, model.onnx_inputs(rows))
    if isinstance(rows, pd.DataFrame):
        dicts, scorer = rows.to_dict("records"), fieldwise.load_scorer("model.fm")
        yield "predict_one", [[model.predict_one(row), scorer.raw_score_one(row)] for row in dicts]
        yield "pairs", [model.strongest_pairs(rows), model.interaction_strengths(rows)]
        users, items = rows[["user"]][3:6], rows.drop(columns="user")[3:12]
        label = "mid" if "mid" in list(getattr(model, "classes_", ())) else None
        yield "recommend", model.recommend(users, 3, items, label=label)


def sample(task, n_rows, seed, form="table"):
    """Rows with an effect for each pair of user and item. Later seeds hold further ids."""
    truth, rng = np.random.default_rng(99), np.random.default_rng(seed)
    user, item, city = (rng.integers(n + seed, size=n_rows) for n in (14, 12, 3))
    price = rng.lognormal(size=n_rows).round(3)
    scores = truth.normal(0, 1.5, (20, 20))[user, item] + 0.5 * city - (price > 1)
    rows = pd.DataFrame({"user": [f"u{n}" for n in user], "item": item, "city": city})
    rows["price"] = np.where(np.arange(n_rows) % 17 == 1, np.nan, price)
    if form in ("rich", "timed"):
        rows["day"] = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(1e8, size=n_rows), "s")
    if form == "rich":
        rows["tags"] = [rng.choice([*"abcde"], n).tolist() for n in rng.integers(4, size=n_rows)]
        rows.loc[2::19, "day"] = pd.NaT
    if seed == 3:
        rows.loc[::13, "user"] = None
    if form in ("dense", "sparse"):
        rows = rng.normal(1, 2, (n_rows, 5)) * (rng.random((n_rows, 5)) < 0.6)
        scores = 0.3 * rows[:, 0] * rows[:, 3] - 0.5 * rows[:, 1]
        rows[:, 2] = rng.normal(50, 3, n_rows)
        rows = sparse.csr_array(rows) if form == "sparse" else rows
    noisy = scores + rng.logistic(size=n_rows)
    y = {
        "binary": (noisy > 0.5).astype(int),
        "multiclass": np.array(["low", "mid", "high"])[np.digitize(noisy, [-1, 1])],
        "squared": (30 + 10 * noisy).round(2),
        "poisson": rng.poisson(np.exp(0.3 * scores)),
    }[task]
    if form not in ("csv", "parquet", "svm", "ffm"):
        return rows, y
    path = Path(f"rows{seed}.{form}")
    if form in ("csv", "parquet"):
        getattr(rows.assign(y=y), f"to_{form}")(path, index=False)
        return path, "y"
    line = "{} 0:{}:1 1:{}:1 2:{}:1 3:70:{}\n" if form == "ffm" else "{} {}:1 {}:1 {}:1 70:{}\n"
    path.write_text("".join(map(line.format, y, user, 20 + item, 40 + city, price, strict=True)))
    return path, None


def weights(n_rows):
    return np.random.default_rng(5).choice([0, 0.5, 1, 3], n_rows)


def estimator(task, **settings):
    """Each vector width compiles kernels of its own, so all cases have the same."""
    settings = {"n_factors": 3, "max_iter": 12, "random_state": SEED} | settings
    if task in ("binary", "multiclass"):
        return FMClassifier(**settings)
    return FMRegressor(loss=task, **settings)


def arguments(flags, task, form, n_rows, seed):
    """The arguments of a fit. `flags` may hold "weights", "eval", "sides" and "stream"."""
    X, y = sample(task, n_rows, seed, form)
    given = {"X": Files(X, memory="1MB") if "stream" in flags else X, "y": y}
    if "weights" in flags:
        given["sample_weight"] = weights(n_rows)
    if "eval" in flags:
        third = [weights(200)] if "weights" in flags else []
        given["eval_set"] = (*sample(task, 200, 1, form), *third)
    return given | ({"side_tables": {"item": ITEMS}} if "sides" in flags else {})


def fit(solver, model, task, form="table", flags="", n=600, holds=None, **settings):
    """Fit, use, save, load and train on. `holds` checks that the case took the path it is for."""
    model, flags = estimator(task, model=model, solver=solver, **settings), flags.split()
    n = 24_000 if "stream" in flags else n
    given, (rows, y) = arguments(flags, task, form, n, 0), sample(task, 40, 3, form)
    if "checkpoint" in flags:
        given["checkpoint"] = "checkpoints"
        yield "first run", model.fit(**given).raw_score(rows)
    (model.partial_fit if "partial" in flags else model.fit)(**given)
    assert holds is None or holds(model), model.summary()
    yield from state(model, rows)
    yield from uses(model, rows, y)
    model.save("small.fm", training_state=False)
    yield "mapped", load("small.fm", memory_map=True).raw_score(rows)
    more = arguments(flags, task, form, n if "stream" in flags else 300, 2)
    yield from under("on", state(load("model.fm").partial_fit(**more), rows))


def has_crosses(model):
    return "crosses" in model.model_.split("+")


def has_target_encoding(model):
    model.save("model.fm")
    content = dict(sections("model.fm"))["file.fit"][0]
    return has_crosses(model) and "weight of target encoding" in content["chosen"]


def was_streamed(model):
    """With solver="auto", a table this small is sampled unless it streams."""
    return model.solver_ == "adagrad"


def imported(path, tool, rows, **options):
    model = fieldwise.import_model(path, tool, **options).set_params(random_state=SEED)
    yield from state(model, rows)
    yield from uses(model, rows, None)
    yield from under("on", state(load("model.fm").partial_fit(rows), rows))


def released(path):
    model, saved = load(path), json.loads(path.with_suffix(".json").read_text())
    if "lists" in saved:
        yield "recommend", [model.recommend(saved["users"], n=3), model.similar_items(n=3)]
        model.save("model.fm")
        yield from sections("model.fm")
        return
    yield from state(model, saved["rows"])
    if hasattr(model, "partial_fit"):
        yield "explain", model.explain(saved["rows"])
        yield from under(
            "on", state(model.partial_fit(saved["rows"], saved["targets"]), saved["rows"])
        )


def recommender(has_sides, **settings):
    rng = np.random.default_rng(0)
    user, daytime = rng.integers(150, size=5000), rng.integers(2, size=5000)
    song = (user % 5 * 14 + 5 * daytime + rng.geometric(0.08, 5000)) % 80
    plays = {"user": user, "song": song, "plays": rng.geometric(0.4, 5000)}
    plays = pd.DataFrame(plays | {"daytime": np.array(["am", "pm"])[daytime]})
    train, test = fieldwise.random_split(plays, user="user", random_state=SEED)
    sides = {"song": EXAMPLES / "songs.csv", "user": EXAMPLES / "users.csv"} if has_sides else None
    model = FMRecommender("user", "song", n_factors=3, random_state=SEED, **settings)
    model.fit(train, side_tables=sides).save("model.fm")
    assert bool(model.history_) == model.search
    yield "fit", [model.settings_, model.history_, model.n_iter_]
    yield from sections("model.fm")
    yield "recommend", [model.recommend(n=5), model.recommend([1, 999], 3, [3, 5, 8], False)]
    yield "fresh", model.recommend(999, interactions=test[:4].assign(user=999))
    yield "recommend_one", model.recommend_one(1)
    yield "similar_items", model.similar_items([3, 5])
    yield "vectors", [model.items_, model.item_vectors(), model.users_, model.user_vectors()]
    yield "predict", model.predict(test)
    yield "evaluate", [model.evaluate(test), model.evaluate(test, 3, known_only=True)]
    yield "loaded", load("model.fm").recommend(n=5)
    if model.context:
        yield "context", model.recommend([1, 2], context={"daytime": "am"})
        yield "by_context", model.evaluate(test, by_context=True)
    if has_sides:
        yield "new items", model.recommend(1, candidates={"genre": ["jazz", "rock"]})


def network(name, task, form="table", flags="", **settings):
    given, (rows, y) = arguments(flags.split(), task, form, 600, 0), sample(task, 40, 3, form)
    if "fm" in flags.split():
        settings["fm"] = estimator(task, model="fm", solver="adagrad").fit(**given)
    else:
        settings["n_factors"] = 3
    model = getattr(nn, name)(hidden_layers=(8, 4), max_iter=4, random_state=SEED, **settings)
    yield from state(model.fit(**given), rows)
    yield "transform", model.transform(rows)
    yield "evaluate", model.evaluate(rows, y)


def on_device(model, task, form="table", flags=""):
    given, rows = arguments(flags.split(), task, form, 600, 0), sample(task, 40, 3, form)[0]
    model = nn.fit_on_device(estimator(task, model=model, max_iter=4), **given, device="cpu")
    yield from state(model, rows)
    module = nn.FactorizationMachine.from_model(model)
    yield "module", nn.encode(model, rows, device="cpu").scores(module).detach().numpy()
    yield "to_model", module.to_model(model).raw_score(rows)


def keras_layer():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    from fieldwise.keras import FactorizationMachine, ids_and_values

    model = estimator("binary", model="fm", solver="adagrad").fit(*sample("binary", 600, 0, "rich"))
    inputs = ids_and_values(model, sample("binary", 40, 3, "rich")[0])
    yield "ids_and_values", inputs
    yield "from_model", FactorizationMachine.from_model(model)(inputs).detach().numpy()
    keras.utils.set_random_seed(SEED)
    dense = keras.Sequential([keras.Input((5,)), FactorizationMachine(3, activation="sigmoid")])
    dense.compile("adam", "binary_crossentropy")
    dense.fit(*sample("binary", 200, 0, "dense"), verbose=0)
    yield "trained", dense.get_weights()


def commands(*lines):
    """What each command wrote to the file that it names last."""
    for line in lines:
        words = [word.replace("examples/", f"{EXAMPLES}/") for word in line.split()]
        source = os.environ | {"PYTHONPATH": str(Path(fieldwise.__file__).resolve().parents[1])}
        command = [sys.executable, "-m", "fieldwise", *words]
        done = subprocess.run(command, env=source, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        path = Path(words[-1])
        is_model = path.suffix == ".fm"
        yield from under(path, sections(path)) if is_model else [(path.name, path.read_bytes())]


@cache
def spark_session():
    from pyspark.sql import SparkSession

    quiet = {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    quick = {"spark.python.unix.domain.socket.enabled": True, "spark.sql.shuffle.partitions": 2}
    local = {"spark.driver.host": "127.0.0.1", "spark.log.level": "ERROR"}
    builder = SparkSession.builder.master("local[2]").config(map=quiet | quick | local)
    # Java keeps its working folder, which must therefore outlast the case's.
    with chdir(tempfile.gettempdir()):
        return builder.getOrCreate()


def on_spark(name, task, **settings):
    import fieldwise.spark

    (X, y), rows = sample(task, 2000, 0), sample(task, 40, 3)[0]
    frame = spark_session().createDataFrame(X.assign(label=y, w=weights(len(y))))
    make = getattr(fieldwise.spark, name)
    model = make(inputCols=list(X), n_factors=3, max_iter=2, random_state=SEED, **settings).fit(
        frame
    )
    yield from state(model.to_local(), rows)
    scored = model.transform(frame.limit(40)).drop(*frame.columns).collect()
    yield "transform", [[np.asarray(cell) for cell in row] for row in scored]


def cases():
    found = {}

    def add(name, function, *args, **settings):
        found[name] = partial(function, *args, **settings)

    def fits(group, words, **settings):
        """`words` are the solver, model, task and form, and then any flags."""
        words = words.split()
        name = "-".join([*words, *(key for key in settings if key not in ("n", "holds"))])
        add(f"{group}/{name}", fit, *words[:4], " ".join(words[4:]), **settings)

    gradient, sampler = partial(fits, "gradient"), partial(fits, "sampler")
    gradient("adagrad linear squared rich")
    gradient("adagrad poly2 multiclass table")
    gradient("adagrad fm binary rich", continuous=["price"])
    gradient("adagrad fm multiclass table weights", class_weight="balanced")
    gradient("adagrad fm binary table weights eval", eval_metric="auc", class_weight={0: 1, 1: 3})
    gradient("adagrad fm squared table", early_stopping=False, l2=0.5, fit_linear=False)
    gradient("adagrad fm binary rich", hash_size=8, early_stopping=True)
    gradient("adagrad fm binary table checkpoint")
    gradient("adagrad fm squared dense eval")
    gradient("adagrad ffm binary rich sides")
    gradient("adagrad ffm squared sparse", fields=FIELDS)
    gradient("adagrad fwfm multiclass table", min_frequency=45)
    gradient("auto auto poisson table weights")
    gradient("auto auto binary table partial")
    gradient("auto fm binary table", l1=0.5)
    gradient("ftrl linear poisson sparse", l1=0.5)
    gradient("sgd fm squared table", learning_rate=0.02)
    history = {"user": "user", "item": "item", "time": "day"}
    gradient("adagrad fm squared timed", user_history=("user", "item"))
    gradient("auto auto binary timed", user_history=history | {"past_only": True})
    for words in ("binary table", "squared table weights eval"):
        gradient(f"adagrad auto {words}", n=30_000, holds=has_crosses)

    sampler("auto auto binary table", n=3000, max_iter=100, holds=has_target_encoding)
    sampler("auto auto squared rich sides", n=3000, max_iter=60, holds=has_crosses)
    sampler("auto auto multiclass table weights", n=2000, max_iter=40, class_weight="balanced")
    sampler("auto auto binary table partial", n=2500, max_iter=None)
    sampler("auto auto squared timed", max_iter=30, user_history=("user", "item", "day"))
    sampler("mcmc fm binary rich sides weights eval", continuous=["price"])
    sampler("mcmc fm squared dense", l2=2.0)
    sampler("mcmc linear squared table", hash_size=8)
    sampler("mcmc poly2 binary sparse")
    sampler("als fm squared rich sides weights")
    sampler("als fm binary table eval", l2=1.0)
    sampler("als linear binary sparse")
    sampler("als poly2 multiclass dense")

    for words in ("auto auto binary csv", "adagrad fm squared parquet weights eval"):
        fits("files", words)
    for words in ("auto auto binary svm", "adagrad ffm binary ffm eval", "als fm squared ffm"):
        fits("files", words)
    fits("files", "adagrad fm squared svm", hash_size=16)
    streamed = partial(fits, "streamed", max_iter=3, holds=was_streamed)
    streamed("auto auto binary csv stream", holds=lambda m: was_streamed(m) and has_crosses(m))
    streamed("auto fm squared parquet stream weights eval")
    streamed("auto fm multiclass csv stream weights", class_weight="balanced")
    streamed("auto fm binary svm stream weights eval", class_weight={0: 1, 1: 3})
    streamed("auto ffm binary ffm stream checkpoint")
    streamed("auto fm squared csv stream partial")

    tools, xlearn = ROOT / "tests/persistence/other_tools", (EXAMPLES / "xlearn.model", "xlearn")
    add("imported/xlearn", imported, *xlearn, EXAMPLES / "rows.svm", normalized=True)
    add(
        "imported/libffm",
        imported,
        tools / "libffm-norm.model",
        "libffm",
        tools / "test.binary.ffm",
    )
    libfm = (tools / "libfm-binary-als-003.txt", "libfm", tools / "test.binary.svm")
    add("imported/libfm", imported, *libfm, task="binary", method="als")
    for path in sorted(ROOT.glob("tests/saved_models/format_1/*.fm")):
        add(f"released/{path.stem}", released, path)

    add("recommender/search", recommender, False, context=None)
    add("recommender/search-sides-contexts-weights", recommender, True, weight="plays")
    add("recommender/fixed", recommender, True, search=False, context=None, l2=2.0)

    add("nn/fnn", network, "FNNClassifier", "binary", "rich")
    add("nn/fnn-given", network, "FNNRegressor", "squared", flags="fm", freeze_embeddings=True)
    add("nn/fnn-untrained", network, "FNNClassifier", "multiclass", "dense", "eval", pretrain=False)
    add("nn/deepfm", network, "DeepFMRegressor", "squared", flags="sides weights")
    add("nn/deepfm-given", network, "DeepFMClassifier", "binary", flags="fm weights eval")
    add(
        "nn/deepfm-untrained", network, "DeepFMRegressor", "poisson", loss="poisson", pretrain=False
    )
    add("nn/device-fm", on_device, "fm", "binary", "rich", "weights")
    add("nn/device-ffm", on_device, "ffm", "squared", flags="eval")
    add("nn/device-fwfm", on_device, "fwfm", "multiclass", "dense")
    add("nn/keras", keras_layer)

    clicks, seeded = "examples/clicks.csv --target click", f"--n-factors 3 --random-state {SEED}"
    train = f"train {clicks} {seeded} --max-iter 20 --output a.fm"
    predict = "predict a.fm examples/new_rows.csv --keep user --interval 0.9 --output a.csv"
    add("cli/train-predict", commands, train, predict)
    add("cli/convert", commands, f"convert {clicks} --output a.ffm")

    add("spark/one-worker", on_spark, "SparkFMClassifier", "binary", n_workers=1, weightCol="w")
    three = {"n_workers": 3, "rounds_per_epoch": 2}
    add("spark/three-workers", on_spark, "SparkFMClassifier", "binary", **three)
    add(
        "spark/three-ffm",
        on_spark,
        "SparkFMRegressor",
        "squared",
        model="ffm",
        weightCol="w",
        **three,
    )
    return found


def run(case):
    """The digests of the case's outputs, and the error that ended it early, if any."""
    digests = {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        try:
            for name, value in case():
                digests[name] = digest(value)
        except Exception:
            return digests, traceback.format_exc()
    return digests, None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    parser.add_argument("patterns", nargs="*")
    args = parser.parse_args()
    is_new = args.action == "record" and not (args.patterns and args.file.exists())
    pins, known = {} if is_new else json.loads(args.file.read_text()), cases()
    names = known if args.action == "record" else known | pins
    names = [n for n in names if any(fnmatchcase(n, own) for own in args.patterns or ["*"])]
    if not names:
        parser.error("no case matches")
    n_failed, seconds = 0, {}
    for name in names:
        began, group = time.perf_counter(), name.partition("/")[0]
        digests, problem = run(known[name]) if name in known else ({}, "the case is gone")
        seconds[group] = seconds.get(group, 0) + time.perf_counter() - began
        if args.action == "compare":
            old = pins.get(name, {})
            outputs = digests if problem else digests | old
            if differing := [key for key in outputs if digests.get(key) != old.get(key)]:
                what = f"differs in {', '.join(differing)}" if old else "is not recorded"
                problem = f"{what}\n{problem or ''}"
        elif not problem:
            pins[name] = digests
            args.file.write_text(json.dumps(pins, indent=1) + "\n")
        if problem:
            n_failed += 1
            print(f"FAILED {name}: {problem.rstrip()}", flush=True)
    print(", ".join(f"{group} {own:.1f} s" for group, own in seconds.items()))
    print(f"{len(names) - n_failed} of {len(names)} cases passed, with {fieldwise.__path__[0]}")
    return int(n_failed > 0)


if __name__ == "__main__":
    sys.exit(main())
