"""Let a chain find the crosses, and whether factors, that its rows call for."""

import numpy as np

from fieldwise.encoding.column_encoders import BinEncoder
from fieldwise.solvers.bayes.chain import Chain
from fieldwise.solvers.bayes.design import Design
from fieldwise.solvers.bayes.holdout import NO_ROWS, Held
from fieldwise.solvers.bayes.keyed import Prior
from fieldwise.solvers.crosses.keys import Cross
from fieldwise.solvers.crosses.screening import CrossScreen

SWEEPS_PER_ROUND = 5
_CROSSES_PER_ROUND = 9
_CLEAR_Z_SCORE, _LIKELY_Z_SCORE = 2.5, 1.0
_FEW_COLUMNS = 6
_FEW_ROWS = 20_000
_MOST_KEYS = 3_000_000
_MOST_CODES = 300_000_000
"""Rows times crosses, for each output."""


def grow_crosses(chain: Chain, n_rounds: int) -> dict[Cross, float]:
    """In each round add the most promising crosses, and drop those that stay idle.

    Returns the gain that each candidate last promised.
    """
    design = chain.design
    screen = CrossScreen(
        {c.part: c.keys for c in design.one_hot}, chain.job.train.targets, chain.job.n_threads
    )
    lasting = set(chain.cross_keys) if chain.n_earlier_rows else set()
    for round_ in range(n_rounds):
        slopes = chain.likelihood.slopes(round_ % len(chain.outputs), chain.workings, chain.weights)
        chosen = screen.select(chain.cross_keys, *slopes, _CROSSES_PER_ROUND)
        n_before = len(chain.cross_keys)
        for cross in chosen:
            if _has_room(chain):
                chain.add_cross(cross)
        if len(chain.cross_keys) == n_before and round_ + 1 >= len(chain.outputs):
            break
        chain.sweep()
        Held.watch(chain, NO_ROWS, SWEEPS_PER_ROUND - 1)
        drop_idle_crosses(chain, lasting)
    return screen.gains


def _has_room(chain: Chain) -> bool:
    n_keys = sum(keys.n_keys for keys in chain.cross_keys.values())
    n_codes = len(chain.cross_keys) * chain.design.n_rows
    return (
        n_keys * len(chain.outputs) < max(_MOST_KEYS, chain.design.n_rows)
        and n_codes * len(chain.outputs) < _MOST_CODES
    )


def drop_idle_crosses(chain: Chain, lasting: set[Cross]) -> None:
    for cross in [cross for cross in chain.cross_keys if cross not in lasting]:
        if all(output.crosses[cross].is_idle(chain.n_kept) for output in chain.outputs):
            chain.drop_cross(cross)


def factors_are_harmless(design: Design) -> bool:
    """Among a few columns of ids, idle factors cost little time or accuracy, so they need no trial.

    Among many columns, or real values, they fit noise.
    """
    most_columns = _FEW_COLUMNS if design.n_rows >= 5000 else 2
    return len(design.factored) <= most_columns and design.loose.shape[1] == 0


def _recurring_ids(design: Design) -> set[int]:
    """The parts with many ids that recur, as users and items do, if there are few columns."""
    ids = {
        column.part
        for column in design.factored
        if 20 <= column.keys.n_keys <= design.n_rows / 5
        and not (design.parts and isinstance(design.parts[column.part], BinEncoder))
    }
    return ids if len(design.factored) <= _FEW_COLUMNS else set()


def start_factors(chain: Chain, n_factors: int, n_sweeps: int) -> None:
    """Add factors, with a head start of `n_sweeps` over crosses that could hold all their signal.

    Factors that find nothing at first fade for good. Long tables mostly leave them enough.
    """
    chain.add_factors(n_factors, Prior(chain.job.settings.l2))
    crosses, ids = list(chain.cross_keys), _recurring_ids(chain.design)
    is_tight = chain.design.n_rows < _FEW_ROWS or any(ids.issuperset(cross) for cross in crosses)
    if is_tight and crosses and not chain.n_earlier_rows:
        for cross in crosses:
            chain.drop_cross(cross)
        for _ in range(n_sweeps):
            chain.sweep()
        for cross in crosses:
            chain.add_cross(cross)


def try_factors(chain: Chain, held: np.ndarray, n_factors: int, n_sweeps: int) -> None:
    """Add factors for `n_sweeps` in all, and keep them if they explain what the `held` rows' mean
    scores without them get wrong. A test of that is far less noisy than comparing two losses."""
    watched, link = max(1, n_sweeps // 5), chain.job.link
    without = Held.watch(chain, held, watched)
    end = len(chain.history) + n_sweeps - watched
    start_factors(chain, n_factors, 3 * watched // 2)
    pair_scores = np.zeros_like(without.scores)
    while len(chain.history) < end:
        chain.sweep()
        if len(chain.history) > end - 2 * watched:
            pair_scores += np.column_stack([own.pair_scores[held] for own in chain.factors])
    targets = chain.job.train.targets[held]
    expected = without.chances.reshape(len(held), -1)[:, -link.n_outputs :]
    observed = (
        targets[:, None] == np.arange(link.n_outputs) if link.n_outputs > 1 else targets[:, None]
    )
    # What the factors merely took over from other effects does not count.
    known = np.column_stack([np.ones(len(held)), without.scores])
    novel = pair_scores - known @ np.linalg.lstsq(known, pair_scores)[0]
    agreement = ((observed - expected) * novel).sum(axis=1) * chain.job.train.sample_weight[held]
    least = _LIKELY_Z_SCORE if len(_recurring_ids(chain.design)) > 1 else _CLEAR_Z_SCORE
    if agreement.sum() <= least * np.linalg.norm(agreement):
        chain.drop_factors()
