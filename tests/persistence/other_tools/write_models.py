"""Train the small models in this folder with the real tools, and keep their predictions.

    pip install -r benchmarks/requirements.txt
    python tests/persistence/other_tools/write_models.py PATH_OF_THE_libFM_PROGRAM

The test rows hold indices and a field that the training rows lack.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy import sparse

HERE = Path(__file__).resolve().parent
N_FACTORS = 3


def write_rows(name, n_rows, fields, seed):
    """Return the matrix and 0/1 labels; files have those or ratings, with fields or without."""
    rng = np.random.default_rng(seed)
    shape = (n_rows, len(fields))
    matrix = (rng.random(shape) < 0.4) * rng.choice([1, 1, 0.5, -2, 3], shape)
    matrix[:, 0] = 1
    scores = matrix[:, 1] * matrix[:, 5] + matrix[:, 2] - 0.5 + rng.normal(0, 0.3, n_rows)
    labels = {"binary": (scores > 0) * 1, "regression": np.clip(np.round(3 + scores), 1, 5)}
    for task, suffix in [(task, suffix) for task in labels for suffix in ("svm", "ffm")]:
        with Path(f"{name}.{task}.{suffix}").open("w") as file:
            for label, row in zip(labels[task], matrix, strict=True):
                names = [f"{f}:{i}" if suffix == "ffm" else i for i, f in enumerate(fields)]
                entries = [f"{name}:{x:g}" for name, x in zip(names, row, strict=True) if x]
                print(f"{label:g}", *entries, file=file)
    return sparse.csr_matrix(matrix.astype(np.float32)), labels["binary"]


def write_xlearn(kind, task, solver, normalized):
    import xlearn

    name = f"xlearn-{kind}-{task}-{solver}-{'norm' if normalized else 'nonorm'}"
    learner, suffix = getattr(xlearn, f"create_{kind}")(), "ffm" if kind == "ffm" else "svm"
    learner.setTrain(f"train.{task}.{suffix}")
    learner.setTest(f"test.{task}.{suffix}")
    if (
        kind == "linear" or solver != "ftrl"
    ):  # else the text lacks the factors past k that it trains
        learner.setTXTModel(str(HERE / f"{name}.txt"))
    if not normalized:
        learner.disableNorm()
    if task == "binary":
        learner.setSigmoid()
    options = {"task": "binary" if task == "binary" else "reg", "opt": solver, "k": N_FACTORS}
    learner.fit({**options, "lr": 0.2 if normalized else 0.02}, str(HERE / f"{name}.model"))
    learner.predict(str(HERE / f"{name}.model"), str(HERE / f"{name}.out"))


def write_libffm(train, test, fields, normalized):
    import pylibffm

    def restrided(vector):  # under NumPy 2, pylibffm's vectors claim a stride of 0
        return np.lib.stride_tricks.as_strided(vector, strides=(vector.itemsize,))

    name = f"libffm-{'norm' if normalized else 'nonorm'}"
    options = {"k": N_FACTORS, "normalization": normalized}
    model = pylibffm.train(*train, fields[: train[0].shape[1]], ".", options)
    model.W = restrided(model.W)
    model.save(str(HERE / f"{name}.model"))
    np.savetxt(HERE / f"{name}.out", restrided(model.predict(test[0], fields)), "%.7g")


def write_libfm(program, task, method, dimensions):
    name = HERE / f"libfm-{task}-{method}-{dimensions.replace(',', '')}"
    files = f"-train train.{task}.svm -test test.{task}.svm -out {name}.out -save_model {name}.txt"
    settings = f"-task {'c' if task == 'binary' else 'r'} -method {method} -dim {dimensions}"
    steps = "-iter 20 -learn_rate 0.01 -regular 0,1,1" if method == "als" else "-learn_rate 0.01"
    subprocess.run([program, *f"{files} {settings} {steps} -seed 1".split()], check=True)


def main(libfm):
    os.environ.setdefault("USER", "test")  # xLearn aborts without it
    fields = np.array([0, 0, 0, 1, 1, 1, 2, 2, 2, 1, 3])
    train, test = write_rows("train", 300, fields[:9], 0), write_rows("test", 20, fields, 1)
    with Path("test.binary.ffm").open() as rows:  # for xLearn: known indices in other fields
        odd = rows.read().replace("2:7:", "3:7:").replace(" 1:4:", " 0:2:1 2:2:-1 1:4:")
    for path in ("test.binary.ffm", "test.binary.svm", "test.regression.svm"):
        shutil.copy(path, HERE)
    write_libffm(train, test, fields, normalized=True)
    write_libffm(train, test, fields, normalized=False)
    for path in (Path("test.binary.ffm"), HERE / "test.xlearn.ffm"):
        path.write_text(odd)
    write_xlearn("linear", "binary", "ftrl", normalized=True)
    write_xlearn("fm", "binary", "adagrad", normalized=True)
    write_xlearn("fm", "regression", "sgd", normalized=False)
    write_xlearn("ffm", "binary", "adagrad", normalized=True)
    write_xlearn("ffm", "binary", "ftrl", normalized=False)
    write_libfm(libfm, "binary", "sgd", f"1,1,{N_FACTORS}")
    write_libfm(libfm, "binary", "als", f"0,0,{N_FACTORS}")
    write_libfm(libfm, "regression", "als", f"1,1,{N_FACTORS}")
    write_libfm(libfm, "regression", "sgd", "1,1,0")


if __name__ == "__main__":
    program = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(program)
