"""Build an ONNX graph as arithmetic on `Value`s."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

try:
    import onnx
    from onnx import helper, numpy_helper
except ModuleNotFoundError:
    raise ModuleNotFoundError("exporting needs onnx: pip install 'fieldwise[onnx]'") from None

_OPSETS = {"": 20, "ai.onnx.ml": 4}
"""The first with operators on strings, and with tensors as a `LabelEncoder`'s keys."""
_IR_VERSION = 9
MOST_BYTES = 2**31 - 2**20
"""Protocol buffers hold no more, with room for the header."""


@dataclass(frozen=True, eq=False)
class Value:
    """Python floats beside it are doubles, and integers int64."""

    graph: "Graph"
    name: str

    def then(self, operator: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.node(operator, self, *others, **attributes)

    def __add__(self, other: Any) -> "Value":
        return self.then("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.then("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.then("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.then("Div", other)

    def __mod__(self, other: int) -> "Value":
        """Of the divisor's sign, as in Python."""
        return self.then("Mod", other)

    def __floordiv__(self, other: int) -> "Value":
        return (self - self % other) / other

    def cast(self, dtype: Any) -> "Value":
        return self.then("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def choose(self, if_true: Any, if_false: Any) -> "Value":
        return self.then("Where", if_true, if_false)

    def with_axes(self, *axes: int) -> "Value":
        return self.then("Unsqueeze", axes)

    def sum(self, *axes: int, keep: bool = False) -> "Value":
        return self.then("ReduceSum", axes, keepdims=int(keep))

    def cut(self, start: int, stop: int = 2**62) -> "Value":
        """Along the second axis."""
        return self.then("Slice", [start], [stop], [1])

    def padded(self, before: int, after: int, filler: Any) -> "Value":
        """A matrix with further columns."""
        return self.then("Pad", [0, before, 0, after], filler)

    def sorted(self) -> tuple["Value", "Value"]:
        """Each row of a matrix in ascending order, and where its numbers were."""
        width = self.then("Shape", start=1)
        ordered, places = self.graph.nodes("TopK", 2, self, width, axis=1, largest=0)
        return ordered, places

    def look_up(self, keys: np.ndarray, numbers: np.ndarray, default: int) -> "Value":
        """The int64 number of each key, which is an int64 or a text."""
        if len(keys) == 0:
            filler = numpy_helper.from_array(np.array([default]))
            return self.then("Shape").then("ConstantOfShape", value=filler)
        return self.then(
            "LabelEncoder",
            domain="ai.onnx.ml",
            keys_tensor=self.graph.tensor(keys),
            values_tensor=self.graph.tensor(numbers.astype(np.int64)),
            default_tensor=self.graph.tensor(np.array([default])),
        )


class Graph:
    def __init__(self, input_names: list[str]) -> None:
        self.model = helper.make_model(
            helper.make_graph([], "fieldwise", [], []),
            opset_imports=[helper.make_opsetid(*pair) for pair in _OPSETS.items()],
            ir_version=_IR_VERSION,
            producer_name="fieldwise",
        )
        self.subject = "the weights"
        """What the coming constants are for, to name in an error."""
        self._names, self._sizes = set(input_names), Counter[str]()
        self._small: dict[Any, Value] = {}
        self._n_bytes = 0

    def input(self, name: str, dtype: Any, shape: list[Any], meaning: str) -> Value:
        self.model.graph.input.append(_described(name, dtype, shape, meaning))
        return Value(self, name)

    def output(self, name: str, value: Value, dtype: Any, shape: list[Any], meaning: str) -> None:
        """An output that is named like an input gets a trailing underscore."""
        name = self._unused(name)
        self.model.graph.node.append(helper.make_node("Identity", [value.name], [name]))
        self.model.graph.output.append(_described(name, dtype, shape, meaning))

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        return self.nodes(operator, 1, *inputs, **attributes)[0]

    def nodes(self, operator: str, n_outputs: int, *inputs: Any, **attributes: Any) -> list[Value]:
        sources = [(one if isinstance(one, Value) else self.constant(one)).name for one in inputs]
        names = [self._unused(f"{operator}_{len(self._names)}") for _ in range(n_outputs)]
        self.model.graph.node.append(helper.make_node(operator, sources, names, **attributes))
        self._count(100 + 30 * len(sources))
        return [Value(self, name) for name in names]

    def joined(self, values: Sequence[Value]) -> Value:
        """Along the second axis."""
        return values[0] if len(values) == 1 else self.node("Concat", *values, axis=1)

    def constant(self, content: Any) -> Value:
        array = np.asarray(content, object if isinstance(content, str) else None)
        key = (array.dtype, array.shape, repr(array.tolist())) if array.size <= 4 else object()
        if key not in self._small:
            tensor = self.tensor(array)
            tensor.name = self._unused(f"constant_{len(self._names)}")
            self.model.graph.initializer.append(tensor)
            self._small[key] = Value(self, tensor.name)
        return self._small[key]

    def tensor(self, array: np.ndarray) -> onnx.TensorProto:
        if array.dtype.kind not in "OUS":
            self._count(array.nbytes)
            return numpy_helper.from_array(array)
        texts = [text if isinstance(text, bytes) else text.encode() for text in array.flat]
        self._count(sum(map(len, texts)) + 4 * len(texts))
        return onnx.TensorProto(
            data_type=onnx.TensorProto.STRING, dims=array.shape, string_data=texts
        )

    def _count(self, n_bytes: int) -> None:
        self._sizes[self.subject] += n_bytes
        self._n_bytes += n_bytes
        if self._n_bytes > MOST_BYTES:
            [(subject, size)] = self._sizes.most_common(1)
            raise ValueError(
                f"the graph would pass ONNX's limit of {MOST_BYTES:,} bytes; {size:,} are for "
                f"{subject}. Raise min_frequency, or lower n_factors"
            )

    def _unused(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


def _described(name: str, dtype: Any, shape: list[Any], meaning: str) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, shape, meaning)
