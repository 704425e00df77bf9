"""A factorization machine as a Keras 3 layer, for TensorFlow, JAX and PyTorch."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from fieldwise.estimators.exchange import as_fm_estimator, require_model, to_raw_weights
from fieldwise.kernels.memory import require_memory

try:
    import keras
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"fieldwise.keras needs Keras and a backend ({error}): pip install 'fieldwise[keras]' and "
        "one of tensorflow, jax and torch, and set KERAS_BACKEND to its name",
        name=error.name,
    ) from None

__all__ = ["FactorizationMachine", "ids_and_values"]

type _Sums = tuple[Any, Any, Any]
"""The three sums over a row's features that make an FM's score: Σ wᵢxᵢ, Σ vᵢxᵢ and Σ ‖vᵢxᵢ‖²."""


@keras.saving.register_keras_serializable("fieldwise")
class FactorizationMachine(keras.layers.Layer):
    """w0 + Σ wᵢxᵢ + ½ Σₜ((Σ vᵢₜxᵢ)² − Σ vᵢₜ²xᵢ²), in O(kd): (rows, units).

    It is called on a dense x (rows, features), or on `[ids, values]`, each (rows, slots), where an
    id occurs once in a row and padding has the value 0. `[ids]` alone have the value 1.

    Parameters
    ----------
    n_factors : int
        k, the length of a factor vector.
    n_features : int
        One more than the largest id. Dense rows do without it.
    units : int
        Outputs, each with weights of its own: one per class for a softmax.
    activation
        Such as "sigmoid". Without one, the outputs are raw scores.
    centres : (feature, centre) pairs
        Subtracted from those features first, since squares of large values cancel in float32.
    """

    def __init__(
        self,
        n_factors: int = 16,
        n_features: int | None = None,
        units: int = 1,
        activation: Any = None,
        factors_initializer: Any = None,
        factors_regularizer: Any = None,
        linear_regularizer: Any = None,
        centres: Sequence[Sequence[float]] = (),
        **options: Any,
    ) -> None:
        super().__init__(**options)
        for name, size in [("n_factors", n_factors), ("units", units), ("n_features", n_features)]:
            if size is not None and not (isinstance(size, int | np.integer) and size > 0):
                raise ValueError(f"{name} must be a whole number of 1 or more, not {size!r}")
        self.n_factors, self.units = int(n_factors), int(units)
        self.n_features = n_features and int(n_features)
        self.activation = keras.activations.get(activation)
        self.factors_initializer = keras.initializers.get(
            factors_initializer or keras.initializers.RandomNormal(stddev=0.01)
        )
        self.factors_regularizer = keras.regularizers.get(factors_regularizer)
        self.linear_regularizer = keras.regularizers.get(linear_regularizer)
        self.centres = [[int(feature), float(centre)] for feature, centre in centres]

    @classmethod
    def from_model(cls, model: Any, **options: Any) -> Self:
        """A copy of a fitted FM or linear model, whose outputs are its `raw_score(X)`.

        It takes the rows as `ids_and_values(model, X)`, or as the dense `model.encode(X)`, which
        for a matrix is `X` itself. `options`, such as `activation`, go to the layer.
        """
        fitted = require_model(model, ("linear", "fm"))
        weights, encoder = to_raw_weights(fitted), fitted.encoder
        linear, factors = weights.linear, weights.factors
        if not weights.n_factors:
            factors = np.zeros((*linear.shape, 1), np.float32)
        if (encoder.multipliers != 1).any():
            linear = linear * encoder.multipliers[:, None]
            factors = factors * encoder.multipliers[:, None, None]
        centres = [[feature, encoder.centres[feature]] for feature in encoder.centred]
        sizes = factors.shape[-1], weights.n_features, weights.n_outputs
        layer = cls(*sizes, centres=centres, **options)
        layer.build((None, weights.n_features))
        layer.set_weights([weights.intercept, linear, factors])
        return layer

    def build(self, input_shape: Any) -> None:
        if self.n_features is None:
            if isinstance(input_shape[0], tuple | list):
                raise ValueError("to take ids, the layer needs n_features: the largest id plus one")
            self.n_features = int(input_shape[-1])
        shape = (self.n_features, self.units)
        self.intercept = self.add_weight(shape=shape[1:], initializer="zeros", name="intercept")
        self.linear = self.add_weight(
            shape=shape, initializer="zeros", regularizer=self.linear_regularizer, name="linear"
        )
        self.factors = self.add_weight(
            shape=(*shape, self.n_factors),
            initializer=self.factors_initializer,
            regularizer=self.factors_regularizer,
            name="factors",
        )

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, int]:
        are_ids = isinstance(input_shape[0], tuple | list)
        shapes = [tuple(shape) for shape in input_shape] if are_ids else [tuple(input_shape)]
        are_alike = all(len(shape) == 2 and shape[1] == shapes[0][1] for shape in shapes)
        if len(shapes) > 2 or not are_alike:
            raise ValueError(f"expected (rows, features), or [ids, values] alike; got {shapes}")
        if not are_ids and shapes[0][1] != self.n_features:
            raise ValueError(
                f"dense rows need {self.n_features} columns, not {shapes[0][1]}; pass ids in a "
                "list, as [ids] or [ids, values]"
            )
        return shapes[0][0], self.units

    def call(self, inputs: Any) -> Any:
        ops, are_ids = keras.ops, isinstance(inputs, tuple | list)
        self.compute_output_shape([tuple(x.shape) for x in inputs] if are_ids else inputs.shape)
        linear, sums, squares = self._sum_ids(*inputs) if are_ids else self._sum_dense(inputs)
        pairs = (ops.sum(ops.square(sums), axis=-1) - squares) / 2
        return self.activation(self.intercept + linear + pairs)

    def _sum_dense(self, x: Any) -> _Sums:
        ops = keras.ops
        x = ops.cast(x, self.compute_dtype)
        if self.centres:
            features, centres = self._convert_centres()
            x = x - ops.scatter(ops.expand_dims(features, 1), centres, (self.n_features,))
        return self._sum_by_matmul(x, self.linear, self.factors)

    def _sum_ids(self, ids: Any, values: Any = None) -> _Sums:
        ops = keras.ops
        ids = ops.cast(ids, "int32")
        values = ops.cast(ops.ones_like(ids) if values is None else values, self.compute_dtype)
        if not self.centres:
            return self._sum_by_lookup(ids, values)
        # Centring makes a feature dense: it contributes also to the rows that do not list it.
        features, centres = self._convert_centres()
        matches = ops.cast(ops.equal(ops.expand_dims(ids, -1), features), self.compute_dtype)
        x = ops.einsum("rs,rsc->rc", values, matches) - centres
        centred = self._sum_by_matmul(x, *self._gather_weights(features))
        others = self._sum_by_lookup(ids, values * (1 - ops.sum(matches, axis=-1)))
        return others[0] + centred[0], others[1] + centred[1], others[2] + centred[2]

    def _sum_by_lookup(self, ids: Any, values: Any) -> _Sums:
        ops, (linear, factors) = keras.ops, self._gather_weights(ids)
        vectors = factors * values[:, :, None, None]
        return (
            ops.sum(linear * values[:, :, None], axis=1),
            ops.sum(vectors, axis=1),
            ops.sum(ops.square(vectors), axis=(1, 3)),
        )

    def _sum_by_matmul(self, x: Any, linear: Any, factors: Any) -> _Sums:
        ops = keras.ops
        return (
            ops.matmul(x, linear),
            ops.einsum("rd,duk->ruk", x, factors),
            ops.matmul(ops.square(x), ops.sum(ops.square(factors), axis=-1)),
        )

    def _gather_weights(self, ids: Any) -> tuple[Any, Any]:
        return keras.ops.take(self.linear, ids, axis=0), keras.ops.take(self.factors, ids, axis=0)

    def _convert_centres(self) -> tuple[Any, Any]:
        features, centres = zip(*self.centres, strict=True)
        return (
            keras.ops.convert_to_tensor(features, "int32"),
            keras.ops.convert_to_tensor(centres, self.compute_dtype),
        )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "n_factors": self.n_factors,
            "n_features": self.n_features,
            "units": self.units,
            "activation": keras.activations.serialize(self.activation),
            "factors_initializer": keras.initializers.serialize(self.factors_initializer),
            "factors_regularizer": keras.regularizers.serialize(self.factors_regularizer),
            "linear_regularizer": keras.regularizers.serialize(self.linear_regularizer),
            "centres": self.centres,
        }


def ids_and_values(model: Any, X: Any, n_slots: int | None = None) -> list[np.ndarray]:
    """The rows of `X` as the fitted `model` reads them: `[ids, values]`, padded with zeros.

    Each is (rows, `n_slots`), by default as wide as the longest row. Ids are positions in
    `model.encoded_names_`.
    """
    matrix = as_fm_estimator(model).encode(X)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    lengths = np.diff(matrix.indptr)
    longest = int(lengths.max(initial=1))
    if n_slots is not None and n_slots < longest:
        raise ValueError(
            f"row {np.argmax(lengths) + 1:,} (counting from 1) has {longest:,} features, and "
            f"n_slots is {n_slots:,}"
        )
    shape = (len(lengths), n_slots or longest)
    purpose = f"Padding {shape[0]:,} rows to {shape[1]:,} slots"
    require_memory(9 * shape[0] * shape[1], purpose, "Take fewer rows at a time.")
    is_used = np.arange(shape[1]) < lengths[:, None]
    ids, values = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    ids[is_used], values[is_used] = matrix.indices, matrix.data
    return [ids, values]
