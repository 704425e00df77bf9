"""xLearn, through its Python package, which takes its rows and models as files."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.cases import MAX_EPOCHS, Case, Figures, Setting, Trial
from benchmarks.data.libffm_text import libffm_text
from benchmarks.measure import MAX_REPEATS, PeakMemory, log_loss, repeated, timed
from benchmarks.peers.printout import Printout, recorded

MODELS = {"fm", "ffm"}
# Its defaults, and a start on unnormalised rows: normalising divides an FM's interactions by the
# square of the number of fields, which leaves little more than a linear model.
STARTS = [Setting(step=0.2, l2=2e-5), Setting(step=0.05, l2=2e-3, normalized=False)]

_UNNORMALIZED_INIT = 0.05  # the default, 0.66, starts such rows at scores in the tens
NO_MODEL_FILE = "none"
_HEADER_OR_EPOCH = r"\] Epoch |^\[\s*\d+%"
_VALIDATION_LOSS = r"^\[\s*\d+%\s*\]\s+\d+\s+\S+\s+(\S+)"


def validation_curve(case: Case, setting: Setting) -> list[float]:
    learner = _learner(case, setting)
    learner.setTrain(str(libffm_text(case.dataset, "train")))
    learner.setValidate(str(libffm_text(case.dataset, "validation")))
    printout = _fit(learner, case, _options(setting, MAX_EPOCHS))
    return printout.numbers(_VALIDATION_LOSS)


def measure(case: Case, trial: Trial) -> Figures:
    train = libffm_text(case.dataset, "train")
    setting = trial.setting
    options = _options(setting, trial.epochs)
    _learner(case, setting)  # imports xLearn ahead of the memory baseline
    memory = PeakMemory()

    with tempfile.TemporaryDirectory(dir=case.dataset.folder) as scratch:
        model_file = Path(scratch, "model")

        def fit() -> tuple[float, float, float]:
            learner = _learner(case, setting)
            learner.setTrain(str(train))
            printout = _fit(learner, case, options, str(model_file))
            times = printout.times(_HEADER_OR_EPOCH)
            fit_seconds = times[-1] - printout.times("Initialize model")[0]
            return float(np.median(np.diff(times))), fit_seconds, memory.megabytes()

        epoch_seconds, fit_seconds, peaks = zip(*repeated(fit), strict=True)
        predict_seconds, probabilities = _predict(case, setting, model_file)
        predict_seconds = min(predict_seconds, _scoring_pass_seconds(case, setting, model_file))

    return Figures(
        epochs=trial.epochs,
        validation_loss=trial.validation_loss,
        test_loss=log_loss(case.dataset.labels("test"), probabilities),
        epoch_seconds=min(epoch_seconds),
        fit_seconds=min(fit_seconds),
        predict_seconds=predict_seconds,
        peak_megabytes=peaks[0],  # xLearn does not free its rows between fits
    )


def _predict(case: Case, setting: Setting, model_file: Path) -> tuple[float, np.ndarray]:
    """Return the seconds between loading and clearing up, and the test rows' probabilities."""
    output = model_file.with_name("probabilities")
    learner = _learner(case, setting)
    learner.setTest(str(libffm_text(case.dataset, "test")))
    learner.setSigmoid()
    with _on_cores(case.threads):  # prediction ignores `nthread`
        printout, _ = recorded(lambda: learner.predict(str(model_file), str(output)))
    seconds = printout.times("Clear the xLearn")[0] - printout.times("Start to predict")[0]
    return seconds, np.loadtxt(output)


def _scoring_pass_seconds(case: Case, setting: Setting, model_file: Path) -> float:
    """Time scoring without writing text: an epoch of one row, validated on the test rows."""
    learner = _learner(case, setting)
    learner.setPreModel(str(model_file))
    learner.setTrain(str(libffm_text(case.dataset, "train", n_rows=1)))
    learner.setValidate(str(libffm_text(case.dataset, "test")))
    learner.disableEarlyStop()
    printout = _fit(learner, case, {"epoch": MAX_REPEATS})
    return float(np.diff(printout.times(_HEADER_OR_EPOCH)).min())


def new_learner(model: str):
    os.environ.setdefault("USER", "benchmark")  # xLearn aborts without it
    import xlearn

    return xlearn.create_ffm() if model == "ffm" else xlearn.create_fm()


def _learner(case: Case, setting: Setting):
    learner = new_learner(case.model)
    if not setting.normalized:
        learner.disableNorm()
    return learner


def _options(setting: Setting, epochs: int) -> dict:
    options = {"lr": setting.step, "lambda": setting.l2, "epoch": epochs}
    return options if setting.normalized else {**options, "init": _UNNORMALIZED_INIT}


def _fit(learner, case: Case, options: dict, model_file: str = NO_MODEL_FILE) -> Printout:
    with tempfile.TemporaryDirectory() as logs:
        shared = {"task": "binary", "k": case.n_factors, "nthread": case.threads}
        options = {**shared, "log": f"{logs}/log", **options}
        return recorded(lambda: learner.fit(options, model_file))[0]


@contextmanager
def _on_cores(n_cores: int) -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:n_cores])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def train_file(case: Case, setting: Setting, epochs: int, text: Path, model_file: Path) -> float:
    """Return the seconds from libffm text to a saved model, without the import."""
    learner = _learner(case, setting)
    learner.setTrain(str(text))
    with without_cache(text):
        return timed(lambda: _fit(learner, case, _options(setting, epochs), str(model_file)))[0]


def predict_file(case: Case, setting: Setting, model_file: Path, text: Path, output: Path) -> float:
    learner = _learner(case, setting)
    learner.setTest(str(text))
    learner.setSigmoid()
    with without_cache(text), _on_cores(case.threads):
        return recorded(lambda: timed(lambda: learner.predict(str(model_file), str(output))))[1][0]


@contextmanager
def without_cache(text: Path) -> Iterator[None]:
    """xLearn leaves parsed rows beside the text, and would read those the next time."""
    try:
        yield
    finally:
        text.with_name(f"{text.name}.bin").unlink(missing_ok=True)
