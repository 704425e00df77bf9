"""Top-N lists from a classifier or a regressor."""

from typing import Any

from fieldwise.estimators.frames import frame_like
from fieldwise.estimators.scoring import RowScorer
from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.recommend.retrieval import rank_by_prediction


class TopN(RowScorer):
    def recommend(
        self,
        users: Any,
        n: int = 10,
        candidates: Any = None,
        *,
        exclude: Any = None,
        context: Any = None,
        label: Any = None,
        side_tables: Any = None,
    ) -> Any:
        """For each row of `users`, the `n` rows of `candidates` with the highest prediction.

        The result has the columns of both tables, then `score`: the expected value, or a class's
        probability. The two tables are never joined.

        Parameters
        ----------
        users, candidates : table or files
            Each of the model's columns is in one of them, or in `context`. Others are copied.
        exclude : table or files, optional
            Pairs to leave out, such as the training rows. They are matched by the first column of
            `users` and the first of `candidates`.
        context : dict, optional
            Columns that have one value for all users.
        label : optional
            The class to rank by. With two classes, the default is the positive one.
        side_tables : dict, optional
            They replace the model's for this call.
        """
        if isinstance(users, list) and users and isinstance(users[0], str | int):
            raise TypeError("users must be a table that names its columns, such as {'user': ids}")
        model = self._model_with(side_tables)
        classes, n_threads = self._task.classes, resolve_n_jobs(self.n_jobs)
        columns = rank_by_prediction(
            model, classes, users, candidates, n, exclude, context, label, n_threads
        )
        return frame_like(users, columns)
