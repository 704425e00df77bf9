"""Time fieldwise's AdaGrad solver beside xLearn and libffm, and check its test loss.

    pip install -r benchmarks/requirements.txt
    python -m benchmarks.gradient --data FOLDER
    python -m benchmarks.gradient --datasets clicks --models ffm4 --threads 1 --reuse-peers

Every tool gets the same one-hot rows, and is measured in a process of its own. fieldwise runs on
its defaults. The peers' step and L2 penalty, and xLearn's row normalisation, are tuned on the
validation rows, untimed; the first run spends most of its time on that, and later runs reuse it.
Each tool then trains, with no validation rows, up to the epoch of its best validation loss.
Timings under a second are the best of up to five.

s/epoch     Training alone. Peers: the median gap between the lines that they print per epoch.
            fieldwise: the slope between whole fits of one epoch and of at least five.
s to it     From rows in memory to weights at the tool's best validation loss, set-up included.
            xLearn: from "Initialize model" to its last epoch, so without reading rows or saving.
            libffm: the training call, which streams its binary cache; writing that is left out.
            fieldwise: the whole of `fit` on a CSR matrix, input checks included, kernels loaded.
            A peer is taken to reach its one-thread loss in as many epochs on several threads.
ours to it  The shortest whole `fit` whose validation loss is at or under that peer's best.
predict ms  Scoring the test rows, with the model and rows in memory. xLearn: the quicker of its
            prediction phase, which writes text, and a validation pass, which does not.
            libffm: `predict` on a CSR matrix, always on one thread. fieldwise: `predict_proba`.
peak MB     Peak resident memory while loading the training rows and fitting, less that of the
            interpreter and imports (for fieldwise, with its kernels loaded). fieldwise's includes
            the CSR matrix and xLearn's its copy of the rows; libffm holds a block at a time.

Lock-free threads can be slower than one thread, when cores share no cache, and on a virtual
machine that changes from run to run: read a two-thread ratio beside the peer's one-thread time.

The exit status is 1 if a test loss of ours is more than 0.5% above the best peer's.
"""

import argparse
import sys
from dataclasses import asdict

from benchmarks import ours, report
from benchmarks.cache import cached
from benchmarks.cases import MODELS, Case, Comparison, Figures, Trial
from benchmarks.data.encoded import load_dataset
from benchmarks.data.tables import TARGETS
from benchmarks.measure import in_fresh_process
from benchmarks.options import WORK, add_data, new_parser
from benchmarks.peers import PEERS
from benchmarks.peers.tuning import best_trial

_ALLOWED_LOSS_EXCESS = 0.005


def main() -> None:
    options = _parse_options()
    try:
        datasets = [load_dataset(name, options.data, options.work) for name in options.datasets]
    except FileNotFoundError as error:
        sys.exit(f"Check --data: {error}")

    results = []
    for dataset in datasets:
        for model in options.models:
            for threads in options.threads:
                case = Case(dataset, *MODELS[model], threads)
                results.append(_compare(case, options.reuse_peers, options.peers_only))
                report.print_case(results[-1])
    report.print_summary(results)

    # Negated, so that a NaN loss fails too.
    worse = [r.case for r in results if r.ours and not r.test_loss_excess <= _ALLOWED_LOSS_EXCESS]
    if worse:
        heading = f"Test loss is more than {_ALLOWED_LOSS_EXCESS:.1%} above the best peer's on:"
        sys.exit("\n  ".join([f"\n{heading}", *map(str, worse)]))


def _compare(case: Case, reuse_peers: bool, peers_only: bool) -> Comparison:
    trials = {peer: best_trial(peer, case) for peer in PEERS if case.model in PEERS[peer].MODELS}
    settings = {peer: trial.setting for peer, trial in trials.items()}
    peers = {peer: _measure_peer(peer, case, trial, reuse_peers) for peer, trial in trials.items()}
    if peers_only:
        return Comparison(case, settings, peers, ours=None, reached={})
    targets = {peer: trial.validation_loss for peer, trial in trials.items()}
    curve = in_fresh_process(ours.validation_curve, case, threads=case.threads)
    figures, reached = in_fresh_process(ours.measure, case, curve, targets, threads=case.threads)
    return Comparison(case, settings, peers, figures, reached)


def _measure_peer(peer: str, case: Case, trial: Trial, reuse: bool) -> Figures:
    def measure() -> dict:
        return asdict(in_fresh_process(PEERS[peer].measure, case, trial, threads=case.threads))

    path = case.dataset.folder / "figures" / f"{peer} {case}, {trial.setting}.json"
    return Figures(**cached(path, measure, refresh=not reuse))


def _parse_options() -> argparse.Namespace:
    parser = new_parser(work=WORK)
    add_data(parser, required=False)
    add = parser.add_argument
    add("--datasets", nargs="+", choices=TARGETS, default=list(TARGETS))
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--threads", nargs="+", type=int, default=[1, 2])
    add("--reuse-peers", action="store_true", help="take the peers' figures from their last run")
    add("--peers-only", action="store_true", help="tune and measure the peers, without fieldwise")
    options = parser.parse_args()
    if min(options.threads) < 1:
        parser.error("--threads must be at least 1")
    return options


if __name__ == "__main__":
    main()
