"""The losses of `model/losses.py` in PyTorch, and the calibration of a network's terms."""

from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn import functional

_FEW_ROWS, _CHANCE_GAIN = 100, 1.0
"""On fewer held-out rows, this much of the summed loss can be gained by luck."""
_PULL = 5.0
"""Holds a calibration to where it starts, as a few dozen rows would."""


def summed_loss(name: str, scores: Tensor, targets: Tensor, sample_weight: Tensor) -> Tensor:
    """Of kernel scores (rows, outputs), up to a constant."""
    if name == "softmax":
        losses = functional.cross_entropy(scores, targets.long(), reduction="none")
    elif name == "logistic":
        losses = functional.binary_cross_entropy_with_logits(
            scores[:, 0], targets, reduction="none"
        )
    elif name == "poisson":
        losses = functional.poisson_nll_loss(scores[:, 0], targets, reduction="none")
    else:
        losses = functional.mse_loss(scores[:, 0], targets, reduction="none") / 2
    return losses @ sample_weight


def calibration(
    name: str, terms: Tensor, shares: Tensor, targets: Tensor, sample_weight: Tensor
) -> tuple[Tensor, Tensor]:
    """The shares of `terms` (rows, outputs, terms), and the shift, that best fit held-out rows.

    A perceptron learns from rows that its embeddings were fitted to, so it comes out too sure.
    """
    terms, targets, sample_weight = (one.cpu().double() for one in (terms, targets, sample_weight))
    start = torch.cat([shares.cpu().double(), terms.new_zeros(terms.shape[1])])

    @torch.enable_grad()
    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        numbers = start.new_tensor(point, requires_grad=True)
        scores = terms @ numbers[: len(shares)] + numbers[len(shares) :]
        loss = summed_loss(name, scores, targets, sample_weight)
        loss = (loss + _PULL * (numbers - start).square().sum() / 2) / len(terms)
        return loss.item(), torch.autograd.grad(loss, numbers)[0].numpy()

    def least(most_share: float | None) -> Any:
        bounds = [(1e-3, most_share)] * len(shares) + [(None, None)] * terms.shape[1]
        return minimize(objective, start.numpy(), jac=True, bounds=bounds, options={"ftol": 1e-7})

    best = least(None)
    if len(terms) < _FEW_ROWS:  # trust only the gain over a constant that chance cannot give
        constant = least(1e-3)
        pull = _PULL * np.square(constant.x - start.numpy())[: len(shares)].sum() / 2
        gain = (constant.fun - best.fun) * len(terms) - pull
        best.x += min(1, _CHANCE_GAIN / max(gain, 1e-9)) * (constant.x - best.x)
    fitted = torch.from_numpy(best.x).to(shares)
    return fitted[: len(shares)], fitted[len(shares) :]
