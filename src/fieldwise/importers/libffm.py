"""libffm's models: binary, or the text of release 1.14."""

from itertools import islice
from pathlib import Path

import numpy as np

from fieldwise.importers.foreign import Binary, Foreign, by_index, number_rows, text_lines


def read(path: Path) -> Foreign:
    binary = Binary(path)
    # Index counts from 0x30206E up to 0x39206E would start alike, but a header has zero bytes.
    if binary.content[:2].tobytes() == b"n " and binary.content[:13].all():
        return _read_text(path)
    n_indices, n_fields, k, normalized = binary.unpack("iiiB")
    if min(n_indices, n_fields, k) < 1 or normalized > 1:
        raise ValueError("its header is not libffm's")
    # Runs of weights alternate with their AdaGrad sums: runs of 4 if built with SSE, else of 1.
    for run in (4, 1):
        n_runs = -(-k // run)
        if binary.n_left == 8 * n_indices * n_fields * n_runs * run:
            numbers = binary.content[13:].view("<f4").reshape(n_indices, n_fields, n_runs, 2, run)
            if np.min(numbers[..., 1, :]) >= 1:  # sums start at 1
                factors = numbers[..., 0, :].reshape(n_indices, n_fields, -1)[..., :k]
                return Foreign(0, None, factors, "binary", bool(normalized))
    raise ValueError("its numbers do not fit its header")


def _read_text(path: Path) -> Foreign:
    lines = text_lines(path)
    header = {name: int(value) for name, value in map(str.split, islice(lines, 4))}
    if list(header) != ["n", "m", "k", "normalization"]:
        raise ValueError("its header is not libffm's")
    rows = number_rows(lines, are_labelled=True)
    if len(rows) != header["n"] * header["m"] or rows.shape[1] != 1 + header["k"]:
        raise ValueError("its numbers do not fit its header")
    return Foreign(0, None, by_index(rows, header["n"]), "binary", bool(header["normalization"]))
