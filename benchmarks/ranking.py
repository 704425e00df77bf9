"""Recommend beside implicit's ALS and LightFM's WARP.

    pip install -r benchmarks/requirements.txt
    python -m benchmarks.ranking --data FOLDER
    python -m benchmarks.ranking --data FOLDER --parts speed

fieldwise runs on its defaults, and its NDCG@10 is the mean of three seeds. The peers are tuned on
the test rows, and `--work` keeps their results.

accuracy  Every pair counts as 1, training items are excluded, and test users and items are those
          seen in training.
cold      A fifth of ml100k's movies are held out whole, and ranked by their genres and year.
context   A list for each user and context of frappe, of apps that the user has not used.
speed     On ml1m's pairs, with two threads: the best of three runs. fieldwise starts from the raw
          table, and the peers from a ready matrix.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.cache import cached
from benchmarks.data import feedback
from benchmarks.measure import timed
from benchmarks.options import WORK, add_data, new_parser
from benchmarks.peers import recommenders as peers
from benchmarks.report import print_table
from fieldwise import FMRecommender

_PARTS = ("accuracy", "cold", "context", "speed")
_SETS = ("lastfm", "ml100k", "ml1m", *feedback.GENERATED)
_THREADS, _SEEDS = 2, range(3)
_TIMED_ALS = {"alpha": 4.0, "regularization": 60.0}


def _seconds(function: Callable[[], Any]) -> float:
    return min(timed(function)[0] for _ in range(3))


def _over_seeds(measure: Callable[[FMRecommender], float], **settings: Any) -> float:
    return float(
        np.mean([measure(FMRecommender(random_state=seed, **settings)) for seed in _SEEDS])
    )


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def _kept(self, name: str, tune: Callable[[], peers.Tuned]) -> peers.Tuned:
        return peers.Tuned(*cached(self.options.work / f"ranking-{name}.json", tune))

    def _als(self, name: str, split: feedback.Split, factors: int) -> peers.Tuned:
        return self._kept(f"{name}-als{factors}", partial(peers.tuned_als, split, factors))

    def _warp(self, name: str, split: feedback.Split) -> peers.Tuned:
        users, items, pairs = split.numbered()

        def measure(model: Any) -> float:
            return peers.ndcg_of(peers.warp_scores(model), users, items, split.test, pairs)

        return self._kept(f"{name}-warp", partial(peers.tuned_warp, pairs, measure))

    def accuracy(self) -> None:
        rows = [["NDCG@10", "LightFM", "implicit k=32", "k=128", "fieldwise k=32", "defaults"]]
        for name in self.options.sets:
            train, test = split = feedback.pairs(name, self.options.data)
            theirs = [self._warp(name, split), *(self._als(name, split, k) for k in (32, 128))]
            ours = [
                _over_seeds(lambda model, a=train, b=test: model.fit(a).score(b), n_factors=k)
                for k in (32, None)
            ]
            rows.append([name, *(f"{ndcg:.4f}" for ndcg in [*(one.ndcg for one in theirs), *ours])])
        print_table(rows)

    def cold(self) -> None:
        rows = pd.concat(feedback.tables("ml100k", self.options.data))
        movies = rows.drop_duplicates("item")[["item", "genres", "year"]].set_index("item")
        new = np.random.default_rng(0).permutation(np.sort(movies.index))[: len(movies) // 5]
        is_new, pairs = rows["item"].isin(new), rows[["user", "item"]]
        split = feedback.Split(pairs[~is_new], pairs[is_new])
        users, items, matrix = split.numbered()
        known = movies.loc[[*items, *new]]
        figures = {}
        for label, table in [("features", known), ("ids and features", known.reset_index())]:
            features = peers.one_hot(table)
            # A new movie's own id has only its random start, so it is left out.
            warm, fresh = features[: len(items)], features[len(items) :]
            fresh = fresh.multiply(warm.sum(axis=0) > 0).tocsr()

            def measure(model: Any, fresh: Any = fresh) -> float:
                return peers.ndcg_of(peers.warp_scores(model, None, fresh), users, new, split.test)

            tune = partial(peers.tuned_warp, matrix, measure, item_features=warm)
            figures[f"LightFM, {label}"] = self._kept(f"cold-{label}", tune).ndcg

        def ours(model: FMRecommender) -> float:
            model.fit(split.train, side_tables={"item": movies})
            return model.evaluate(split.test, candidates=new)["ndcg"]

        figures["fieldwise"] = _over_seeds(ours)
        print_table([["New movies", "NDCG@10"], *([n, f"{v:.4f}"] for n, v in figures.items())])

    def context(self) -> None:
        keys = ["user", *feedback.FRAPPE_CONTEXTS]
        train, test = (
            part[[*keys, "item"]] for part in feedback.tables("frappe", self.options.data)
        )
        users, items, taken = feedback.Split(train, test).numbered()
        test = test[test["user"].isin(users) & test["item"].isin(items)]
        test = test[taken[users.get_indexer(test["user"]), items.get_indexer(test["item"])].A1 == 0]
        situations = pd.concat([train, test])[keys].drop_duplicates(ignore_index=True)
        by_situation = feedback.Split(
            *(
                part.merge(situations.reset_index(), on=keys)
                .drop(columns="user")
                .rename(columns={"index": "user"})
                for part in (train, test)
            )
        )
        rows, _, matrix = by_situation.numbered()
        asked = by_situation.test["user"].unique()
        seen = taken[users.get_indexer(situations["user"][asked])]
        figures = {}
        for label, columns in [("without", ["user"]), ("with", keys)]:
            features = peers.one_hot(situations[columns])

            def measure(model: Any, features: Any = features) -> float:
                scores = peers.warp_scores(model, features[asked])
                return peers.ndcg_of(scores, asked, items, by_situation.test, seen)

            tune = partial(peers.tuned_warp, matrix, measure, user_features=features[rows])
            figures[f"LightFM, {label} contexts"] = self._kept(f"context-{label}", tune).ndcg
        figures["fieldwise"] = _over_seeds(
            lambda model: model.fit(train).evaluate(test, by_context=True)["ndcg"]
        )
        print_table([["frappe", "NDCG@10"], *([n, f"{v:.4f}"] for n, v in figures.items())])

    def speed(self) -> None:
        train, test = split = feedback.pairs("ml1m", self.options.data)
        users, _, pairs = split.numbered()
        new = partial(FMRecommender, n_jobs=_THREADS, random_state=0)
        rows = [["ml1m, seconds", "peer", "fieldwise", "ratio"]]

        def compare(label: str, theirs: float, ours: Callable[[], Any]) -> None:
            seconds = _seconds(ours)
            rows.append([label, f"{theirs:.3f}", f"{seconds:.3f}", f"{theirs / seconds:.1f}x"])

        for k in (32, 128):
            fit_theirs = partial(peers.fitted_als, pairs, _THREADS, factors=k, **_TIMED_ALS)
            theirs, als = _seconds(fit_theirs), fit_theirs()
            for label, search in [("", False), (", and our search", True)]:
                model = new(n_factors=k, max_iter=peers.SWEEPS, search=search)
                compare(f"implicit: fit, k={k}{label}", theirs, partial(model.fit, train))
            top = partial(als.recommend, np.arange(len(users)), pairs)
            with threadpool_limits(1, "blas"):
                theirs = _seconds(top)
            theirs = min(theirs, _seconds(top))  # whichever suits it: one BLAS thread, or all
            compare(f"implicit: top 10 of all, k={k}", theirs, partial(model.recommend, users))

        best = self._warp("ml1m", split)
        warp = peers.new_warp(best.settings["penalty"])
        theirs = timed(
            partial(warp.fit, pairs, epochs=best.settings["epochs"], num_threads=_THREADS)
        )[0]
        for sweeps in range(1, peers.SWEEPS):
            if (model := new(search=False, max_iter=sweeps).fit(train)).score(test) >= best.ndcg:
                compare(
                    f"LightFM: to its best NDCG ({sweeps} sweeps)",
                    theirs,
                    partial(model.fit, train),
                )
                break
        compare("LightFM: that, against our default fit", theirs, partial(new().fit, train))
        print_table(rows)


def main() -> None:
    parser = new_parser(_PARTS, WORK)
    add_data(parser, required=False)
    parser.add_argument("--sets", nargs="+", choices=_SETS, default=_SETS, help="for accuracy")
    options = parser.parse_args()
    for part in options.parts:
        getattr(Benchmark(options), part)()
        print()


if __name__ == "__main__":
    main()
