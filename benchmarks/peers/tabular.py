"""The peers of the default fit. Each is told which columns are ids, and returns test predictions.

CatBoost runs at its defaults. LightGBM stops early, and the linear model is tuned, on the last
tenth of the training rows.
"""

import numpy as np
import pandas as pd

from benchmarks.data.raw_tables import RawTable


def _read(table: RawTable) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """The training and test rows with ids as text and quantities as floats; and the id columns."""
    rows = pd.concat([table.train[0], table.test[0]], ignore_index=True)
    for name in rows.select_dtypes("datetime"):
        rows[name] = (rows[name] - pd.Timestamp(0)).dt.total_seconds()
    ids = [name for name in rows if name not in table.numeric]
    rows = rows.astype(dict.fromkeys(table.numeric, float))
    rows = rows.assign(**{name: rows[name].astype(object).map(str) for name in ids})
    n_train = len(table.train[1])
    return rows[:n_train], rows[n_train:], ids


def predict_catboost(table: RawTable) -> np.ndarray:
    from catboost import CatBoostClassifier, CatBoostRegressor

    train, test, ids = _read(table)
    kind = CatBoostRegressor if table.is_regression else CatBoostClassifier
    model = kind(verbose=0, allow_writing_files=False).fit(train, table.train[1], cat_features=ids)
    return table.predict(model, test)


def predict_lightgbm(table: RawTable) -> np.ndarray:
    from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping

    train, test, ids = _read(table)
    types = {name: pd.CategoricalDtype(train[name].unique()) for name in ids}
    known = {name: test[name].where(test[name].isin(train[name])) for name in ids}
    train, test, y = train.astype(types), test.assign(**known).astype(types), table.train[1]
    cut = len(y) * 9 // 10
    model = (LGBMRegressor if table.is_regression else LGBMClassifier)(
        n_estimators=5000, learning_rate=0.05, verbose=-1
    )
    stop = [early_stopping(50, verbose=False)]
    model.fit(train[:cut], y[:cut], eval_set=[(train[cut:], y[cut:])], callbacks=stop)
    return table.predict(model, test)


def predict_linear(table: RawTable) -> np.ndarray:
    """On one-hot ids and 32 bins of each quantity."""
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.preprocessing import OneHotEncoder

    train, test, _ = _read(table)
    for name in table.numeric:
        edges = np.unique(np.nanquantile(train[name], np.arange(1, 32) / 32))
        train, test = (
            rows.assign(**{name: np.where(rows[name].isna(), -1, np.digitize(rows[name], edges))})
            for rows in (train, test)
        )
    encoder, y = OneHotEncoder(handle_unknown="ignore"), table.train[1]
    matrix, cut = encoder.fit_transform(train), len(y) * 9 // 10

    def create(l2: float):
        return Ridge(l2) if table.is_regression else LogisticRegression(C=1 / l2, max_iter=200)

    def validate(l2: float) -> float:
        model = create(l2).fit(matrix[:cut], y[:cut])
        return table.compute_loss(table.predict(model, matrix[cut:]), y[cut:])

    model = create(min([0.3, 1, 3, 10, 30, 100], key=validate)).fit(matrix, y)
    return table.predict(model, encoder.transform(test))


PEERS = {"linear": predict_linear, "LightGBM": predict_lightgbm, "CatBoost": predict_catboost}
