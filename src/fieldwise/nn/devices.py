"""Where PyTorch computes, and on how many threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fieldwise.kernels.threads import resolve_n_jobs

_THREAD_COST = 1e8
"""In shorter steps, threads spend as long waking as they save."""


def checked_device(name: Any) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be like 'cpu', 'cuda' or 'cuda:1', not {name!r}") from None
    if device.type == "cpu":
        return device
    at_hand = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if at_hand is None or at_hand.type != device.type:
        raise ValueError(
            f"device={name!r} is not available to PyTorch {torch.__version__}. Install a build for "
            "it (see pytorch.org/get-started) and its driver, or use device='cpu'"
        )
    if (device.index or 0) >= (count := torch.accelerator.device_count()):
        raise ValueError(f"device={name!r} does not exist: they count from 0 to {count - 1}")
    return device


@contextmanager
def using_threads(n_jobs: int | None, step_cost: float) -> Iterator[None]:
    """`step_cost` is the time of a step, in multiplications of a matrix product."""
    before, is_small = torch.get_num_threads(), n_jobs is None and step_cost < _THREAD_COST
    torch.set_num_threads(1 if is_small else resolve_n_jobs(n_jobs))
    try:
        yield
    finally:
        torch.set_num_threads(before)
