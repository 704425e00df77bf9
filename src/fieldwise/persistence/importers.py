"""Import the model files of libFM, libffm and xLearn.

A reader for each tool gives `ForeignWeights`. They become a `Model` whose `ImportedEncoder`
normalises rows as that tool does, and whose `Link` gives that tool's predictions.
"""

import re
import struct
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from fieldwise.archive import FilePath, ModelFileError
from fieldwise.encoding.sparse_encoder import LINEAR_TWIN, ImportedEncoder
from fieldwise.encoding.tables import format_names
from fieldwise.files.source import format_option
from fieldwise.kernels.rows import MAX_FIELDS
from fieldwise.model.losses import Link
from fieldwise.model.model import Model
from fieldwise.model.weights import MAX_FACTORS, Weights
from fieldwise.persistence.estimator import EstimatorRecord
from fieldwise.training.job import IMPORTED, Fit
from fieldwise.training.task import Task

_LIBFM_BIAS = "#global bias W0"
_LIBFM_LINEAR = "#unary interactions Wj"
_LIBFM_FACTORS = "#pairwise interactions Vj,f"
_XLEARN_TASKS = {b"cross-entropy": "binary", b"squared": "regression"}


@dataclass(frozen=True)
class ForeignWeights:
    """What another tool's model file holds. `task` and `normalized` are None if not recorded."""

    intercept: float
    linear: np.ndarray | None
    """(indices,)"""
    factors: np.ndarray | None
    """(indices, k) for FM, or (indices, fields, k) for FFM."""
    task: str | None = None
    normalized: bool | None = None


def import_estimator(
    path: FilePath,
    tool: str,
    task: str | None,
    normalized: bool | None,
    method: str | None,
    target_range: tuple[float, float] | None,
) -> EstimatorRecord:
    """Read another tool's model. `fieldwise.import_model` describes the arguments."""
    readers = {"libfm": _read_libfm, "libffm": _read_libffm, "xlearn": _read_xlearn}
    tool = _check_choice("tool", str(tool).lower(), tuple(readers))
    if not Path(path).is_file():
        raise FileNotFoundError(f"cannot import {path}: there is no such file")
    try:
        foreign = readers[tool](Path(path))
        _check_sizes(foreign)
    except (ValueError, IndexError) as error:
        raise ModelFileError(f"{path} is damaged, or is not a model of {tool}: {error}") from None

    task = _resolve_option("task", task, foreign.task, ("binary", "regression"), path)
    normalization = "none"
    if foreign.factors is not None and _resolve_option(
        "normalized", normalized, foreign.normalized, (True, False), path
    ):
        normalization = "unit" if foreign.factors.ndim == 3 else "xlearn-fm"
    link = Link("logistic" if task == "binary" else "squared")
    if tool == "libfm":
        link = _make_libfm_link(task, method, target_range, path)
    model = _build_model(foreign, normalization, link)
    if not model.weights.are_finite():
        raise ModelFileError(f"{path} holds weights that are NaN or huge: its training diverged")
    return EstimatorRecord(
        "FMClassifier" if link.is_classifier else "FMRegressor",
        {"model": model.weights.kind, "fit_linear": foreign.linear is not None},
        Fit(model, IMPORTED, history=[], best_iteration=0),
        Task(link, np.array([0, 1]) if link.is_classifier else None),
    )


def _check_choice[T](name: str, value: T | None, choices: tuple[T, ...]) -> T:
    if value is None or value not in choices:
        raise ValueError(f"{name} must be one of {format_names(choices)}, not {value!r}")
    return value


def _resolve_option[T](
    name: str, passed: T | None, recorded: T | None, choices: tuple[T, ...], path: FilePath
) -> T:
    """Return an option's value from the file or from the caller. If both give it, they agree."""
    if passed is None and recorded is None:
        raise ValueError(
            f"{path} does not record it, so set {format_option(name)}: {format_names(choices)}"
        )
    if None not in (passed, recorded) and passed != recorded:
        raise ValueError(f"{path} records {name}={recorded!r}, not {passed!r}")
    return _check_choice(name, recorded if passed is None else passed, choices)


def _make_libfm_link(task: str, method: str | None, target_range: Any, path: FilePath) -> Link:
    if task == "binary":
        method = _resolve_option("method", method, None, ("sgd", "sgda", "als"), path)
        return Link("logistic", is_probit=method == "als")
    if np.shape(target_range) != (2,) or not target_range[0] <= target_range[1]:
        raise ValueError(
            f"{path} does not record the range that libFM clips predictions to, so set "
            f"{format_option('target_range')} to the lowest and the highest training target"
        )
    return Link("squared", low=float(target_range[0]), high=float(target_range[1]))


