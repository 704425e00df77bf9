"""The recommender."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from fieldwise.archive import write_archive
from fieldwise.encoding.tables import format_names, renumber_cell_errors
from fieldwise.estimators.base import (
    Columns,
    get_fit,
    get_html_repr,
    get_mime_bundle,
    is_fitted,
    store_params,
)
from fieldwise.estimators.frames import to_frame_like
from fieldwise.estimators.recommender_settings import checked_settings
from fieldwise.estimators.summary import Summary
from fieldwise.files.tables import load_side_tables, load_table, restrict_to_main_table
from fieldwise.interrupts import interruptible
from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.persistence.recommender import ESTIMATOR, ranker_content, restore_recommender
from fieldwise.progress import Progress, show_progress
from fieldwise.ranking.columns import require_columns, table_of
from fieldwise.recommend.requests import Request, evaluate_recommender
from fieldwise.recommending import facts
from fieldwise.recommending.context import guessed_columns
from fieldwise.recommending.interactions import Interactions
from fieldwise.recommending.training import trained
from fieldwise.solvers.implicit.fitting import Job
from fieldwise.training.settings import column_names, encoding_settings, to_plain_params

_JOB_PARAMETERS = [
    "n_factors",
    "max_iter",
    "l2",
    "l2_power",
    "confidence",
    "search",
    "validation_fraction",
]


class FMRecommender(BaseEstimator):
    """Top-N lists from implicit feedback: who took what, with no ratings and no negatives.

    It fits ALS over all pairs of users and items. Settings left at None are chosen on pairs that
    are held out, and then trained on too.

    Parameters
    ----------
    user, item : str
        The columns of ids.
    weight : str, optional
        A column of counts or weights. Repeated pairs add up, and rows of weight 0 are left out.
    context : "auto", column names or None
        Columns that describe the occasion, such as the time of day. "auto" takes those of text or
        booleans whose values recur and follow neither the user nor the item.
    n_factors : int
        k, the length of a factor vector.
    max_iter : int
        Sweeps over all pairs, after any search.
    confidence : float
        A pair that was taken counts 1 + `confidence` times as much as one that was not.
    l2, l2_power : float
        An id with n pairs adds `l2 * (n / typical n) ** l2_power * |vector|²` to the loss.
    search : bool
        False holds nothing out, and takes open settings from the data's shape alone.
    validation_fraction : float
        The share of a measured user's pairs that the search holds out.
    categorical, numeric, continuous, lists : column names
        How to read contexts, and columns of side tables such as "item.genres", as for
        `FMClassifier`.
    n_jobs : int
        Threads. They do not change the result.
    random_state : int
        A seed, so that a fit repeats.
    verbose : bool
        Show progress on standard error.

    Examples
    --------
    >>> plays = {"user": ["ann", "ann", "bob", "bob", "cy"], "item": ["up", "it", "up", "it", "up"]}
    >>> FMRecommender(random_state=0).fit(plays).recommend(["cy"])["item"].tolist()
    ['it']
    """

    user: str
    item: str
    weight: str | None
    n_jobs: int | None
    verbose: bool

    __sklearn_is_fitted__ = is_fitted
    _fitted = property(get_fit)
    _repr_html_ = property(get_html_repr)
    _repr_mimebundle_ = get_mime_bundle

    def __init__(
        self,
        user: str = "user",
        item: str = "item",
        weight: str | None = None,
        *,
        context: Columns = "auto",
        n_factors: int | None = None,
        max_iter: int | None = None,
        confidence: float | None = None,
        l2: float | None = None,
        l2_power: float | None = None,
        search: bool = True,
        validation_fraction: float = 0.15,
        categorical: Columns = None,
        numeric: Columns = None,
        continuous: Columns = None,
        lists: Columns = None,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        store_params(self, locals())

    def fit(self, interactions: Any, y: None = None, *, side_tables: Any = None) -> Self:
        """Train on a table, or on files, with a row for each interaction.

        `side_tables` is a dict from the name of the users' or the items' column to a table with
        that column and what is known of each id. The model keeps them.
        """
        if y is not None:
            raise TypeError("a recommender takes no y: name a column of counts as weight")
        parameters = checked_settings(self.get_params())
        with show_progress(self.verbose) as progress:
            self._fit = _trained(parameters, interactions, side_tables, progress)
        return self

    def _request(self, side_tables: Any) -> Request:
        return Request.from_fit(self._fitted, side_tables, resolve_n_jobs(self.n_jobs))

    def recommend(
        self,
        users: Any = None,
        n: int = 10,
        candidates: Any = None,
        exclude_seen: bool = True,
        *,
        context: Any = None,
        interactions: Any = None,
        side_tables: Any = None,
    ) -> Any:
        """A table of user, item and score, with each user's best `n` items first.

        Parameters
        ----------
        users : ids, or a table
            By default, all that were trained on, or those of `interactions`. A table may hold
            contexts, and the side table's columns; with those it needs no ids, and its users are
            numbered from 0. A user of whom nothing is known gets the popular items.
        candidates : ids, or a table like that of `users`
            The items to choose from; by default, all in the interactions and side tables.
        exclude_seen : bool
            Leave out what the user took, in training or in `interactions`.
        context : dict or table
            For each context, one value for all users or one for each. Those left out are taken to
            be as they usually are for the user.
        interactions : table
            Fresh interactions, which add to a user's earlier ones for this call.
        side_tables : dict
            Rows for new ids, or to stand in for the model's, for this call.
        """
        request = self._request(side_tables)
        return to_frame_like(
            users, request.recommend(users, n, candidates, exclude_seen, context, interactions)
        )

    def recommend_one(
        self, user: Any, n: int = 10, exclude_seen: bool = True
    ) -> list[tuple[Any, float]]:
        """`recommend` for one id, as (item, score) pairs: for serving, where a table is slow."""
        return self._request(None).one_list(user, n, exclude_seen)

    def similar_items(
        self, items: Any = None, n: int = 10, candidates: Any = None, *, side_tables: Any = None
    ) -> Any:
        """A table of item, `similar` and score: each item's `n` nearest, by cosine."""
        return to_frame_like(items, self._request(side_tables).similar_items(items, n, candidates))

    def user_vectors(
        self,
        users: Any = None,
        *,
        context: Any = None,
        interactions: Any = None,
        side_tables: Any = None,
    ) -> np.ndarray:
        """float32 (users, k + 1). The dot product with an item's vector is their score.

        The arguments are those of `recommend`. By default, the rows are those of `users_`.
        """
        request = self._request(side_tables)
        audience, _ = request.audience(users, context, interactions)
        return request.ranker.user_vectors(audience, request.n_threads)

    def item_vectors(self, items: Any = None, *, side_tables: Any = None) -> np.ndarray:
        """float32 (items, k + 1); by default, for `items_`."""
        request = self._request(side_tables)
        return request.ranker.item_vectors(request.items(items)[0])

    def predict(
        self, pairs: Any, *, interactions: Any = None, side_tables: Any = None
    ) -> np.ndarray:
        """The score of each row of a table of users and items, in its context if it has one."""
        return self._request(side_tables).scores(pairs, interactions)

    def evaluate(
        self,
        held_out: Any,
        k: int = 10,
        candidates: Any = None,
        exclude_seen: bool = True,
        *,
        known_only: bool = False,
        by_context: bool = False,
        side_tables: Any = None,
    ) -> dict[str, float]:
        """Precision, recall, NDCG and MAP at `k`: means over `lists`, one per held-out user.

        Held-out pairs that `exclude_seen` or `candidates` rule out do not count. `known_only` also
        drops those whose user or item had no interaction in training. `by_context` makes a list for
        each distinct user and context.
        """
        request = self._request(side_tables)
        return evaluate_recommender(
            request, held_out, k, candidates, exclude_seen, known_only, by_context
        )

    def score(self, held_out: Any, y: None = None) -> float:
        """NDCG at 10, for scikit-learn's model selection."""
        return self.evaluate(held_out)["ndcg"]

    @property
    def users_(self) -> np.ndarray:
        """The users that were trained on, the most active first."""
        users = self._fitted.ranker.users
        return users.as_given(users.ids.ids).to_numpy(zero_copy_only=False)

    @property
    def items_(self) -> np.ndarray:
        """The items that were trained on, the most frequent first, then the side table's others."""
        return self._fitted.ranker.items.shown_ids.to_numpy(zero_copy_only=False)

    @property
    def settings_(self) -> dict[str, float]:
        """The settings of the fit, whether given or chosen."""
        return self._fitted.settings

    @property
    def history_(self) -> list[dict[str, float]]:
        """Each trial of the search, with its settings and its `validation_ndcg` at 20."""
        return self._fitted.history

    @property
    def n_iter_(self) -> int:
        """The number of sweeps over all pairs."""
        return self._fitted.n_sweeps

    def summary(self) -> Summary:
        """What was fitted, the settings, and how each column was read."""
        return Summary.from_facts(ESTIMATOR, self._fitted.overview, self._fitted.columns)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file for `fieldwise.load`. It records who took what."""
        fit = self._fitted._asdict()
        parameters = to_plain_params(checked_settings(self.get_params()), ["context"])
        ranker = ranker_content(fit.pop("ranker"))
        write_archive(
            path, {"estimator": ESTIMATOR, "parameters": parameters, "fit": fit, **ranker}
        )


def recommender_from(content: dict[str, Any]) -> FMRecommender:
    """The reverse of `save`."""
    recommender = FMRecommender(**checked_settings(content["parameters"]))
    recommender._fit = restore_recommender(content)
    return recommender


@interruptible
def _trained(
    parameters: dict[str, Any], interactions: Any, side_tables: Any, progress: Progress
) -> facts.Fit:
    names, weight = [str(parameters["user"]), str(parameters["item"])], parameters["weight"]
    settings, n_threads = encoding_settings(parameters), resolve_n_jobs(parameters["n_jobs"])
    sides = _checked_sides(side_tables, names)
    reading = restrict_to_main_table(settings, names)
    reading = replace(reading, numeric=(*reading.numeric, *filter(None, [weight])))
    table = table_of(load_table(interactions, settings=reading), "interactions")
    data = Interactions.of(table, names, weight, "the table of interactions", n_threads)
    if data.table.num_rows == 0:
        raise ValueError("every weight is zero" if len(table) else "the table has no rows")
    others = [name for name in table.column_names if name not in (*names, weight)]
    context = _context_columns(parameters["context"], data, others)
    job_on = partial(
        Job,
        **{name: parameters[name] for name in _JOB_PARAMETERS},
        seed=int(check_random_state(parameters["random_state"]).randint(2**30)),
        n_threads=n_threads,
        progress=progress,
    )
    sides = load_side_tables(sides, settings)
    with renumber_cell_errors(data.kept, table):
        ranker, solution = trained(data, context, sides, settings, job_on)
    unused = [name for name in others if name not in context]
    return facts.Fit(ranker, weight, unused, solution.n_sweeps, solution.history)


def _checked_sides(side_tables: Any, names: list[str]) -> dict[str, Any]:
    if not isinstance(side_tables, Mapping | None):
        raise TypeError("side_tables must be a dict from a column's name to the table of its ids")
    sides = {str(key): table for key, table in (side_tables or {}).items()}
    if unknown := [key for key in sides if key not in names]:
        raise ValueError(
            f"side_tables names {format_names(unknown)}, but only {format_names(names)} can have one"
        )
    return sides


def _context_columns(setting: Any, data: Interactions, others: list[str]) -> list[str]:
    if isinstance(setting, str) and setting == "auto":
        others = [name for name in others if name != "score"]
        return guessed_columns(data.table.select(others), [data.user_places, data.item_places])
    names = list(dict.fromkeys(column_names(setting)))
    require_columns(data.table, names, "the table of interactions")
    if taken := [name for name in names if name not in others or name == "score"]:
        raise ValueError(
            f"{format_names(taken)} cannot be a context: it is an id, the weight or the score"
        )
    return names
