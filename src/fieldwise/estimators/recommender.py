"""The estimator for implicit feedback."""

import os
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from fieldwise.estimators.base import (
    Columns,
    get_fit,
    get_html_repr,
    get_mime_bundle,
    is_fitted,
    store_params,
)
from fieldwise.estimators.frames import to_frame_like
from fieldwise.estimators.summary import Summary
from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.persistence.recommender import ESTIMATOR, save_recommender
from fieldwise.progress import show_progress
from fieldwise.recommend.fitting import fit_recommender
from fieldwise.recommend.job import RecommenderSettings, check_recommender_params
from fieldwise.recommend.model import RecommenderFit
from fieldwise.recommend.requests import Request
from fieldwise.training.settings import to_plain_params


class FMRecommender(BaseEstimator):
    """Top-N lists from implicit feedback: interactions, with no ratings and no negatives.

    It fits implicit ALS (iALS) over all pairs of users and items. Settings left at None are chosen
    on a holdout of the observed pairs, which the last sweeps then train on too.

    Parameters
    ----------
    user, item : str
        The columns of ids.
    weight : str, optional
        A column of counts or weights. Repeated pairs add up, and rows of weight 0 are left out.
    context : "auto", column names or None
        Columns with the context of an interaction, such as the time of day. "auto" takes those of
        text or booleans whose values recur and are determined by neither the user nor the item.
    n_factors : int
        k, the length of a factor vector.
    max_iter : int
        Sweeps over all pairs, after any search.
    confidence : float
        An observed pair counts 1 + `confidence` times as much as an unobserved one.
    l2, l2_power : float
        An id with n pairs adds `l2 * (n / typical n) ** l2_power * |factors|²` to the loss.
    search : bool
        False holds nothing out, and takes open settings from the data's shape alone.
    validation_fraction : float
        The fraction of a sampled user's pairs that the search holds out.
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
    _fit: RecommenderFit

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
        that column and each id's features. The model keeps them.
        """
        if y is not None:
            raise TypeError("a recommender takes no y: name a column of counts as weight")
        settings = RecommenderSettings.from_params(self.get_params())
        with show_progress(self.verbose) as progress:
            self._fit = fit_recommender(interactions, side_tables, settings, progress)
        return self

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
            numbered from 0. An unknown user (a cold start) gets the popular items.
        candidates : ids, or a table like that of `users`
            The items to choose from; by default, all in the interactions and side tables.
        exclude_seen : bool
            Leave out the items that the user interacted with, in training or in `interactions`.
        context : dict or table
            For each context, one value for all users or one for each. One that is left out takes
            the user's mean.
        interactions : table
            New interactions, which are folded in with a user's earlier ones for this call.
        side_tables : dict
            Rows for new ids, or to stand in for the model's, for this call.
        """
        request = self._build_request(side_tables)
        columns = request.recommend(users, n, candidates, exclude_seen, context, interactions)
        return to_frame_like(users, columns)

    def recommend_one(
        self, user: Any, n: int = 10, exclude_seen: bool = True
    ) -> list[tuple[Any, float]]:
        """`recommend` for one id, as (item, score) pairs: for serving, where a table is slow."""
        return self._build_request(None).recommend_one(user, n, exclude_seen)

    def similar_items(
        self, items: Any = None, n: int = 10, candidates: Any = None, *, side_tables: Any = None
    ) -> Any:
        """A table of item, `similar` and score: each item's `n` nearest, by cosine."""
        columns = self._build_request(side_tables).similar_items(items, n, candidates)
        return to_frame_like(items, columns)

    def user_vectors(
        self,
        users: Any = None,
        *,
        context: Any = None,
        interactions: Any = None,
        side_tables: Any = None,
    ) -> np.ndarray:
        """Query vectors, float32 (users, k + 1). The dot product with an item's is their score.

        The arguments are those of `recommend`. By default, the rows are those of `users_`.
        """
        return self._build_request(side_tables).embed_users(users, context, interactions)

    def item_vectors(self, items: Any = None, *, side_tables: Any = None) -> np.ndarray:
        """Candidate vectors, float32 (items, k + 1); by default, for `items_`."""
        return self._build_request(side_tables).embed_items(items)

    def predict(
        self, pairs: Any, *, interactions: Any = None, side_tables: Any = None
    ) -> np.ndarray:
        """The score of each row of a table of users and items, in its context if it has one."""
        return self._build_request(side_tables).predict(pairs, interactions)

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
        request = self._build_request(side_tables)
        return request.evaluate(held_out, k, candidates, exclude_seen, known_only, by_context)

    def score(self, held_out: Any, y: None = None) -> float:
        """NDCG at 10, for scikit-learn's model selection."""
        return self.evaluate(held_out)["ndcg"]

    @property
    def users_(self) -> np.ndarray:
        """The users that were trained on, the most active first."""
        users = self._fitted.model.users
        return users.restore_type(users.vocabulary.ids).to_numpy(zero_copy_only=False)

    @property
    def items_(self) -> np.ndarray:
        """The items that were trained on, the most frequent first, then the side table's others."""
        return self._fitted.model.items.output_ids.to_numpy(zero_copy_only=False)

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
        """Write the model to one file for `fieldwise.load`. It includes the interactions."""
        fit, params = self._fitted, check_recommender_params(self.get_params())
        save_recommender(path, to_plain_params(params, ["context"]), fit)

    def _build_request(self, side_tables: Any) -> Request:
        return Request.from_fit(self._fitted, side_tables, resolve_n_jobs(self.n_jobs))