def _check_sizes(foreign: ForeignWeights) -> None:
    arrays = [array for array in (foreign.linear, foreign.factors) if array is not None]
    if len({len(array) for array in arrays}) != 1 or not all(array.size for array in arrays):
        raise ValueError("weights are missing")
    if foreign.factors is not None:
        *n_fields, k = foreign.factors.shape[1:]
        if k > MAX_FACTORS or sum(n_fields) >= MAX_FIELDS:
            raise ValueError(f"the limits are {MAX_FACTORS} factors and {MAX_FIELDS - 1:,} fields")


def _build_model(foreign: ForeignWeights, normalization: str, link: Link) -> Model:
    linear, factors = foreign.linear, foreign.factors
    if factors is None:
        assert linear is not None
        factors = np.zeros((len(linear), 0))
    n_indices, k = len(factors), factors.shape[-1]
    kind = "ffm" if factors.ndim == 3 else "fm" if k else "linear"
    field_names = [*map(str, range(factors.shape[1])), "(other)"] if kind == "ffm" else ["x"]
    keys = np.arange(n_indices)
    if normalization == "xlearn-fm":  # it scales linear terms differently: they get their own keys
        keys = np.concatenate([keys, keys + LINEAR_TWIN])
    weights = Weights.zeros(kind, k, len(field_names), len(keys), 1)
    with np.errstate(over="ignore", invalid="ignore"):  # the caller refuses what is not finite
        weights.intercept[:] = foreign.intercept
        weights.linear[-n_indices:, 0] = 0 if linear is None else linear
        weights.factors[:n_indices, 0][:, : factors.shape[1]] = factors
    fields, centres, scales = np.zeros(len(keys), np.int16), np.zeros(len(keys)), np.ones(len(keys))
    encoder = ImportedEncoder(
        fields, field_names, centres, scales, keys, False, None, normalization
    )
    return Model(encoder, weights, link)


# The tools' formats


def _read_libfm(path: Path) -> ForeignWeights:
    """Read libFM's text format, which leaves out a section that `-dim` turns off."""
    sections: dict[str, np.ndarray] = {}
    title = None
    for is_title, lines in groupby(_read_lines(path), lambda line: line.startswith("#")):
        if is_title:
            title = "".join(lines).strip()
        elif title in (_LIBFM_BIAS, _LIBFM_LINEAR, _LIBFM_FACTORS) and title not in sections:
            sections[title] = _parse_numbers(lines, has_labels=False)
        else:
            raise ValueError("its sections are not libFM's")
    if _LIBFM_FACTORS not in sections:
        raise ValueError("it ends before its factors")
    linear, factors = sections.get(_LIBFM_LINEAR), sections[_LIBFM_FACTORS]
    return ForeignWeights(
        sections[_LIBFM_BIAS].item() if _LIBFM_BIAS in sections else 0,
        None if linear is None else linear.squeeze(1),
        factors if factors.size else None,
        normalized=False,
    )


