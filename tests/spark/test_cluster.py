"""Spark in processes of its own, as users start it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyspark
from support import samples
from support.processes import run_python
from support.quality import constant_loss, loss_of

from fieldwise import load

ROOT = Path(__file__).parents[2]


def test_separate_executors_and_a_task_that_fails_once(tmp_path):
    home = Path(pyspark.__file__).parent
    environment = os.environ | {
        "PYSPARK_PYTHON": sys.executable,
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]),
        "SPARK_HOME": str(home),
        "SPARK_SCALA_VERSION": "2.13",
    }
    command = [
        *(home / "bin" / "spark-submit", "--master", "local-cluster[2,1,1024]"),
        *("--conf", "spark.ui.enabled=false", "--conf", "spark.log.level=WARN"),
        *("--conf", "spark.scheduler.minRegisteredResourcesRatio=1"),
        *(Path(__file__).with_name("on_cluster.py"), tmp_path),
    ]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr[-3000:]
    assert (tmp_path / "failed").exists()
    assert "Lost task" in process.stderr
    assert len(list(tmp_path.glob("executor-*"))) >= 2
    table, y = samples.clicks(3000)
    clean, retried = (load(tmp_path / f"{name}.fm") for name in ("clean", "retried"))
    np.testing.assert_array_equal(retried.raw_score(table), clean.raw_score(table))
    probabilities = np.load(tmp_path / "probabilities.npy")
    np.testing.assert_allclose(np.sort(probabilities, 0), np.sort(clean.predict_proba(table), 0))
    assert loss_of(clean, table, y) < 0.85 * constant_loss("logistic", y)


def test_the_manuals_examples_need_no_set_up(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/spark.md").read_text("utf-8"), re.S)
    inactive = os.pathsep.join(
        folder for folder in os.get_exec_path() if Path(folder) != Path(sys.executable).parent
    )
    assert "probability" in run_python("\n".join(blocks), folder=tmp_path, PATH=inactive).stdout
