"""libffm, through pylibffm. It trains on OMP_NUM_THREADS threads, and always predicts on one."""

import ctypes
from pathlib import Path

import numpy as np

from benchmarks.cases import MAX_EPOCHS, Case, Figures, Setting, Trial
from benchmarks.data.encoded import Dataset
from benchmarks.measure import PeakMemory, best_seconds, log_loss, repeated, timed
from benchmarks.peers.printout import recorded

MODELS = {"ffm"}
# Its defaults. Unnormalised rows need smaller initial factors, for which it has no option.
STARTS = [Setting(step=0.2, l2=2e-5)]

_HEADER_OR_EPOCH = r"^\s*(iter|\d+)\s"
_VALIDATION_LOSS = r"^\s*\d+\s+\S+\s+(\S+)"


def validation_curve(case: Case, setting: Setting) -> list[float]:
    import pylibffm

    train, validation = (_binary_rows(case.dataset, split) for split in ("train", "validation"))
    options = {**_options(case, setting, MAX_EPOCHS), "auto_stop": True}
    printout, _ = recorded(lambda: pylibffm.train_with_bin(train, options, validation))
    return printout.numbers(_VALIDATION_LOSS)


def measure(case: Case, trial: Trial) -> Figures:
    import pylibffm

    train = _binary_rows(case.dataset, "train")
    options = _options(case, trial.setting, trial.epochs)
    memory = PeakMemory()

    def fit():
        printout, (seconds, model) = recorded(
            lambda: timed(lambda: pylibffm.train_with_bin(train, options))
        )
        epoch_seconds = float(np.median(np.diff(printout.times(_HEADER_OR_EPOCH))))
        return epoch_seconds, seconds, memory.megabytes(), model

    epoch_seconds, fit_seconds, peaks, models = zip(*repeated(fit), strict=True)
    X_test, y_test = case.dataset.rows("test")
    fields, model = case.dataset.fields, models[0]
    model.W = _restrided(model.W)
    return Figures(
        epochs=trial.epochs,
        validation_loss=trial.validation_loss,
        test_loss=log_loss(y_test, _restrided(model.predict(X_test, fields))),
        epoch_seconds=min(epoch_seconds),
        fit_seconds=min(fit_seconds),
        predict_seconds=best_seconds(lambda: model.predict(X_test, fields)),
        peak_megabytes=peaks[0],  # later peaks include the earlier repeats' models
    )


def _restrided(vector: np.ndarray) -> np.ndarray:
    """Under NumPy 2, pylibffm's vectors hold the right numbers but claim a stride of 0."""
    return np.lib.stride_tricks.as_strided(vector, strides=(vector.itemsize,))


def _options(case: Case, setting: Setting, epochs: int) -> dict:
    return {"k": case.n_factors, "eta": setting.step, "lambda": setting.l2, "nr_iters": epochs}


def _binary_rows(dataset: Dataset, split: str) -> Path:
    """Return libffm's binary cache of a split, writing it on first use."""
    import pylibffm

    path = dataset.folder / f"{split}.libffm.bin"
    if not path.exists():
        written, _ = pylibffm.make_bin(dataset.folder, *dataset.rows(split), dataset.fields)
        Path(written).replace(path)
    return path


def train_file(case: Case, setting: Setting, epochs: int, text: Path, model_file: Path) -> float:
    """Return the seconds from libffm text to a saved model, as `ffm-train` goes about it."""
    import pylibffm

    def train() -> None:
        parse_file(text, cache)
        model = pylibffm.train_with_bin(cache, _options(case, setting, epochs))
        model.W = _restrided(model.W)
        model.save(str(model_file))

    cache = model_file.with_suffix(".bin")
    return recorded(lambda: timed(train))[1][0]


def parse_file(text: Path, cache: Path) -> float:
    """Return the seconds that libffm takes to read text into its binary cache."""
    import pylibffm

    # pylibffm does not wrap `ffm_read_problem_to_disk(std::string, std::string)`, but exports it.
    symbol = (
        "_ZN3ffm24ffm_read_problem_to_diskENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES5_"
    )
    read = ctypes.CDLL(pylibffm.wrapper.__file__)[symbol]
    paths = [_String(bytes(path), len(bytes(path)), len(bytes(path))) for path in (text, cache)]
    cache.unlink(missing_ok=True)
    return recorded(lambda: timed(lambda: read(*map(ctypes.byref, paths))))[1][0]


class _String(ctypes.Structure):
    """libstdc++'s."""

    _fields_ = (
        ("text", ctypes.c_char_p),
        ("size", ctypes.c_size_t),
        ("capacity", ctypes.c_size_t),
        ("unused", ctypes.c_size_t),
    )
