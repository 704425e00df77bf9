"""Encoded rows as tensors that stay on a device, and the batches that are cut from them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fieldwise.estimators.exchange import encode_input
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import split_range
from fieldwise.nn.layers import FieldEmbedding

_CPU_BATCH_FLOATS, _GPU_BATCH_FLOATS = 1 << 19, 1 << 25
"""The size of the embeddings of one batch in scoring."""


class Batch(NamedTuple):
    """The arguments of a module: `module(*batch)`.

    With one entry in each field, `ids` is (rows, fields) and `lengths` is None. Otherwise `ids` is
    flat, and `lengths` (rows, fields) counts each field's entries. `values` is None if all are 1.
    """

    ids: Tensor
    values: Tensor | None
    lengths: Tensor | None


class DeviceRows:
    """Rows that are copied to `device` once. `rows[indices]` is a `Batch`."""

    def __init__(self, rows: Rows, n_fields: int, device: Any = "cpu") -> None:
        self.device, self._row_lengths = torch.device(device), np.diff(rows.starts)
        self._n_fields = n_fields
        ids, values, lengths = rows.features, rows.values, None
        if len(rows.fields) or not len(ids):  # group the entries by row and then by field
            segments = np.repeat(np.arange(rows.n_rows) * n_fields, self._row_lengths) + rows.fields
            counts = np.bincount(segments, minlength=rows.n_rows * n_fields).astype(np.int32)
            if (segments[1:] < segments[:-1]).any():
                order = np.argsort(segments, kind="stable")
                ids, values = ids[order], None if values is None else values[order]
            if (counts != 1).any():
                lengths = counts.reshape(-1, n_fields)
        shape = (-1, n_fields) if lengths is None else (-1,)
        self._ids = self._to_tensor(ids).view(shape)
        self._values = None if values is None else self._to_tensor(values).view(shape)
        self._lengths = None if lengths is None else self._to_tensor(lengths)
        self._starts = self._to_tensor(rows.starts)

    def __len__(self) -> int:
        return len(self._row_lengths)

    def __getitem__(self, indices: Any) -> Batch:
        """`indices` is a slice or an array of row numbers."""
        if isinstance(indices, slice):
            indices = np.arange(*indices.indices(len(self)))
        indices = np.asarray(torch.as_tensor(indices).cpu(), np.int64).reshape(-1)
        indices = np.where(indices < 0, indices + len(self), indices)
        return self._gather(self._to_tensor(indices), int(self._row_lengths[indices].sum()))

    def batches(self, size: int, order: np.ndarray | None = None) -> Iterator[tuple[Tensor, Batch]]:
        """Each batch's row numbers, and the batch: all rows in turn, or those of `order`."""
        order = np.arange(len(self)) if order is None else np.asarray(order, np.int64)
        device_order, row_lengths = self._to_tensor(order), self._row_lengths[order]
        for start, stop in split_range(len(order), size):
            indices = device_order[start:stop]
            yield indices, self._gather(indices, int(row_lengths[start:stop].sum()))

    def batch_size_for(self, module: nn.Module) -> int:
        """How many rows `module` embeds in a few megabytes, or in far more on a GPU."""
        embeddings = [layer for layer in module.modules() if isinstance(layer, FieldEmbedding)]
        width = max(1, sum(embedding.shape.numel() for embedding in embeddings))
        row_floats = width * max(self._n_fields, self._ids.numel() // max(1, len(self)))
        batch_floats = _CPU_BATCH_FLOATS if self.device.type == "cpu" else _GPU_BATCH_FLOATS
        return max(64, batch_floats // row_floats)

    @torch.no_grad()
    def scores(self, module: nn.Module) -> Tensor:
        """`module(*batch)` of all rows. The result stays on the device."""
        scores = [module(*batch) for _, batch in self.batches(self.batch_size_for(module))]
        return torch.cat(scores) if scores else module(*self[:0])

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(self.device)

    def _gather(self, indices: Tensor, n_entries: int) -> Batch:
        """`n_entries` is counted on the host, which avoids a sync with the device."""
        positions, lengths = indices, None
        if self._lengths is not None:
            lengths = self._lengths.index_select(0, indices)
            row_lengths = lengths.sum(1)
            offsets = self._starts[indices] - (row_lengths.cumsum(0) - row_lengths)
            positions = torch.repeat_interleave(offsets, row_lengths, output_size=n_entries)
            positions += torch.arange(n_entries, device=self.device)
        values = None if self._values is None else self._values.index_select(0, positions)
        return Batch(self._ids.index_select(0, positions).long(), values, lengths)


def encode(model: Any, X: Any, device: Any = "cpu", *, side_tables: Any = None) -> DeviceRows:
    """The rows of `X` as the fitted `model` reads them, copied to `device` once.

    Ids are positions in `model.encoded_names_`. A matrix's values are standardised as in training.
    """
    device = check_device(device)
    return DeviceRows(encode_input(model, X, side_tables), len(model.field_names_), device)


def check_device(name: Any) -> torch.device:
    """The device of this name. Raises `ValueError` unless PyTorch can use it."""
    try:
        device = torch.device(name)
    except RuntimeError, TypeError:
        raise ValueError(f"device must be like 'cpu', 'cuda' or 'cuda:1', not {name!r}") from None
    if device.type == "cpu":
        return device
    accelerator = torch.accelerator
    available = accelerator.current_accelerator() if accelerator.is_available() else None
    if available is None or available.type != device.type:
        raise ValueError(
            f"device={name!r} is not available to PyTorch {torch.__version__}. Install a build for "
            "it (see pytorch.org/get-started) and its driver, or use device='cpu'"
        )
    if (device.index or 0) >= (count := accelerator.device_count()):
        raise ValueError(f"device={name!r} does not exist: they count from 0 to {count - 1}")
    return device