def _read_libffm(path: Path) -> ForeignWeights:
    """Read libffm's binary format, or the text format of release 1.14."""
    file = _BinaryReader(path)
    # A binary file with 0x30206E to 0x39206E indices starts alike, but its header has zero bytes.
    if file.content[:2].tobytes() == b"n " and file.content[:13].all():
        return _read_libffm_text(path)
    n_indices, n_fields, k, normalized = file.unpack("iiiB")
    if min(n_indices, n_fields, k) < 1 or normalized > 1:
        raise ValueError("its header is not libffm's")
    # Blocks of weights alternate with their AdaGrad sums: blocks of 4 if built with SSE, else of 1.
    for block_size in (4, 1):
        n_blocks = -(-k // block_size)
        if file.n_left == 8 * n_indices * n_fields * n_blocks * block_size:
            shape = (n_indices, n_fields, n_blocks, 2, block_size)
            blocks = file.content[13:].view("<f4").reshape(shape)
            if np.min(blocks[..., 1, :]) >= 1:  # the sums start at 1
                factors = blocks[..., 0, :].reshape(n_indices, n_fields, -1)[..., :k]
                return ForeignWeights(0, None, factors, "binary", bool(normalized))
    raise ValueError("its numbers do not fit its header")


def _read_libffm_text(path: Path) -> ForeignWeights:
    lines = _read_lines(path)
    header = {name: int(value) for name, value in map(str.split, islice(lines, 4))}
    if list(header) != ["n", "m", "k", "normalization"]:
        raise ValueError("its header is not libffm's")
    rows = _parse_numbers(lines, has_labels=True)
    if len(rows) != header["n"] * header["m"] or rows.shape[1] != 1 + header["k"]:
        raise ValueError("its numbers do not fit its header")
    factors = _group_by_index(rows, header["n"])
    return ForeignWeights(0, None, factors, "binary", bool(header["normalization"]))


def _read_xlearn(path: Path) -> ForeignWeights:
    """Read xLearn's binary format, or its text format."""
    file = _BinaryReader(path)
    if file.content[:5].tobytes() == b"bias:":
        return _read_xlearn_text(path)
    kind, loss = (file.read_bytes(*file.unpack("Q"))[:20].tobytes() for _ in range(2))
    if kind not in (b"linear", b"fm", b"ffm") or loss not in _XLEARN_TASKS:
        raise ValueError("its header is not xLearn's")
    # Each weight takes `n_slots` floats: itself, and then its optimiser's state.
    n_indices, n_fields, k, n_slots, n_linear = file.unpack("5I")
    (n_vector_floats,) = (0,) if kind == b"linear" else file.unpack("I")
    linear = file.read_floats(n_linear).reshape(n_indices, n_slots)[:, 0]
    intercept = float(file.read_floats(n_slots)[0])
    vectors, n_blocks, factors = file.read_floats(n_vector_floats), -(-k // 4), None
    if kind == b"fm":
        factors = vectors.reshape(n_indices, n_slots, 4 * n_blocks)[:, 0]
    elif kind == b"ffm":
        blocks = vectors.reshape(n_indices, n_fields, n_blocks, n_slots, 4)[..., 0, :]
        factors = blocks.reshape(n_indices, n_fields, 4 * n_blocks)
    # Drop the padding only if it is zero: FTRL trains it too.
    if factors is not None and not factors[..., k:].view("<u4").any():
        factors = factors[..., :k]
    if file.n_left:
        raise ValueError("it goes on after the end that its header gives")
    return ForeignWeights(intercept, linear, factors, _XLEARN_TASKS[loss])


def _read_xlearn_text(path: Path) -> ForeignWeights:
    lines = _read_lines(path)
    intercept = float(next(lines).removeprefix("bias:"))
    # A linear weight is labelled i_7, a vector of FM v_7, and a vector of FFM v_7_2.
    sections = [
        (kind, _parse_numbers(section, has_labels=True))
        for kind, section in groupby(lines, lambda line: (line[0], line.count("_")))
    ]
    kinds = [kind for kind, _ in sections]
    if kinds[:1] != [("i", 1)] or kinds[1:] not in ([], [("v", 1)], [("v", 2)]):
        raise ValueError("its lines are not xLearn's")
    n_indices = len(sections[0][1])
    linear, factors = _group_by_index(sections[0][1], n_indices).reshape(n_indices), None
    if len(sections) == 2:
        factors = _group_by_index(sections[1][1], n_indices)
        factors = factors if kinds[1] == ("v", 2) else factors.squeeze(1)
    return ForeignWeights(intercept, linear, factors)


# Parsing


class _BinaryReader:
    """Reads a little-endian file in order. It is memory-mapped, so a wrong size costs no memory."""

    def __init__(self, path: Path) -> None:
        self.content, self.position = np.memmap(path, mode="r"), 0

    @property
    def n_left(self) -> int:
        return len(self.content) - self.position

    def read_bytes(self, n_bytes: int) -> np.ndarray:
        if not 0 <= n_bytes <= self.n_left:
            raise ValueError("it ends too early for the sizes in its header")
        self.position += n_bytes
        return self.content[self.position - n_bytes : self.position]

    def read_floats(self, count: int) -> np.ndarray:
        return self.read_bytes(4 * count).view("<f4")

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.read_bytes(struct.calcsize(f"<{layout}")).data)


def _read_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="ascii") as file:
        for line in file:
            if not line.endswith("\n"):
                raise ValueError("its last line is cut short")
            yield line


def _parse_numbers(lines: Iterable[str], has_labels: bool) -> np.ndarray:
    """Parse a row per line. A leading label such as `v_12_3:` or `w12,3` gives its index, 12."""

    def parse_index(label: str) -> int:
        return int(re.findall(r"\d+|$", label)[0])

    with warnings.catch_warnings(action="ignore"):  # NumPy warns of an empty section
        converters: Any = {0: parse_index} if has_labels else None
        return np.loadtxt(lines, comments=None, converters=converters, ndmin=2)


def _group_by_index(rows: np.ndarray, n_indices: int) -> np.ndarray:
    """Reshape labelled rows to (indices, lines per index, numbers per line)."""
    per_index = len(rows) // max(1, n_indices)
    if not per_index or not np.array_equal(rows[:, 0], np.arange(n_indices).repeat(per_index)):
        raise ValueError("lines are missing or out of order")
    return rows[:, 1:].reshape(n_indices, per_index, rows.shape[1] - 1)
