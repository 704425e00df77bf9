import os

import pytest
import torch

os.environ.setdefault("KERAS_BACKEND", "torch")


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Small tensors gain nothing from threads, which test processes would fight over."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    return request.param
