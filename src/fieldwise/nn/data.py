"""Encoded rows as tensors that stay on a device, and the batches that are cut from them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import split_range
from fieldwise.nn.layers import FieldEmbedding


class Batch(NamedTuple):
    """The arguments of a module: `module(*batch)`.

    With one entry in each field, `ids` is (rows, fields) and `lengths` is None. Otherwise `ids` is
    flat, and `lengths` (rows, fields) counts each field's entries. `values` is None if all are 1.
    """

    ids: Tensor
    values: Tensor | None
    lengths: Tensor | None


class DeviceRows:
    """Rows that are copied to `device` once. `rows[chosen]` is a `Batch`."""

    def __init__(self, rows: Rows, n_fields: int, device: Any = "cpu") -> None:
        self.device, self._sizes = torch.device(device), np.diff(rows.starts)
        self._n_fields = n_fields
        ids, values, lengths = rows.features, rows.values, None
        if len(rows.fields) or not len(ids):
            owners = np.repeat(np.arange(rows.n_rows) * n_fields, self._sizes) + rows.fields
            counts = np.bincount(owners, minlength=rows.n_rows * n_fields).astype(np.int32)
            if (owners[1:] < owners[:-1]).any():
                order = np.argsort(owners, kind="stable")
                ids, values = ids[order], None if values is None else values[order]
            if (counts != 1).any():
                lengths = counts.reshape(-1, n_fields)
        shape = (-1, n_fields) if lengths is None else (-1,)
        self._ids = self._tensor(ids).view(shape)
        self._values = None if values is None else self._tensor(values).view(shape)
        self._lengths = None if lengths is None else self._tensor(lengths)
        self._starts = self._tensor(rows.starts)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(self.device)

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, chosen: Any) -> Batch:
        """`chosen` is a slice or an array of row numbers."""
        if isinstance(chosen, slice):
            chosen = np.arange(*chosen.indices(len(self)))
        numbers = np.asarray(torch.as_tensor(chosen).cpu(), np.int64).reshape(-1)
        numbers = np.where(numbers < 0, numbers + len(self), numbers)
        return self._batch(self._tensor(numbers), int(self._sizes[numbers].sum()))

    def batches(self, size: int, order: np.ndarray | None = None) -> Iterator[tuple[Tensor, Batch]]:
        """Each batch's row numbers, and the batch: all rows in turn, or those of `order`."""
        order = np.arange(len(self)) if order is None else np.asarray(order, np.int64)
        numbers, sizes = self._tensor(order), self._sizes[order]
        for start, stop in split_range(len(order), size):
            chosen = numbers[start:stop]
            yield chosen, self._batch(chosen, int(sizes[start:stop].sum()))

    def batch_size_for(self, module: nn.Module) -> int:
        """Rows whose embeddings in `module` take a few megabytes, or far more on a GPU."""
        width = sum(
            one.shape.numel() for one in module.modules() if isinstance(one, FieldEmbedding)
        )
        per_row = max(1, width) * max(self._n_fields, self._ids.numel() // max(1, len(self)))
        return max(64, (1 << (19 if self.device.type == "cpu" else 25)) // per_row)

    @torch.no_grad()
    def scores(self, module: nn.Module) -> Tensor:
        """`module(*batch)` of all rows. The result stays on the device."""
        parts = [module(*batch) for _, batch in self.batches(self.batch_size_for(module))]
        return torch.cat(parts) if parts else module(*self[:0])

    def _batch(self, chosen: Tensor, n_entries: int) -> Batch:
        places, lengths = chosen, None
        if self._lengths is not None:
            lengths = self._lengths.index_select(0, chosen)
            sizes = lengths.sum(1)
            shifts = self._starts[chosen] - (sizes.cumsum(0) - sizes)
            places = torch.repeat_interleave(shifts, sizes, output_size=n_entries)
            places += torch.arange(n_entries, device=self.device)
        values = None if self._values is None else self._values.index_select(0, places)
        return Batch(self._ids.index_select(0, places).long(), values, lengths)
