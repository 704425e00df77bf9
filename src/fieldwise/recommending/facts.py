"""A fitted recommender, with what its summary tells."""

from typing import NamedTuple

import numpy as np

from fieldwise.recommending.ranker import Ranker


class Fit(NamedTuple):
    ranker: Ranker
    weight: str | None
    unused: list[str]
    """Columns of the interactions that it did not read."""
    n_sweeps: int
    history: list[dict[str, float]]

    @property
    def sizes(self) -> dict[str, int]:
        ranker = self.ranker
        tables = [ranker.users.vectors, ranker.users.feature_vectors, ranker.items.vectors]
        tables += [ranker.items.feature_vectors, ranker.context.vectors if ranker.context else None]
        return {
            **dict(zip(("n_users", "n_items"), ranker.taken.shape, strict=True)),
            "n_pairs": ranker.taken.nnz,
            "n_weights": sum(vectors.size for vectors in tables if vectors is not None),
        }

    @property
    def settings(self) -> dict[str, float]:
        ranker = self.ranker
        settings = {"n_factors": ranker.n_factors, **vars(ranker.settings)}
        if not (ranker.users.side or ranker.items.side):
            del settings["feature_trust"]
        if np.ptp(ranker.taken.data) == 0:
            del settings["weight_power"]
        if not ranker.context:
            del settings["context_l2"]
        return settings

    @property
    def overview(self) -> dict[str, str]:
        taken, settings = self.ranker.taken, self.settings
        chosen = [f"{name} {value:.3g}" for name, value in settings.items() if name != "n_factors"]
        overview = {
            "model": f"{taken.nnz:,} pairs, {settings['n_factors']} factors",
            "solver": ", ".join(["als", f"{self.n_sweeps} sweeps", *chosen]),
        }
        if self.history:
            overview["search"] = f"{len(self.history)} trials on held-out pairs"
        return overview

    @property
    def columns(self) -> dict[str, str]:
        """How each was read."""
        columns, context = {}, self.ranker.context
        for tower in (self.ranker.users, self.ranker.items):
            columns[tower.column] = tower.ids.describe()
            if tower.side:
                n_further = len(tower.all_ids) - len(tower.vectors)
                columns[tower.column] += f", and {n_further:,} by features alone" * bool(n_further)
                columns |= tower.side.encoder.describe()
        if self.weight is not None:
            columns[self.weight] = "weights"
        if context:
            columns |= {name: f"context, {how}" for name, how in context.encoder.describe().items()}
        return columns | dict.fromkeys(self.unused, "not used")
