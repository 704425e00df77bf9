"""Train an FM, FFM or FwFM in PyTorch, with the steps and penalties of the AdaGrad kernels."""

import numpy as np
import torch
from torch import Tensor

from fieldwise.model.model import Model
from fieldwise.nn.data import Batch
from fieldwise.nn.epochs import DeviceExamples, Epochs, feature_counts, randomise, snapshot
from fieldwise.nn.modules import FactorizationMachine
from fieldwise.nn.optimisers import Adam, RowAdaGrad, Touched
from fieldwise.solvers.sgd.schedule import Hyperparameters, Schedule
from fieldwise.solvers.sgd.workspace import fill_untrained, init_weights
from fieldwise.training.examples import Examples
from fieldwise.training.job import IMPORTED, Fit, Job

_SHARED_RATE = 0.01
"""Adam's, for the intercept and FwFM's field weights."""
_LONGEST_STEP = 0.3
"""A batch adds up the steps of rows that cannot correct each other, and could overshoot."""


def train_fm(
    job: Job, train: Examples, held: Examples | None, epochs: Epochs, device: torch.device
) -> Fit:
    weights, schedule = init_weights(job), _schedule(job, train)
    randomise(weights, train, schedule.init_std, job.seed, with_linear=False)
    start = Model(job.encoder, weights, job.link)
    learner = _Learner(start, train, held, schedule, epochs.batch_size, device)
    rng = np.random.default_rng(job.seed)
    history, best = epochs.run(learner, learner.train, learner.held, rng)
    learner.module.load_state_dict(learner.best)
    weights = learner.module.to_weights()
    fill_untrained(weights, job.encoder, feature_counts(train, weights))
    return Fit(Model(job.encoder, weights, job.link), IMPORTED, history, best)


def _schedule(job: Job, train: Examples) -> Schedule:
    rows = train.rows
    squares = len(rows.features) if rows.values is None else np.vdot(rows.values, rows.values)
    return Schedule(
        Hyperparameters(job.settings.learning_rate, 0, job.settings.l2, job.settings.fit_linear),
        job.settings.model,
        "adagrad",
        not job.link.is_classifier,
        len(train),
        float(squares) / len(train),
        job.link.mean_squared_gradient(train.targets, train.sample_weight),
    )


class _Learner:
    def __init__(
        self,
        start: Model,
        train: Examples,
        held: Examples | None,
        schedule: Schedule,
        batch_size: int,
        device: torch.device,
    ) -> None:
        self.link, self.schedule = start.link, schedule
        self.train = DeviceExamples(train, start.weights.n_fields, device)
        self.held = DeviceExamples(held, start.weights.n_fields, device) if held else None
        self.module = module = FactorizationMachine.from_weights(start.weights).to(device)
        tables = [module.linear.requires_grad_(False), module.factors.requires_grad_(False)]
        self.adagrads = [RowAdaGrad(table, 1, _LONGEST_STEP) for table in tables]
        self.adam = Adam(one for one in module.parameters() if one.requires_grad)

        # A feature pays, in each batch that holds it, for as many rows as that has on average.
        counts = np.maximum(feature_counts(train, start.weights), 1)
        share = min(1, batch_size / len(train))
        visits = counts * share / (1 - (1 - share) ** counts)
        shares = visits * self.schedule.penalty_shares(counts)
        self.penalty_shares = torch.tensor(shares, dtype=torch.float32, device=device)
        self.n_steps = 0
        self.best: dict[str, Tensor] = {}

    def step(self, chosen: Tensor, batch: Batch, fall: float) -> Tensor:
        entries = self.module.entries(batch.ids, batch.values)
        for one in entries:
            one.requires_grad_()
        scores = self.module.score_entries(*entries, batch.lengths)
        loss = self.train.loss(self.link, scores, chosen)
        slopes, *gradients = torch.autograd.grad(loss, [scores, *entries, *self.adam.parameters])
        self.adam.step(gradients[2:], fall * _SHARED_RATE)
        touched, schedule = Touched.of(batch), self.schedule
        shares = self.penalty_shares.index_select(0, touched.features)
        rates, penalties = schedule.learning_rates(), schedule.penalties()
        for number in range(not schedule.hyperparameters.fit_linear, 2):
            rate, l2 = fall * rates[number], penalties[number]
            self.adagrads[number].step(touched, gradients[number], rate, l2 * shares)
        # The defaults follow the errors and the factors' size; reading those waits for the device.
        if (n_steps := self.n_steps) % 8 == 7:
            schedule.observe(8 * float(slopes.square().sum()), 8 * len(slopes))
            schedule.mean_squared_norm = float(entries[1].detach().square().sum()) / max(
                1, entries[0].numel()
            )
        self.n_steps = n_steps + 1
        return scores

    @torch.no_grad()
    def held_scores(self) -> Tensor:
        assert self.held
        return self.held.rows.scores(self.module).view(len(self.held.rows), -1)

    def keep(self) -> None:
        self.best = snapshot(self.module)
