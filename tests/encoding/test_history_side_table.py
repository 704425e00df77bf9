"""A user's history is a side table like any other when explaining, serving and exporting."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from onnxruntime import InferenceSession
from support import samples

from fieldwise import FMRegressor


@pytest.mark.parametrize(
    "settings",
    [{"max_iter": 20, "n_factors": 3, "random_state": 0}, samples.QUICK | {"max_iter": 2}],
)
def test_a_model_with_user_history(settings, tmp_path):
    table, y = samples.ratings(600)
    table = table[["user", "item"]].assign(day=pd.date_range("2020", periods=600))
    estimator = FMRegressor(user_history=("user", "item", "day"), **settings).fit(table, y)
    new = table[:40].replace({"user": {"u1": "new", "u2": None}})
    expected = estimator.predict(new)
    values = estimator.explain(new)
    assert list(values) == ["user", "item", "day", "(baseline)"]
    assert "user.(history)" in estimator.explain(new, by="field")
    assert_allclose(values.sum(axis=1), expected, atol=1e-3)
    # In training, a row's last item is the one before its own.
    assert abs(values["(baseline)"][0] - estimator.predict(table).mean()) < 0.1 * y.std()
    assert_allclose(list(map(estimator.predict_one, new.to_dict("records"))), expected, atol=1e-3)
    estimator.to_onnx(tmp_path / "model.onnx")
    exported = InferenceSession(tmp_path / "model.onnx").run(None, estimator.onnx_inputs(new))[0]
    assert_allclose(exported, expected, atol=1e-3)
    assert len(estimator.strongest_pairs(new, 3)) == 3
