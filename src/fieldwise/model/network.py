"""Inference for FNN and DeepFM: a multilayer perceptron on FM embeddings, without PyTorch."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from fieldwise.encoding.encoder import Encoder
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.rows import Rows, unsigned
from fieldwise.kernels.threads import split_range
from fieldwise.kernels.vectors import load, store
from fieldwise.model.embedding import add_by_field, attach_fields, build_embedding_table
from fieldwise.model.losses import Link
from fieldwise.model.model import Model

NETWORK_SOLVER = "adam"
_LANES, _ROWS = 32, 4
"""The register tile of the dense layer's kernel: this many outputs of this many rows."""
_BLOCK_ROWS = 128
"""Rows that go through all layers together, so that their activations stay in the cache."""


class Layer(NamedTuple):
    """A fully connected layer."""

    weights: np.ndarray
    """float32 (inputs, outputs)"""
    biases: np.ndarray


@dataclass(frozen=True, eq=False)
class Network:
    """score = MLP(embeddings of `fm`) + `fm_share` * score of `fm`, in kernel units.

    It is not a subclass of `Model`, so that no code can mistake the score of `fm` for the whole.
    """

    fm: Model
    layers: list[Layer]
    """With a ReLU after each but the last."""
    fm_share: float
    """0 in an FNN."""

    variance = None

    @property
    def encoder(self) -> Encoder:
        return self.fm.encoder

    @property
    def link(self) -> Link:
        return self.fm.link

    @property
    def encoded_names(self) -> np.ndarray:
        return self.fm.encoded_names

    def with_side_tables(self, side_tables: Any) -> Self:
        if side_tables is None:
            return self
        return replace(self, fm=self.fm.with_side_tables(side_tables))

    def scores(self, prepared: Any, n_threads: int) -> np.ndarray:
        """The scores (rows, outputs) of data that `encoder.prepare` returned."""
        return self.fm.map_chunks(self.score_rows, prepared, n_threads)

    def score_rows(self, rows: Rows) -> np.ndarray:
        scores = np.zeros((rows.n_rows, self.link.n_outputs), np.float32)
        if self.fm_share:
            scores += np.float32(self.fm_share) * self.fm.score_rows(rows)
        rows, n_fields = attach_fields(self.fm, rows), self.fm.weights.n_fields
        for start, stop in split_range(rows.n_rows, _BLOCK_ROWS):
            n_padded = -(-(stop - start) // _ROWS) * _ROWS
            sums = np.zeros((n_padded, n_fields, self._table.shape[1]), np.float32)
            add_by_field(self._table, rows._replace(starts=rows.starts[start : stop + 1]), sums)
            scores[start:stop] += self._forward(sums)[: stop - start, : scores.shape[1]]
        return scores

    def _forward(self, inputs: np.ndarray) -> np.ndarray:
        inputs = inputs.reshape(len(inputs), -1)
        for depth, layer in enumerate(self._panels):
            if depth:
                np.maximum(inputs, 0, out=inputs)
            outputs = np.empty((len(inputs), len(layer.biases)), np.float32)
            _dense_layer(inputs, layer.weights, layer.biases, outputs)
            inputs = outputs
        return inputs

    @cached_property
    def _table(self) -> np.ndarray:
        return build_embedding_table(self.fm.weights.linear, self.fm.weights.factors)

    @cached_property
    def _panels(self) -> list[Layer]:
        """The layers, with weights packed as (panels, inputs, lanes) and padded with zeros."""
        panels = []
        for weights, biases in self.layers:
            padding = (0, -len(biases) % _LANES)
            padded = np.pad(weights, ((0, 0), padding)).reshape(len(weights), -1, _LANES)
            aligned = aligned_zeros((padded.shape[1], len(weights), _LANES))
            aligned[:] = padded.swapaxes(0, 1)
            panels.append(Layer(aligned, np.pad(biases, padding)))
        return panels


@kernel
def _dense_layer(inputs: Any, panels: Any, biases: Any, outputs: Any) -> None:
    """outputs = inputs @ weights + biases. Unlike with BLAS, no row depends on its batch."""
    n_inputs, width = panels.shape[1], outputs.shape[1]
    for panel in range(len(panels)):
        for row in range(0, len(inputs), _ROWS):
            first = second = third = fourth = load(biases, panel * _LANES, _LANES)
            for at in range(n_inputs):
                weights = load(panels, (panel * n_inputs + at) * _LANES, _LANES)
                first += weights * inputs[unsigned(row), unsigned(at)]
                second += weights * inputs[unsigned(row + 1), unsigned(at)]
                third += weights * inputs[unsigned(row + 2), unsigned(at)]
                fourth += weights * inputs[unsigned(row + 3), unsigned(at)]
            position = row * width + panel * _LANES
            store(outputs, position, first)
            store(outputs, position + width, second)
            store(outputs, position + 2 * width, third)
            store(outputs, position + 3 * width, fourth)


def get_embedding_model(model: Model | Network) -> Model:
    """The model whose weights are the embeddings."""
    return model.fm if isinstance(model, Network) else model
