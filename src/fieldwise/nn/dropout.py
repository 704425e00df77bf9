"""Dropout of a perceptron's units and of its entries, from random numbers of its own."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_RARITY = 40
"""An id in `_RARITY * rate` rows is dropped half of the time, on top of the rate."""
_SPARE = 1 << 16


class Dropout:
    def __init__(self, rate: float, counts: Tensor, seed: int) -> None:
        """`counts` has the number of training rows that hold each feature."""
        self._rate, self._rng = rate, np.random.default_rng(seed)
        self._generator = torch.Generator(counts.device).manual_seed(seed)
        # An FM fits a rare id to its few rows, so in those rows its vector gives the target away.
        self._kept_shares = (1 - rate) * counts / (counts + _RARITY * rate)
        self._masks = counts.new_empty(0)

    def _uniform(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._masks.device)

    def entries(self, ids: Tensor) -> Tensor:
        """A multiplier for each entry."""
        return (self._uniform(ids.shape) < self._kept_shares.take(ids)) / (1 - self._rate)

    def units(self, outputs: Tensor) -> Tensor:
        """Drawing costs as much as a small layer, so masks are random stretches of one draw."""
        size = outputs.numel()
        if len(self._masks) < size + _SPARE:
            self._masks = (self._uniform([size + _SPARE]) >= self._rate) / (1 - self._rate)
        start = int(self._rng.integers(_SPARE))
        return outputs * self._masks[start : start + size].view_as(outputs)
