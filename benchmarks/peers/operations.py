"""The peers' counterparts of our operations. Each prepares, and returns the call to time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks.data.feedback import Split
from benchmarks.operations.workload import EPOCHS, N_ASKED, N_FACTORS, SETTINGS, SWEEPS, Workload
from benchmarks.peers import recommenders, xlearn
from fieldwise.kernels.threads import resolve_n_jobs

Call = Callable[[], object]
_N_TREES = 100
_FITTED_ROWS = 20_000
"""A model that is only there to be scored is fitted on this many rows."""


def xlearn_fit(model: str, load: Workload, optimiser: str) -> Call:
    """From libffm text, since it reads no tables, to a model in memory."""
    return partial(_xlearn_train, model, load, load.libffm, xlearn.NO_MODEL_FILE, optimiser)


def _xlearn_train(model: str, load: Workload, text, output, optimiser: str = "adagrad") -> None:
    learner = xlearn.new_learner(model)
    learner.setTrain(str(text))
    options = {
        "task": "reg" if load.is_regression else "binary",
        "k": N_FACTORS,
        "epoch": EPOCHS,
        "opt": optimiser,
        "nthread": resolve_n_jobs(None),
        "log": str(load.output(".log")),
    }
    with xlearn.without_cache(text):
        learner.fit(options, str(output))


def xlearn_predict(model: str, load: Workload) -> Call:
    """From a model file and libffm text to a file of scores."""
    path = load.file(f"{model}.xlearn", partial(_xlearn_train, model, load, load.libffm))

    def predict() -> None:
        learner = xlearn.new_learner(model)
        learner.setTest(str(load.libffm))
        with xlearn.without_cache(load.libffm):
            learner.predict(str(path), str(load.output(".txt")))

    return predict


def myfm_fit(load: Workload) -> Call:
    from myfm import MyFMRegressor
    from sklearn.preprocessing import OneHotEncoder

    matrix = OneHotEncoder().fit_transform(load.X)
    return lambda: MyFMRegressor(N_FACTORS).fit(matrix, load.y, n_iter=SWEEPS, n_kept_samples=1)


def _linear_rows(load: Workload) -> Any:
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    return StandardScaler() if load.shape == "dense" else OneHotEncoder(handle_unknown="ignore")


def _linear(load: Workload) -> Any:
    from sklearn.linear_model import SGDClassifier
    from sklearn.pipeline import make_pipeline

    model = SGDClassifier("log_loss", max_iter=EPOCHS, tol=None, n_jobs=-1)
    return make_pipeline(_linear_rows(load), model)


def linear_fit(load: Workload) -> Call:
    return partial(_linear(load).fit, load.X, load.y)


def linear_predict(load: Workload) -> Call:
    return partial(
        _linear(load).fit(load.X[:_FITTED_ROWS], load.y[:_FITTED_ROWS]).predict_proba, load.X
    )


def linear_stream(batches: list[tuple]) -> Call:
    from sklearn.linear_model import SGDClassifier

    def stream() -> None:
        model = SGDClassifier("log_loss")
        for X, y in batches:
            model.partial_fit(X, y, classes=[0, 1])

    return stream


def one_hot(load: Workload) -> Call:
    return partial(_linear_rows(load).fit(load.X).transform, load.X)


def _catboost(load: Workload) -> tuple[Any, Any, list[str]]:
    """A tenth of its default trees on few rows, which makes it quicker to score."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    X, ids = load.X, []
    if isinstance(X, pd.DataFrame):
        X = X.assign(**X.select_dtypes("datetime").astype("int64"))
        ids = list(X if load.is_regression else X.select_dtypes(exclude="number"))
    kind = CatBoostRegressor if load.is_regression else CatBoostClassifier

    def fit(path) -> None:
        model = kind(iterations=_N_TREES, verbose=False, allow_writing_files=False)
        model.fit(X[:_FITTED_ROWS], load.y[:_FITTED_ROWS], cat_features=ids).save_model(str(path))

    return kind().load_model(str(load.file("model.catboost", fit))), X, ids


def catboost_predict(load: Workload) -> Call:
    model, X, _ = _catboost(load)
    return partial(getattr(model, "predict_proba", model.predict), X)


def catboost_single_rows(load: Workload) -> Call:
    model, X, _ = _catboost(load)
    rows = np.resize(np.asarray(X[:N_ASKED], object), (N_ASKED, X.shape[1])).tolist()
    return lambda: [model.predict(row, thread_count=1) for row in rows]


def catboost_start(load: Workload) -> str:
    """A script, from the interpreter's start to a first score."""
    _catboost(load)[0].save_model(path := str(load.output(".catboost")))
    row = list(load.single_rows[0].values())
    return f"import catboost; catboost.CatBoostRegressor().load_model({path!r}).predict({row})"


def catboost_explain(load: Workload) -> Call:
    from catboost import Pool

    model, X, ids = _catboost(load)
    return lambda: model.get_feature_importance(Pool(X, cat_features=ids), type="ShapValues")


def _pairs(load: Workload) -> Any:
    return Split(load.frame, load.frame).numbered()[2]


def implicit_fit(load: Workload) -> Call:
    """From a ready matrix."""
    return partial(_fitted_als, _pairs(load))


def _fitted_als(pairs: Any) -> Any:
    factors = SETTINGS["recommender"]["n_factors"]
    return recommenders.fitted_als(pairs, resolve_n_jobs(None), iterations=SWEEPS, factors=factors)


def _als(load: Workload) -> tuple[Any, Any]:
    from implicit.cpu.als import AlternatingLeastSquares

    def fit(path) -> None:
        with path.open("wb") as file:
            _fitted_als(pairs).save(file)

    threadpool_limits(1, "blas")  # as implicit asks
    pairs = _pairs(load)
    return AlternatingLeastSquares.load(load.file("implicit.npz", fit).open("rb")), pairs


def implicit_recommend(load: Workload, n_users: int = N_ASKED, **options: Any) -> Call:
    model, pairs = _als(load)
    users = np.arange(min(n_users, pairs.shape[0]))
    return lambda: model.recommend(users, pairs[users], **options)


def implicit_one_user(load: Workload, n_calls: int) -> Call:
    model, pairs = _als(load)
    users = np.arange(n_calls) % pairs.shape[0]
    return lambda: [model.recommend(user, pairs[user]) for user in users.tolist()]


def implicit_similar(load: Workload) -> Call:
    model, pairs = _als(load)
    return partial(model.similar_items, np.arange(min(N_ASKED, pairs.shape[1])))


def implicit_evaluate(load: Workload) -> Call:
    from implicit.evaluation import ranking_metrics_at_k

    model, pairs = _als(load)
    held_out = pairs[:N_ASKED]
    held_out.resize(pairs.shape)
    return partial(ranking_metrics_at_k, model, pairs, held_out, show_progress=False)


def implicit_save(load: Workload) -> Call:
    """With the pairs, which its lists need too, but without the ids."""
    model, pairs = _als(load)

    def save() -> None:
        model.save(str(load.output(".npz")))
        sparse.save_npz(load.output(".pairs.npz"), pairs, compressed=False)

    return save


def implicit_load(load: Workload) -> Call:
    implicit_save(load)()
    model, path = _als(load)[0], str(load.output(".npz"))
    return lambda: (model.load(path), sparse.load_npz(load.output(".pairs.npz")))


def split(load: Workload) -> Call:
    from sklearn.model_selection import train_test_split

    return partial(train_test_split, load.frame, test_size=0.2)
