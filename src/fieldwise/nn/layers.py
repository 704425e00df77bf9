"""Per-field embeddings, and the interactions of FM, FwFM and FFM.

A batch comes in one of two forms, and so does whatever is computed for each of its entries:

- one entry in each field: (rows, fields, ...), and `lengths` is None;
- ragged, with any number: (entries, ...), by row and then by field, with `lengths` (rows, fields).

An interaction takes each entry's vᵢxᵢ, and sums over all pairs of a row's entries, those within
a field included. Axes after the entries' and before the vector's, such as one of classes, are kept.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def sum_by_field(entries: Tensor, lengths: Tensor | None = None) -> Tensor:
    """The sums of each field's entries, of shape (rows, fields, ...)."""
    if lengths is None:
        return entries
    # An entry's segment is row * fields + field. `output_size` avoids a sync with the device.
    segments = torch.repeat_interleave(lengths.flatten().long(), output_size=len(entries))
    flat = entries.reshape(len(entries), entries.shape[1:].numel())  # index_add is fast on matrices
    sums = flat.new_zeros(lengths.numel(), flat.shape[1]).index_add(0, segments, flat)
    return sums.view(*lengths.shape, *entries.shape[1:])


class FieldEmbedding(nn.Module):
    """An embedding of `shape` for each feature, sum-pooled by field. Fields share no features.

    With `sparse`, the gradient holds only the features in the batch.
    """

    def __init__(self, n_features: int, shape: int | Sequence[int], sparse: bool = False) -> None:
        super().__init__()
        self.shape, self.sparse = torch.Size([shape] if isinstance(shape, int) else shape), sparse
        self.weight = nn.Parameter(torch.empty(n_features, self.shape.numel()))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw small random vectors."""
        nn.init.normal_(self.weight, std=0.01)

    def entries(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        """Each entry's vector times its value, of shape `(*ids.shape, *shape)`."""
        vectors = nn.functional.embedding(ids, self.weight, sparse=self.sparse)
        vectors = vectors if values is None else vectors * values[..., None]
        return vectors.unflatten(-1, self.shape)

    def forward(
        self, ids: Tensor, values: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        """Each field's embedding, of shape `(rows, fields, *shape)`."""
        return sum_by_field(self.entries(ids, values), lengths)


class FMInteraction(nn.Module):
    """Σ over i<j of ⟨vᵢxᵢ, vⱼxⱼ⟩ = (‖Σ vᵢxᵢ‖² − Σ ‖vᵢxᵢ‖²) / 2. Vectors are (..., k)."""

    def forward(self, vectors: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The sum for each row, from its entries' vectors times their values."""
        sums = sum_by_field(vectors, lengths).sum(1)
        squares = sum_by_field((vectors * vectors).sum(-1), lengths).sum(1)
        return ((sums * sums).sum(-1) - squares) / 2


class FwFMInteraction(nn.Module):
    """Σ over i<j of r[f(i), f(j)]⟨vᵢxᵢ, vⱼxⱼ⟩. Vectors are (..., k), or (..., outputs, k)."""

    def __init__(self, n_fields: int, n_outputs: int | None = None) -> None:
        super().__init__()
        outputs = () if n_outputs is None else (n_outputs,)
        self.weight = nn.Parameter(torch.ones(*outputs, n_fields, n_fields))

    def reset_parameters(self) -> None:
        """Set r to 1, which makes it an FM."""
        nn.init.ones_(self.weight)

    def field_weights(self) -> Tensor:
        """The symmetric matrix r of the weights of field pairs."""
        return (self.weight + self.weight.mT) / 2

    def forward(self, vectors: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The sum for each row, from its entries' vectors times their values."""
        weights = self.field_weights()
        sums = sum_by_field(vectors, lengths).movedim(1, -2)
        squares = sum_by_field((vectors * vectors).sum(-1), lengths).movedim(1, -1)
        pairs = (torch.einsum("...fg,r...gk->r...fk", weights, sums) * sums).sum((-2, -1))
        return (pairs - (weights.diagonal(0, -2, -1) * squares).sum(-1)) / 2


class FFMInteraction(nn.Module):
    """Σ over i<j of ⟨v[i, f(j)]xᵢ, v[j, f(i)]xⱼ⟩. Vectors are (..., fields, k)."""

    def forward(self, vectors: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The sum for each row, from its entries' vectors times their values."""
        sums = sum_by_field(vectors, lengths).movedim(1, -3)
        pairs = (sums * sums.transpose(-3, -2)).sum((-3, -2, -1))
        squares = sum_by_field((vectors * vectors).sum(-1), lengths)
        return (pairs - squares.diagonal(0, 1, -1).sum(-1)) / 2
