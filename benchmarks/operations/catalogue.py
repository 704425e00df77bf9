"""Every operation, with the shapes that it runs on and its peer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import fieldwise
from benchmarks.data.shapes import TARGET
from benchmarks.operations.workload import N_ASKED, SETTINGS, Workload
from benchmarks.peers import operations as peers
from benchmarks.peers.operations import Call
from fieldwise.kernels.threads import split_range

Task = Call | list | str
"""A call, the arguments of a command, or a script for a new process."""
Prepare = Callable[[Workload], Task]
_N_CALLS = 200


class Peer(NamedTuple):
    name: str
    prepare: Prepare


class Operation(NamedTuple):
    name: str
    prepare: Prepare
    shapes: dict[str, Peer | None]


def _on(shapes: str, peer: Peer | None = None) -> dict[str, Peer | None]:
    return dict.fromkeys(shapes.split(), peer)


def _fit(name: str, **changes: Any) -> Prepare:
    return lambda load: partial(load.new(name, **changes).fit, load.X, load.y)


def _fit_with_sides(name: str) -> Prepare:
    return lambda load: partial(load.new(name).fit, load.X, load.y, side_tables=load.side_tables)


def _fit_sparse(load: Workload) -> Call:
    model = load.model("fm")
    return partial(load.new("ffm", fields=model.encoded_fields_).fit, model.encode(load.X), load.y)


def _batches(load: Workload, n_rows: int) -> list[tuple]:
    return [
        (load.X[slice(*span)], load.y[slice(*span)]) for span in split_range(load.n_rows, n_rows)
    ]


def _stream(name: str, n_rows: int, load: Workload) -> Call:
    def stream() -> None:
        model = load.new(name)
        for X, y in batches:
            model.partial_fit(X, y)

    batches = _batches(load, n_rows)
    return stream


def _train_on(name: str) -> Prepare:
    return lambda load: partial(load.model(name).partial_fit, load.X, load.y)


def _on_rows(name: str, method: str) -> Prepare:
    return lambda load: partial(getattr(load.model(name), method), load.X)


def _predict(name: str) -> Prepare:
    return lambda load: _on_rows(name, "predict" if load.is_regression else "predict_proba")(load)


def _single_rows(name: str) -> Prepare:
    def prepare(load: Workload) -> Call:
        scorer, rows = fieldwise.load_scorer(load.model_file(name)), load.single_rows
        return lambda: [scorer.predict_one(row) for row in rows]

    return prepare


def _first_score(load: Workload) -> str:
    path, row = str(load.model_file("default")), load.single_rows[0]
    return f"import fieldwise; fieldwise.load_scorer({path!r}).predict_one({row})"


def _opening(open_file: str, name: str) -> Prepare:
    return lambda load: partial(getattr(fieldwise, open_file), load.model_file(name))


def _writing(method: str, name: str, suffix: str) -> Prepare:
    return lambda load: partial(getattr(load.model(name), method), load.output(suffix))


def _run_onnx(load: Workload) -> Call:
    from onnxruntime import InferenceSession

    model = load.model("fm")
    model.to_onnx(path := load.output(".onnx"))
    session, rows = InferenceSession(path), load.X[:N_ASKED]
    return lambda: session.run(None, model.onnx_inputs(rows))


def _lists_of(method: str, column: str) -> Prepare:
    return lambda load: partial(getattr(load.model("recommender"), method), load.asked(column))


def _rows_of_asked_users(load: Workload) -> Any:
    return load.frame.merge(load.asked("user"))


def _one_user(method: str, load: Workload) -> Call:
    list_for = getattr(load.model("recommender"), method)
    users = np.resize(load.asked("user"), _N_CALLS).tolist()
    return lambda: [list_for(user) for user in users]


def _new_users(load: Workload) -> Call:
    rows = _rows_of_asked_users(load)
    rows["user"] = "new " + rows["user"]
    return partial(load.model("recommender").recommend, interactions=rows)


def _options(name: str) -> list[str]:
    """The settings of that name, as a command takes them."""
    return [
        f"--no-{key}".replace("_", "-") if value is False else f"--{key}={value}".replace("_", "-")
        for key, value in SETTINGS[name].items()
    ]


def _train(name: str, form: str, *more: str) -> Prepare:
    def prepare(load: Workload) -> list:
        target = [] if form == "libffm" else ["--target", TARGET]
        output = ["--output", load.output(".fm")]
        return ["train", getattr(load, form), *target, *_options(name), *more, *output]

    return prepare


def _apply(command: str, name: str, form: str, suffix: str) -> Prepare:
    return lambda load: [
        *(command, load.model_file(name), getattr(load, form)),
        *("--output", load.output(suffix)),
    ]


def _predict_text(load: Workload) -> list:
    model = load.file("text.fm", lambda path: load.new("fm").fit(load.libffm).save(path))
    return ["predict", model, load.libffm, "--output", load.output(".csv")]


def _recommend_command(load: Workload) -> list:
    users = load.file("users.parquet", load.asked("user").to_parquet)
    return ["recommend", load.model_file("recommender"), users, "--output", load.output(".csv")]


def _xlearn(model: str, optimiser: str = "adagrad") -> Peer:
    return Peer("xLearn", partial(peers.xlearn_fit, model, optimiser=optimiser))


_catboost = partial(Peer, "CatBoost")
_implicit = partial(Peer, "implicit")
_sklearn = partial(Peer, "scikit-learn")

_TRAINING = [
    Operation(
        "fit default",
        _fit("default"),
        _on("mixed ratings wide lists dense ids classes"),
    ),
    Operation(
        "fit fm",
        _fit("fm"),
        _on("mixed ratings wide lists dense ids", _xlearn("fm")) | _on("classes"),
    ),
    Operation("fit fm, early stopping", _fit("fm", early_stopping=True), _on("mixed")),
    Operation("fit fm, hashed", _fit("fm", hash_size=2**20), _on("ids")),
    Operation("fit ffm", _fit("ffm"), _on("mixed lists", _xlearn("ffm")) | _on("wide")),
    Operation("fit ffm, sparse matrix", _fit_sparse, _on("mixed")),
    Operation("fit fwfm", _fit("fwfm"), _on("mixed wide")),
    Operation("fit poly2", _fit("poly2"), _on("ratings dense")),
    Operation("fit linear", _fit("linear"), _on("dense classes", _sklearn(peers.linear_fit))),
    Operation("fit ftrl", _fit("ftrl"), _on("ratings", _xlearn("fm", "ftrl"))),
    Operation("fit sgd", _fit("sgd"), _on("ratings", _xlearn("fm", "sgd"))),
    Operation("fit als", _fit("als"), _on("ratings")),
    Operation("fit mcmc", _fit("mcmc"), _on("ratings", Peer("myFM", peers.myfm_fit))),
    Operation("fit mcmc, side tables", _fit_with_sides("mcmc"), _on("ratings")),
    Operation("fit fm, side tables", _fit_with_sides("fm"), _on("ratings")),
    Operation("fit mcmc, history", _fit("mcmc", user_history=("user", "item")), _on("ratings")),
    Operation("fit deepfm", _fit("deepfm"), _on("mixed")),
    Operation("fit fnn", _fit("fnn"), _on("ratings")),
    Operation("partial_fit default", _train_on("default"), _on("ratings")),
    Operation("partial_fit fm", _train_on("fm"), _on("mixed ids")),
    Operation(
        "partial_fit fm, batches of 100,000",
        partial(_stream, "fm", 100_000),
        _on("mixed ids"),
    ),
    Operation(
        "partial_fit linear, batches of 20,000",
        partial(_stream, "linear", 20_000),
        _on("dense", _sklearn(lambda load: peers.linear_stream(_batches(load, 20_000)))),
    ),
]

_SCORING = [
    Operation(
        "predict default",
        _predict("default"),
        _on("mixed ratings wide dense", _catboost(peers.catboost_predict)) | _on("lists classes"),
    ),
    Operation(
        "predict fm",
        _predict("fm"),
        _on("dense ids", _catboost(peers.catboost_predict)) | _on("mixed lists"),
    ),
    Operation(
        "predict linear", _predict("linear"), _on("dense classes", _sklearn(peers.linear_predict))
    ),
    Operation("predict deepfm", _predict("deepfm"), _on("mixed")),
    Operation(
        "predict_interval", _on_rows("default", "predict_interval"), _on("mixed ratings classes")
    ),
    Operation(
        "predict_one default",
        _single_rows("default"),
        _on("mixed wide dense", _catboost(peers.catboost_single_rows)) | _on("lists classes"),
    ),
    Operation("encode", _on_rows("fm", "encode"), _on("wide", _sklearn(peers.one_hot))),
    Operation("transform", _on_rows("fm", "transform"), _on("mixed wide lists dense")),
    Operation("embeddings", lambda load: partial(load.model("fm").embeddings, "visit"), _on("ids")),
    Operation("factors_", lambda load: partial(getattr, load.model("fm"), "factors_"), _on("ids")),
    Operation(
        "explain default",
        _on_rows("default", "explain"),
        _on("mixed dense", _catboost(peers.catboost_explain)) | _on("wide lists classes"),
    ),
    Operation("explain fm", _on_rows("fm", "explain"), _on("ids")),
    Operation("field_importances", _on_rows("default", "field_importances"), _on("mixed classes")),
    Operation("interaction_strengths", _on_rows("fm", "interaction_strengths"), _on("mixed wide")),
    Operation("strongest_pairs", _on_rows("fm", "strongest_pairs"), _on("mixed lists ids")),
    Operation(
        "recommend, regressor",
        lambda load: partial(
            load.model("default").recommend,
            load.asked("user"),
            candidates=load.side_tables["item"][["item"]],
            exclude=load.X,
        ),
        _on("ratings"),
    ),
]

_MODEL_FILES = [
    Operation("save", _writing("save", "fm", ".fm"), _on("ids")),
    Operation("save default", _writing("save", "default", ".fm"), _on("mixed")),
    Operation("load", _opening("load", "fm"), _on("ids")),
    Operation("load default", _opening("load", "default"), _on("mixed")),
    Operation("load_scorer", _opening("load_scorer", "fm"), _on("ids")),
    Operation(
        "start to first score", _first_score, _on("ratings", _catboost(peers.catboost_start))
    ),
    Operation("to_onnx", _writing("to_onnx", "fm", ".onnx"), _on("ids wide")),
    Operation("to_onnx default", _writing("to_onnx", "default", ".onnx"), _on("mixed")),
    Operation("ONNX Runtime", _run_onnx, _on("mixed")),
    Operation(
        "import_model",
        lambda load: partial(fieldwise.import_model, load.libffm_model, tool="libffm"),
        _on("mixed"),
    ),
]


def _recommending(name: str, prepare: Prepare, peer: Prepare | None = None) -> Operation:
    return Operation(name, prepare, _on("plays", peer and _implicit(peer)))


_RECOMMENDING = [
    _recommending(
        "fit recommender",
        lambda load: partial(load.new("recommender").fit, load.frame),
        peers.implicit_fit,
    ),
    _recommending(
        "fit recommender, search",
        lambda load: partial(load.new("recommender", search=True).fit, load.frame),
    ),
    _recommending(
        "fit recommender, side tables",
        lambda load: partial(load.new("recommender").fit, load.frame, side_tables=load.side_tables),
    ),
    _recommending("recommend", _lists_of("recommend", "user"), peers.implicit_recommend),
    _recommending("recommend, one user a call", partial(_one_user, "recommend")),
    _recommending(
        "recommend_one",
        partial(_one_user, "recommend_one"),
        partial(peers.implicit_one_user, n_calls=_N_CALLS),
    ),
    _recommending(
        "recommend, new users", _new_users, partial(peers.implicit_recommend, recalculate_user=True)
    ),
    _recommending("similar_items", _lists_of("similar_items", "item"), peers.implicit_similar),
    _recommending(
        "evaluate",
        lambda load: partial(
            load.model("recommender").evaluate, _rows_of_asked_users(load), exclude_seen=False
        ),
        peers.implicit_evaluate,
    ),
    _recommending("predict recommender", _on_rows("recommender", "predict")),
    _recommending("save recommender", _writing("save", "recommender", ".fm"), peers.implicit_save),
    _recommending("load recommender", _opening("load", "recommender"), peers.implicit_load),
    Operation(
        "random_split",
        lambda load: partial(fieldwise.random_split, load.frame),
        _on("plays", _sklearn(peers.split)),
    ),
    Operation(
        "time_split, by user",
        lambda load: partial(fieldwise.time_split, load.frame, "time", user="user"),
        _on("mixed"),
    ),
]

_COMMANDS = [
    Operation("$ train default, CSV", _train("default", "csv"), _on("ratings")),
    Operation("$ train fm, CSV", _train("fm", "csv"), _on("mixed wide dense")),
    Operation("$ train fm, Parquet", _train("fm", "parquet"), _on("lists")),
    Operation("$ train fm, streamed", _train("fm", "csv", "--memory=64MB"), _on("mixed")),
    Operation("$ train fm, libffm text", _train("fm", "libffm"), _on("mixed", _xlearn("fm"))),
    Operation("$ predict, CSV", _apply("predict", "default", "csv", ".csv"), _on("mixed classes")),
    Operation(
        "$ predict, libffm text",
        _predict_text,
        _on("mixed", Peer("xLearn", partial(peers.xlearn_predict, "fm"))),
    ),
    Operation(
        "$ evaluate",
        lambda load: ["evaluate", load.model_file("fm"), load.csv, "--target", TARGET],
        _on("mixed"),
    ),
    Operation("$ explain", _apply("explain", "fm", "parquet", ".parquet"), _on("mixed")),
    Operation("$ embed", _apply("embed", "fm", "parquet", ".parquet"), _on("ratings")),
    Operation("$ inspect", lambda load: ["inspect", load.model_file("fm")], _on("ids")),
    Operation(
        "$ export",
        lambda load: ["export", load.model_file("fm"), "--output", load.output(".onnx")],
        _on("mixed"),
    ),
    Operation(
        "$ convert",
        lambda load: ["convert", load.csv, "--target", TARGET, "--output", load.output(".ffm")],
        _on("mixed"),
    ),
    Operation(
        "$ import",
        lambda load: ["import", load.libffm_model, "--tool=libffm", "--output", load.output(".fm")],
        _on("mixed"),
    ),
    Operation(
        "$ train-recommender",
        lambda load: [
            *("train-recommender", load.csv, *_options("recommender")),
            *("--output", load.output(".fm")),
        ],
        _on("plays"),
    ),
    Operation("$ recommend", _recommend_command, _on("plays")),
    Operation(
        "$ split",
        lambda load: [
            *("split", load.csv, "--user=user"),
            *("--train", load.output(".csv"), "--test", load.output(".test.csv")),
        ],
        _on("plays"),
    ),
]

OPERATIONS = {
    operation.name: operation
    for operation in (*_TRAINING, *_SCORING, *_MODEL_FILES, *_RECOMMENDING, *_COMMANDS)
}
