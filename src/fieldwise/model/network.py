"""A perceptron on FM embeddings, scored on the kernels: only training it takes PyTorch."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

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
"""The kernel keeps this many outputs of this many rows in registers."""
_BLOCK_ROWS = 128
"""Rows that go through all layers together, so that their numbers stay in the cache."""


class Layer(NamedTuple):
    weights: np.ndarray
    """float32 (inputs, outputs)"""
    biases: np.ndarray


@dataclass(frozen=True, eq=False)
class Network:
    """In the kernels' units, score = perceptron(embeddings of `fm`) + `fm_share` * score of `fm`.

    It is no `Model`, so that nothing can take the score of `fm` for the whole.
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

    def with_side_tables(self, side_tables: Any) -> "Network":
        if side_tables is None:
            return self
        return replace(self, fm=self.fm.with_side_tables(side_tables))

    def scores(self, prepared: Any, n_threads: int) -> np.ndarray:
        """Kernel scores (rows, outputs) of what `encoder.prepare` gave."""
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
            scores[start:stop] += self._perceptron(sums)[: stop - start, : scores.shape[1]]
        return scores

    def _perceptron(self, inputs: np.ndarray) -> np.ndarray:
        inputs = inputs.reshape(len(inputs), -1)
        for number, layer in enumerate(self._panels):
            if number:
                np.maximum(inputs, 0, out=inputs)
            outputs = np.empty((len(inputs), len(layer.biases)), np.float32)
            _apply(inputs, layer.weights, layer.biases, outputs)
            inputs = outputs
        return inputs

    @cached_property
    def _table(self) -> np.ndarray:
        return build_embedding_table(self.fm.weights.linear, self.fm.weights.factors)

    @cached_property
    def _panels(self) -> list[Layer]:
        """The layers, with weights cut into (panels, inputs, lanes) and padded with zeros."""
        panels = []
        for weights, biases in self.layers:
            padding = (0, -len(biases) % _LANES)
            cut = np.pad(weights, ((0, 0), padding)).reshape(len(weights), -1, _LANES)
            aligned = aligned_zeros((cut.shape[1], len(weights), _LANES))
            aligned[:] = cut.swapaxes(0, 1)
            panels.append(Layer(aligned, np.pad(biases, padding)))
        return panels


@kernel
def _apply(inputs: Any, panels: Any, biases: Any, outputs: Any) -> None:
    """outputs = inputs @ weights + biases. Unlike BLAS, it gives a row the same in any batch."""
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
            place = row * width + panel * _LANES
            store(outputs, place, first)
            store(outputs, place + width, second)
            store(outputs, place + 2 * width, third)
            store(outputs, place + 3 * width, fourth)


def embedding_model(model: Model | Network) -> Model:
    """The model whose weights are the embeddings."""
    return model.fm if isinstance(model, Network) else model
