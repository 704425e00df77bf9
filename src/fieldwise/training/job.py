"""What a solver is asked to do, and what it gives back."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from fieldwise.archive import ModelFileError
from fieldwise.encoding.encoder import Encoder
from fieldwise.model.losses import Link
from fieldwise.model.model import Model
from fieldwise.progress import Progress
from fieldwise.training.examples import Examples, ShuffledWindows
from fieldwise.training.groups import Groups
from fieldwise.training.holdout import Holdout, RowStructure, ValidationSet, check_holdout
from fieldwise.training.settings import Settings, draw_seed
from fieldwise.training.task import Task
from fieldwise.training.validation import Measure

NO_ROWS = np.zeros(0, np.int64)
IMPORTED = "imported"
"""The solver of a model that another tool trained."""
MIN_ROWS_PER_KEY = 8
"""From this many rows per id on, MCMC and ALS read side features by id. With fewer, they learn
faster from the joined rows, at up to this many times the cost."""

_MIN_ROWS_FOR_HOLDOUT = 50
_MIN_EVAL_ROWS, _MIN_EVAL_SHARE = 100, 0.05
"""An `eval_set` with fewer rows, and a smaller share of the training rows, cannot steer a fit."""


@dataclass(frozen=True)
class Fit:
    """A trained model, and how it was trained."""

    model: Model
    solver: str
    history: list[dict[str, float]]
    best_iteration: int
    chosen: dict[str, Any] = field(default_factory=dict)
    """The hyperparameters as they were used, for the summary and for `partial_fit`."""
    state: dict[str, np.ndarray] = field(default_factory=dict)
    """The solver's warm-start state, for `partial_fit`."""


@contextmanager
def report_damaged_state() -> Iterator[None]:
    """Report errors in reading a `Fit.state` as a damaged model file, their only possible cause."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ModelFileError(f"the model's training state is damaged: {error!r}") from None


class WarmStart(NamedTuple):
    """What `partial_fit` goes on from."""

    fit: Fit
    task: Task


@dataclass(frozen=True)
class Job:
    """Encoded training rows, with settings whose solver has been chosen."""

    settings: Settings
    task: Task
    encoder: Encoder
    train: Examples
    progress: Progress
    seed: int
    n_threads: int
    hogwild: bool
    """Whether SGD's threads may update without locks, so that a fit does not repeat exactly."""
    validation: Examples | None = None
    """The user's `eval_set`."""
    structure: RowStructure = field(default_factory=RowStructure)
    windows: ShuffledWindows | None = None
    """All training rows, if they do not fit in memory; `train` is then the largest window."""
    holdout_description: str = ""
    """How the holdout of `windows` was made, for the summary."""
    unjoined_sides: tuple[str, ...] = ()
    """The side tables that `train` lacks, since the solver reads them by id."""
    is_incremental: bool = False
    """Whether this is a call of `partial_fit`."""
    previous: Fit | None = None
    """The fit to warm-start from."""
    new_to_old: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """For each of the encoder's features, the one of `previous` that it starts from, or -1."""

    @classmethod
    def create(
        cls, settings: Settings, task: Task, encoder: Encoder, train: Examples, progress: Progress
    ) -> Self:
        """Draw the seed and settle the threads. Every job starts here, whatever its source."""
        random_state = settings.random_state
        hogwild = random_state is None or settings.n_jobs is not None
        if random_state is None and settings.checkpoint:
            random_state = 0  # a fit that resumes must hold out the same rows
        seed, n_threads = draw_seed(random_state), settings.n_threads
        return cls(settings, task, encoder, train, progress, seed, n_threads, hogwild)

    @cached_property
    def holdout(self) -> Holdout:
        """The split of `train` that all of a fit's choices use. It is stratified by class."""
        strata, rng = self.train.targets * self.link.is_classifier, np.random.default_rng(self.seed)
        return self.structure.split(strata, self.settings.validation_fraction, rng)

    def take_validation_set(self) -> ValidationSet | None:
        """The `eval_set` unless it is tiny, or the holdout, or None if no rows can be spared."""
        min_eval_rows = min(_MIN_EVAL_ROWS, _MIN_EVAL_SHARE * len(self.train))
        if self.validation is not None and len(self.validation) >= min_eval_rows:
            return ValidationSet(self.validation, NO_ROWS, np.zeros(len(self.validation), bool))
        if len(self.train) < _MIN_ROWS_FOR_HOLDOUT or len((holdout := self.holdout).rows) == 0:
            return None
        check_holdout(len(holdout.train), len(holdout.rows))
        return ValidationSet(self.take_holdout(), holdout.rows, holdout.is_latest)

    def take_holdout(self) -> Examples:
        """The holdout's rows, with the weights that they have in every choice."""
        examples = self.train.take(self.holdout.rows)
        return replace(examples, sample_weight=examples.sample_weight * self.holdout.weights)

    def merge_copies(self, holdout: Examples) -> Examples:
        """One row for each observation in the `holdout`, weighted by its number of copies."""
        groups, rows = self.structure.groups, np.arange(len(holdout))
        if groups:
            rows = self.holdout.rows
        elif holdout.group_hashes is not None:
            groups = Groups.from_labels(pa.array(holdout.group_hashes), None, holdout.targets)
        if groups is None or groups.shares is None or groups.originals is None:
            return holdout
        holdout = replace(holdout, sample_weight=holdout.sample_weight / groups.shares[rows])
        return holdout.take(np.flatnonzero(np.isin(rows, groups.originals)))

    def describe_validation(self) -> str:
        if self.validation is not None:
            return f"the {len(self.validation):,} rows of eval_set"
        return self.holdout.description if self.windows is None else self.holdout_description

    @cached_property
    def evidence_weight(self) -> np.ndarray:
        """The sample weights, shared among the copies of each observation."""
        shares = self.structure.shares
        return self.train.sample_weight if shares is None else self.train.sample_weight * shares

    def measure(self, scores: np.ndarray, examples: Examples) -> Measure:
        """Measure a model's `scores` for `examples` by the job's `eval_metric`."""
        return Measure.from_scores(scores, examples, self.link, self.settings.eval_metric)

    @property
    def link(self) -> Link:
        return self.task.link

    @property
    def n_rows(self) -> int:
        """All training rows, in memory or on disk."""
        return len(self.windows or self.train)

    @cached_property
    def constant_loss(self) -> float:
        """The loss of the best constant prediction, as `history_` reports losses."""
        targets, weights = self.train.targets, self.train.sample_weight
        if self.link.is_classifier:
            shares = np.bincount(targets.astype(np.intp), weights) / weights.sum()
            return max(1e-9, float(-shares @ np.log(shares + 1e-300)))
        losses = self.link.row_losses(np.zeros((len(targets), 1)), targets)
        return self.link.to_user_loss(max(1e-9, np.average(losses, weights=weights)))
