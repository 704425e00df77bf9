"""Models in processes that do not have fieldwise, and behind the example service."""

import http.client
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import zoo
from support.processes import run_python

from fieldwise import archive

EXAMPLES = Path(__file__).parents[2] / "examples"


def as_json_lines(data):
    if isinstance(data, pd.DataFrame):
        if "day" in data:
            data = data.assign(day=(data["day"] - pd.Timestamp(0)).dt.total_seconds())
        return data.to_json(orient="records", lines=True, double_precision=15)
    rows = [
        [[*map(int, f"0:{name}".split(":")[-2:]), value] for name, value in row.items()]
        for row in zoo.as_dicts(data)
    ]
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize("name", zoo.ALL)
def test_the_documented_formula_on_the_files_bytes(name, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_MIN_COMPRESSED_BYTES", 1)  # as a large model's crosses are
    estimator, _, new = zoo.case(name)
    estimator.save(tmp_path / "model.fm")
    # Isolated, and without any installed package.
    command = [sys.executable, "-I", "-S", EXAMPLES / "score_model_file.py", tmp_path / "model.fm"]
    lines = subprocess.check_output(command, input=as_json_lines(new), text=True).splitlines()
    assert_allclose(list(map(json.loads, lines)), zoo.predictions(estimator, new), 1e-5, 1e-5)


def test_onnx_runtime_alone(tmp_path):
    estimator, _, new = zoo.case("default")
    estimator.to_onnx(tmp_path / "model.onnx")
    script = """
        import json, sys
        sys.modules["fieldwise"] = sys.modules["onnx"] = None  # importing them now fails
        import numpy as np, onnxruntime
        rows = json.loads(sys.argv[1])
        inputs = {name: np.array(rows[name], str) for name in ("user", "item", "city")}
        inputs["price"] = np.array(rows["price"])
        session = onnxruntime.InferenceSession("model.onnx")
        print(session.run(["probabilities"], inputs)[0].tolist())
    """
    actual = run_python(script, json.dumps(new.to_dict("list")), folder=tmp_path).stdout
    assert_allclose(json.loads(actual), estimator.predict_proba(new), atol=1e-5)


def test_the_example_service(tmp_path):
    estimator, _, new = zoo.case("default")
    estimator.save(tmp_path / "model.fm", training_state=False)
    command = [sys.executable, EXAMPLES / "serve.py", tmp_path / "model.fm", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service:

        def post(body):
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.request("POST", "/", body)
            with connection.getresponse() as response:
                return response.status, json.load(response)

        try:
            port = int(service.stdout.readline().split()[-1])
            with ThreadPoolExecutor(4) as pool:
                replies = list(pool.map(post, as_json_lines(new).splitlines()))
            refusals = [post(body) for body in ('{"user": 1}', "[1]", "{", "")]
        finally:
            service.terminate()
    actual = np.array([reply["probabilities"]["True"] for _, reply in replies])
    assert_allclose(actual, estimator.predict_proba(new)[:, 1], atol=1e-6)
    assert [status for status, _ in refusals] == [400] * 4
    assert "lacks the columns 'item'" in refusals[0][1]["error"]
