"""Time whole runs from files beside xLearn and libffm, and train under a memory cap.

    pip install -r benchmarks/requirements.txt
    python -m benchmarks.files
    python -m benchmarks.files --parts compare --models fm16 --reuse-peers

The rows are the generated click log, with ids seen once pooled. Every tool gets two threads, and
the files are in the page cache. fieldwise is timed as a whole process, from the interpreter's start
to its exit, with its kernels cached on disk: the best of `--repeats`. The peers are timed once,
without the start and the import of their Python wrappers. Every tool has its default step and
penalty: those that `benchmarks.gradient` tunes for an early stop overfit by the fifth epoch.

compare  From libffm text to a saved model in 5 epochs, and from that model and the same text to a
         file of probabilities; for fieldwise also from the raw CSV file. pylibffm cannot predict
         from text, so libffm's figure for that is its parser alone: less than it would take.
         "best epoch" is fieldwise's default: it holds rows out, and may stop before the fifth.
parse    From libffm text to rows, on one thread; libffm's go to its binary cache.
capped   Peak resident memory and test loss of a streamed fit, beside those of the fit in memory.
         Both hash the ids. The cap, for the whole process, is a tenth of the file's size.

The exit status is 1 if the cap is passed, or a test loss of ours is more than 0.5% above the one
that it is set against.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.cache import cached
from benchmarks.cases import MODELS, Case
from benchmarks.data.click_files import ClickFiles
from benchmarks.data.click_log import TARGET
from benchmarks.data.encoded import Dataset
from benchmarks.measure import in_fresh_process, log_loss, run_fieldwise, timed
from benchmarks.options import WORK, new_parser
from benchmarks.peers import PEERS, libffm, xlearn
from benchmarks.report import print_table

_EPOCHS, _THREADS = 5, 2
_ALLOWED_LOSS_EXCESS = 0.005
_FILE_OVER_CAP, _STREAMED_MEMORY, _CAPPED_HASH_SIZE = 10, "32MB", 8192
_PARTS = ("compare", "parse", "capped")


class Benchmark:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.files = ClickFiles(options.work, options.rows)
        self.failures: list[str] = []

    def compare(self, model: str) -> None:
        case = Case(Dataset(self.options.work / "clicks"), *MODELS[model], _THREADS)
        names = [name for name in PEERS if case.model in PEERS[name].MODELS]
        peers = {name: self._peer(name, case) for name in names}
        rows = [[f"{case.model.upper()} k={case.n_factors}", "train s", "predict s", "test loss"]]
        for name, figures in peers.items():
            loss = f"{figures['loss']:.4f}"
            rows.append([name, f"{figures['train']:.2f}", f"{figures['predict']:.2f}", loss])
        for name, path_of, keeps_best in [
            ("libffm text, last epoch", self.files.libffm, False),
            ("libffm text, best epoch", self.files.libffm, True),
            ("raw CSV, best epoch", self.files.csv, True),
        ]:
            command = self._training(model, path_of("train"), keeps_best)
            cells = [self._beside(peers, "train", command)]
            command = ["predict", self._model, path_of("train"), "--output", self.scratch / "out"]
            cells.append(self._beside(peers, "predict", [*command, "--n-jobs", _THREADS]))
            loss = self._test_loss(path_of("test"))
            self._check(loss, min(figures["loss"] for figures in peers.values()))
            rows.append([f"fieldwise, {name}", *cells, f"{loss:.4f}"])
        print()
        print_table(rows)

    def parse(self) -> None:
        text = self.files.libffm("train")
        ours = min(in_fresh_process(_parse, text, threads=1) for _ in range(self.options.repeats))
        theirs, megabytes = self._libffm_parse_seconds(), text.stat().st_size / 1e6
        print(f"\nParsing: libffm {megabytes / theirs:.0f} MB/s, ", end="")
        print(f"fieldwise {megabytes / ours:.0f} MB/s ({theirs / ours:.1f}x)")

    def capped(self) -> None:
        files = ClickFiles(self.options.work, self.options.capped_rows)
        train, losses = files.csv("train"), []
        cap = train.stat().st_size / 1e6 / _FILE_OVER_CAP
        rows = [[f"FM k=16, {_FILE_OVER_CAP * cap:.0f} MB of CSV", "peak MB", "test loss"]]
        for memory in [_STREAMED_MEMORY, "1TB"]:
            options = ["--memory", memory, "--hash-size", _CAPPED_HASH_SIZE]
            peak = run_fieldwise([*self._training("fm16", train), *options]).megabytes
            losses.append(self._test_loss(files.csv("test")))
            rows.append([f"--memory {memory}", f"{peak:.0f}", f"{losses[-1]:.4f}"])
            if memory == _STREAMED_MEMORY and peak > cap:
                self.failures.append(f"The streamed fit took more than its cap of {cap:.0f} MB.")
        self._check(*losses)
        print()
        print_table(rows)

    @property
    def _model(self) -> Path:
        return self.scratch / "model.fm"

    def _training(self, model: str, path: Path, keeps_best: bool = False) -> list:
        kind, n_factors = MODELS[model]
        target = ["--target", TARGET] if path.suffix == ".csv" else []
        settings = f"--model {kind} --n-factors {n_factors} --solver adagrad --n-jobs {_THREADS}"
        epochs = f"--max-iter {_EPOCHS}" + ("" if keeps_best else " --no-early-stopping")
        return ["train", path, *target, "--output", self._model, *f"{settings} {epochs}".split()]

    def _beside(self, peers: dict[str, dict], part: str, command: list) -> str:
        """Our time, and the faster peer's over it."""
        seconds = min(run_fieldwise(command).seconds for _ in range(self.options.repeats))
        return f"{seconds:.2f} ({min(peer[part] for peer in peers.values()) / seconds:.1f}x)"

    def _test_loss(self, test: Path) -> float:
        run_fieldwise(["predict", self._model, test, "--output", self.scratch / "out"])
        return log_loss(self.files.test_labels(), np.loadtxt(self.scratch / "out", skiprows=1))

    def _check(self, loss: float, other: float) -> None:
        if not loss <= other * (1 + _ALLOWED_LOSS_EXCESS):
            self.failures.append(f"A test loss of {loss:.4f} is too far above {other:.4f}.")

    def _peer(self, name: str, case: Case) -> dict[str, float]:
        setting = PEERS[name].STARTS[0]
        train, test = self.files.libffm("train"), self.files.libffm("test")
        model, output = self.scratch / "peer.model", self.scratch / "out"

        def run(function, *arguments) -> float:
            return in_fresh_process(function, case, setting, *arguments, threads=_THREADS)

        def measure() -> dict[str, float]:
            figures = {"train": run(PEERS[name].train_file, _EPOCHS, train, model)}
            if name == "libffm":  # imported, it predicts as libffm does
                run_fieldwise(["import", model, "--tool", "libffm", "--output", self._model])
                return figures | {
                    "predict": self._libffm_parse_seconds(),
                    "loss": self._test_loss(test),
                }
            figures["predict"] = run(xlearn.predict_file, model, train, output)
            run(xlearn.predict_file, model, test, output)
            return figures | {"loss": log_loss(self.files.test_labels(), np.loadtxt(output))}

        return self._cached(f"{name} {case}, {setting}", measure)

    def _libffm_parse_seconds(self) -> float:
        paths = self.files.libffm("train"), self.scratch / "rows.bin"
        return self._cached("parse", lambda: in_fresh_process(libffm.parse_file, *paths, threads=1))

    def _cached(self, name: str, measure):
        path = self.files.csv("train").parent / "figures" / f"{name}.json"
        return cached(path, measure, refresh=not self.options.reuse_peers)


def _parse(text: Path) -> float:
    from fieldwise.files.source import DataFile, Files
    from fieldwise.files.sparse_text import read_sparse_text

    def batches():
        return read_sparse_text(
            DataFile(text, text.name), Files(text), has_fields=True, n_threads=1
        )

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # or reading would overlap parsing
    next(batches())  # loads the kernels
    return timed(lambda: sum(len(batch.data) for batch in batches()))[0]


def main() -> None:
    parser = new_parser(_PARTS, WORK)
    add = parser.add_argument
    add("--rows", type=int, default=2_000_000)
    add("--models", nargs="+", choices=MODELS, default=["fm16", "ffm4"])
    add("--repeats", type=int, default=3)
    add("--capped-rows", type=int, default=14_000_000, help="their fit in memory takes 12 GB")
    add("--reuse-peers", action="store_true", help="take the peers' figures from their last run")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        benchmark = Benchmark(options, Path(scratch))
        for model in options.models if "compare" in options.parts else []:
            benchmark.compare(model)
        for part in ("parse", "capped"):
            if part in options.parts:
                getattr(benchmark, part)()
    sys.exit("\n".join(benchmark.failures) or None)


if __name__ == "__main__":
    main()
