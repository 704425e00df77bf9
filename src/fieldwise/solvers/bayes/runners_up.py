"""Crosses that only the rate model uses: too weak to sample, yet together they tell something."""

from dataclasses import replace

import numpy as np

from fieldwise.model.model import Model
from fieldwise.solvers.bayes.chain import Chain
from fieldwise.solvers.bayes.export import as_crosses
from fieldwise.solvers.crosses.keys import Cross, Keys

_MOST_CROSSES = 250
_MOST_CODES = 8_000_000
"""Rows times crosses. With more rows, the sampler itself finds the crosses that matter."""


def runners_up(chain: Chain, gains: dict[Cross, float]) -> dict[Cross, Keys]:
    """The most promising pairs that the chain lacks, if it has any crosses of its own."""
    pairs = [cross for cross in gains if len(cross) == 2 and cross not in chain.cross_keys]
    pairs = sorted((cross for cross in pairs if gains[cross] > 0), key=lambda cross: -gains[cross])
    room = _MOST_CODES // chain.design.n_rows - len(chain.cross_keys) // 3
    most = max(0, min(_MOST_CROSSES, room, 25 * len(chain.cross_keys)))
    return {cross: chain.design.cross_keys(cross) for cross in pairs[:most]}


def with_idle_crosses(
    model: Model, state: dict[str, np.ndarray], chain: Chain, added: dict[Cross, Keys]
) -> tuple[Model, dict[str, np.ndarray]]:
    """The model and its state, with further crosses that have no weight, doubt or evidence."""
    assert model.crosses and model.variance
    sizes = [keys.n_keys for keys in added.values()]

    def longer(array: np.ndarray, n_more: int = sum(sizes)) -> np.ndarray:
        return np.concatenate([array, np.zeros((n_more, *array.shape[1:]), array.dtype)])

    counts = [state["cross_counts"], *(keys.counts for keys in added.values())]
    state = state | {
        "cross_sizes": np.append(state["cross_sizes"], sizes),
        "cross_counts": np.concatenate(counts).astype(np.int32),
        "cross_evidence": longer(state["cross_evidence"]),
        "variances": longer(state["variances"], len(added)),
    }
    crosses = as_crosses(chain.cross_keys | added, longer(model.crosses.weights))
    spread = replace(model.variance, crosses=longer(model.variance.crosses))
    return replace(model, crosses=crosses, variance=spread), state
