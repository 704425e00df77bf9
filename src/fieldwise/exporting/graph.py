"""Build an ONNX graph by writing arithmetic on symbolic tensors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

try:
    import onnx
    from onnx import helper, numpy_helper
except ModuleNotFoundError:
    raise ModuleNotFoundError("exporting needs onnx: pip install 'fieldwise[onnx]'") from None

MAX_BYTES = 2**31 - 2**20
"""The limit of a protocol buffer, less some room for the header."""
_OPSETS = {"": 20, "ai.onnx.ml": 4}
"""The first with operators on strings, and with tensors as a `LabelEncoder`'s keys."""
_IR_VERSION = 9


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a graph. As an operand, a Python float is a double, and an int an int64."""

    graph: Graph
    name: str

    def apply(self, operator: str, *others: Any, **attributes: Any) -> Tensor:
        """Add a node that has this tensor as its first input."""
        return self.graph.add_node(operator, self, *others, **attributes)

    def __add__(self, other: Any) -> Tensor:
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> Tensor:
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> Tensor:
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> Tensor:
        """Between integers, this truncates."""
        return self.apply("Div", other)

    def __mod__(self, other: int) -> Tensor:
        """The result has the divisor's sign, as in Python."""
        return self.apply("Mod", other)

    def __floordiv__(self, other: int) -> Tensor:
        return (self - self % other) / other

    def cast(self, dtype: DTypeLike) -> Tensor:
        return self.apply("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def where(self, if_true: Any, if_false: Any) -> Tensor:
        """`np.where`, with this tensor as the condition."""
        return self.apply("Where", if_true, if_false)

    def unsqueeze(self, *axes: int) -> Tensor:
        return self.apply("Unsqueeze", axes)

    def sum(self, *axes: int, keepdims: bool = False) -> Tensor:
        return self.apply("ReduceSum", axes, keepdims=int(keepdims))

    def slice(self, start: int, stop: int = 2**62) -> Tensor:
        """Select the columns `[:, start:stop]`."""
        return self.apply("Slice", [start], [stop], [1])

    def pad(self, before: int, after: int, value: Any) -> Tensor:
        """Add constant columns to a matrix."""
        return self.apply("Pad", [0, before, 0, after], value)

    def sort(self) -> tuple[Tensor, Tensor]:
        """Sort each row of a matrix, and return the values and their former positions."""
        width = self.apply("Shape", start=1)
        values, positions = self.graph.add_multi_node("TopK", 2, self, width, axis=1, largest=0)
        return values, positions

    def look_up(self, keys: np.ndarray, values: np.ndarray, default: int) -> Tensor:
        """Map int64 or text `keys` to int64 `values`."""
        if len(keys) == 0:
            constant = numpy_helper.from_array(np.array([default]))
            return self.apply("Shape").apply("ConstantOfShape", value=constant)
        return self.apply(
            "LabelEncoder",
            domain="ai.onnx.ml",
            keys_tensor=self.graph.to_proto(keys),
            values_tensor=self.graph.to_proto(values.astype(np.int64)),
            default_tensor=self.graph.to_proto(np.array([default])),
        )


class Graph:
    """An ONNX model under construction. It refuses to grow past `MAX_BYTES`."""

    def __init__(self, input_names: list[str]) -> None:
        self.model = helper.make_model(
            helper.make_graph([], "fieldwise", [], []),
            opset_imports=[helper.make_opsetid(*pair) for pair in _OPSETS.items()],
            ir_version=_IR_VERSION,
            producer_name="fieldwise",
        )
        self.subject = "the weights"
        """What the next nodes and constants are for. A size error names the largest subject."""
        self._names = set(input_names)
        self._small_constants: dict[Any, Tensor] = {}
        self._n_bytes, self._bytes_by_subject = 0, Counter[str]()

    def add_input(self, name: str, dtype: DTypeLike, shape: list[Any], doc: str) -> Tensor:
        self.model.graph.input.append(_make_value_info(name, dtype, shape, doc))
        return Tensor(self, name)

    def add_output(
        self, name: str, tensor: Tensor, dtype: DTypeLike, shape: list[Any], doc: str
    ) -> None:
        """An output that is named like an input gets a trailing underscore."""
        name = self._claim_name(name)
        self.model.graph.node.append(helper.make_node("Identity", [tensor.name], [name]))
        self.model.graph.output.append(_make_value_info(name, dtype, shape, doc))

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> Tensor:
        """Add a node with one output. Inputs that are not tensors become constants."""
        return self.add_multi_node(operator, 1, *inputs, **attributes)[0]

    def add_multi_node(
        self, operator: str, n_outputs: int, *inputs: Any, **attributes: Any
    ) -> list[Tensor]:
        sources = [self.as_tensor(value).name for value in inputs]
        names = [self._claim_name(f"{operator}_{len(self._names)}") for _ in range(n_outputs)]
        self.model.graph.node.append(helper.make_node(operator, sources, names, **attributes))
        n_listed = sum(len(value) for value in attributes.values() if isinstance(value, list))
        self._count_bytes(100 + 30 * len(sources) + 12 * n_listed)
        return [Tensor(self, name) for name in names]

    def concat(self, tensors: Sequence[Tensor]) -> Tensor:
        """Concatenate along the second axis."""
        return tensors[0] if len(tensors) == 1 else self.add_node("Concat", *tensors, axis=1)

    def gather(self, table: np.ndarray, indices: Tensor, dtype: DTypeLike = "f8") -> Tensor:
        """Compute `table[indices].astype(dtype)`, so that the table can be stored in less."""
        return self.add_node("Gather", table, indices).cast(dtype)

    def as_tensor(self, value: Any) -> Tensor:
        """Return a tensor as it is, and add anything else as a constant. Small ones are shared."""
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value, object if isinstance(value, str) else None)
        key = (array.dtype, array.shape, repr(array.tolist())) if array.size <= 4 else object()
        if key not in self._small_constants:
            proto = self.to_proto(array)
            proto.name = self._claim_name(f"constant_{len(self._names)}")
            self.model.graph.initializer.append(proto)
            self._small_constants[key] = Tensor(self, proto.name)
        return self._small_constants[key]

    def to_proto(self, array: np.ndarray) -> onnx.TensorProto:
        if array.dtype.kind not in "OUS":
            self._count_bytes(array.nbytes)
            return numpy_helper.from_array(array)
        texts = [text if isinstance(text, bytes) else text.encode() for text in array.flat]
        self._count_bytes(sum(map(len, texts)) + 4 * len(texts))
        return onnx.TensorProto(
            data_type=onnx.TensorProto.STRING, dims=array.shape, string_data=texts
        )

    def _count_bytes(self, n_bytes: int) -> None:
        self._bytes_by_subject[self.subject] += n_bytes
        self._n_bytes += n_bytes
        if self._n_bytes > MAX_BYTES:
            [(subject, size)] = self._bytes_by_subject.most_common(1)
            raise ValueError(
                f"the graph would pass ONNX's limit of {MAX_BYTES:,} bytes; {size:,} are for "
                f"{subject}. Raise min_frequency, or lower n_factors"
            )

    def _claim_name(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


def _make_value_info(
    name: str, dtype: DTypeLike, shape: list[Any], doc: str
) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, shape, doc)
