"""safetensors files whose arrays can be used in place, through a memory map.

The library checks a file that is read. It cannot write ours, since it does not start large arrays
on a cache line, nor hand NumPy a map.
"""

import json
import mmap
import os
from pathlib import Path

import numpy as np
from safetensors import safe_open

_ALIGNMENT = 64
_KINDS = {"f": "F", "i": "I", "u": "U"}
_CODES = {
    np.dtype(name): f"{_KINDS[name[0]]}{8 * int(name[1])}"
    for name in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
} | {np.dtype(bool): "BOOL"}
_TYPES = {code: dtype for dtype, code in _CODES.items()}


def save_file(tensors: dict[str, np.ndarray], path: Path, metadata: dict[str, str]) -> None:
    """`tensors` are C-contiguous."""

    def alignment(name: str) -> int:
        return min(_ALIGNMENT, tensors[name].nbytes & -tensors[name].nbytes)

    # The format allows no gaps. In this order each array is aligned as far as its size is.
    names = sorted(tensors, key=alignment, reverse=True)
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in names:
        tensor, start, end = tensors[name], end, end + tensors[name].nbytes
        code = _CODES[tensor.dtype]
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(as_bytes(tensors[name]))


def load_file(
    path: str | os.PathLike[str], memory_map: bool
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors and the metadata. Writing to a mapped tensor changes only this process's copy."""
    with Path(path).open("rb") as file, safe_open(path, "numpy"):
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        metadata, first = header.pop("__metadata__", None) or {}, file.tell()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if memory_map else None
        tensors = {}
        for name, entry in header.items():
            start, stop = (first + offset for offset in entry["data_offsets"])
            if mapped is None:
                room = np.empty(stop - start + _ALIGNMENT, np.uint8)
                content = room[-room.ctypes.data % _ALIGNMENT :][: stop - start]
                file.seek(start)
                file.readinto(content.data)
            else:
                content = np.frombuffer(mapped, np.uint8, stop - start, start)
            tensors[name] = content.view(_TYPES[entry["dtype"]]).reshape(entry["shape"])
    return tensors, metadata


def as_bytes(tensor: np.ndarray) -> memoryview:
    return tensor.reshape(-1).view(np.uint8).data
