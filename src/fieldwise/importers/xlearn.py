"""xLearn's models: binary, or text."""

from itertools import groupby
from pathlib import Path

from fieldwise.importers.foreign import Binary, Foreign, by_index, number_rows, text_lines

_TASKS = {b"cross-entropy": "binary", b"squared": "regression"}


def read(path: Path) -> Foreign:
    binary = Binary(path)
    if binary.content[:5].tobytes() == b"bias:":
        return _read_text(path)
    kind, loss = (binary.take(*binary.unpack("Q"))[:20].tobytes() for _ in range(2))
    if kind not in (b"linear", b"fm", b"ffm") or loss not in _TASKS:
        raise ValueError("its header is not xLearn's")
    # Each weight has slots after it, for its optimiser.
    n_indices, n_fields, k, n_slots, n_linear = binary.unpack("5I")
    (n_vector_floats,) = (0,) if kind == b"linear" else binary.unpack("I")
    linear = binary.floats(n_linear).reshape(n_indices, n_slots)[:, 0]
    intercept = float(binary.floats(n_slots)[0])
    vectors, n_runs, factors = binary.floats(n_vector_floats), -(-k // 4), None
    if kind == b"fm":
        factors = vectors.reshape(n_indices, n_slots, 4 * n_runs)[:, 0]
    elif kind == b"ffm":
        runs = vectors.reshape(n_indices, n_fields, n_runs, n_slots, 4)[..., 0, :]
        factors = runs.reshape(n_indices, n_fields, 4 * n_runs)
    if (
        factors is not None and not factors[..., k:].view("<u4").any()
    ):  # FTRL trains the padding too
        factors = factors[..., :k]
    if binary.n_left:
        raise ValueError("it goes on after the end that its header gives")
    return Foreign(intercept, linear, factors, _TASKS[loss])


def _read_text(path: Path) -> Foreign:
    lines = text_lines(path)
    intercept = float(next(lines).removeprefix("bias:"))
    # A linear weight is labelled i_7, a vector of FM v_7, and one of FFM v_7_2.
    sections = [
        (kind, number_rows(section, are_labelled=True))
        for kind, section in groupby(lines, lambda line: (line[0], line.count("_")))
    ]
    kinds = [kind for kind, _ in sections]
    if kinds[:1] != [("i", 1)] or kinds[1:] not in ([], [("v", 1)], [("v", 2)]):
        raise ValueError("its lines are not xLearn's")
    n_indices = len(sections[0][1])
    linear, factors = by_index(sections[0][1], n_indices).reshape(n_indices), None
    if len(sections) == 2:
        factors = by_index(sections[1][1], n_indices)
        factors = factors if kinds[1] == ("v", 2) else factors.squeeze(1)
    return Foreign(intercept, linear, factors)
