"""Choose a peer's step and L2 penalty on the validation rows.

From each of the peer's starts, the search moves along one axis of a grid at a time, for as long as
the loss falls. Each trial runs on one thread under the peer's own early stopping, and is cached.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.cache import cached
from benchmarks.cases import MODELS, Case, Setting, Trial
from benchmarks.measure import in_fresh_process
from benchmarks.peers import PEERS

_GRID = {
    "step": (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0),
    "l2": (2e-7, 2e-6, 2e-5, 2e-4, 2e-3, 2e-2, 2e-1),
}

# Losses this close are a tie, which the quicker setting wins: a small step that spends dozens of
# epochs on the last digit would make the peer look slow.
_TIE = 1.001


def best_trial(peer: str, case: Case) -> Trial:
    """Search at the model's smallest k, where trials are cheap, and retry the winners at this k."""
    smallest = min(n_factors for model, n_factors in MODELS.values() if model == case.model)
    cheap_case = replace(case, n_factors=smallest)
    winners = [_winner(_search(peer, cheap_case, start)) for start in PEERS[peer].STARTS]
    return _winner([_trial(peer, case, winner.setting) for winner in winners])


def _search(peer: str, case: Case, start: Setting) -> list[Trial]:
    here = _trial(peer, case, start)
    trials = [here]
    before = None
    while here != before:
        before = here
        for axis, direction in (("step", 1), ("step", -1), ("l2", 1), ("l2", -1)):
            for setting in _ray(here.setting, axis, direction):
                trials.append(_trial(peer, case, setting))
                if trials[-1].validation_loss * _TIE >= here.validation_loss:
                    break
                here = trials[-1]
    return trials


def _ray(setting: Setting, axis: str, direction: int) -> Iterator[Setting]:
    """Yield the grid's settings beyond this one, nearest first."""
    values = _GRID[axis][::direction]
    for value in values[values.index(getattr(setting, axis)) + 1 :]:
        yield replace(setting, **{axis: value})


def _winner(trials: list[Trial]) -> Trial:
    lowest = min(trial.validation_loss for trial in trials)
    ties = [trial for trial in trials if trial.validation_loss <= lowest * _TIE]
    return min(ties, key=lambda trial: (trial.epochs, trial.validation_loss))


def _trial(peer: str, case: Case, setting: Setting) -> Trial:
    case = replace(case, threads=1)

    def run() -> list[float]:
        print(f"Tuning {peer} on {case}: {setting}", file=sys.stderr)
        return in_fresh_process(PEERS[peer].validation_curve, case, setting, threads=1)

    path = case.dataset.folder / "tuning" / f"{peer} {case.model}{case.n_factors} {setting}.json"
    curve = np.nan_to_num(cached(path, run), nan=np.inf)
    return Trial(setting, epochs=int(curve.argmin()) + 1, validation_loss=float(curve.min()))
