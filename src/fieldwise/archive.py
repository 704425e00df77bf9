"""The container of model files and checkpoints: JSON and arrays in a checksummed safetensors file.

The *content* is a tree of dicts and lists. It is stored as JSON in the file's metadata, with each
array replaced by the name of a tensor.

The safetensors library only validates a file that is read. It cannot write ours, since it does not
align large arrays to a cache line, and it cannot give NumPy a memory map.
"""

import json
import math
import mmap
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from safetensors import SafetensorError, safe_open

from fieldwise.atomic import atomic_write

FORMAT_VERSION = 2
_ALIGNMENT = 64
_MIN_COMPRESSED_BYTES = 1 << 16
_DTYPES = {
    code: np.dtype(f"{code[0].lower()}{int(code[1:]) // 8}")
    for code in ("F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64")
} | {"BOOL": np.dtype(bool)}
"""NumPy's type for each of safetensors' codes."""
_CODES = {dtype: code for code, dtype in _DTYPES.items()}

type FilePath = str | os.PathLike[str]
type Content = dict[str, Any]
type Tensors = dict[str, np.ndarray]


class ModelFileError(ValueError):
    """A file that is not a model, or is damaged."""


def write_archive(path: FilePath, content: Content, compressed: Sequence[str] = ()) -> None:
    """Atomically save dicts, lists, JSON's scalars, NumPy arrays and Arrow arrays of ids.

    Large arrays are compressed if their path in `content` starts with one of `compressed`.
    """
    tensors: Tensors = {}
    text = json.dumps(_extract_tensors(content, "", tensors, tuple(compressed)))
    metadata = {
        "fieldwise_format": str(FORMAT_VERSION),
        "content": text,
        "checksum": _compute_checksum(text, tensors),
    }
    with atomic_write(path) as draft:
        write_tensors(tensors, draft, metadata)


def read_archive(path: FilePath, memory_map: bool = False) -> Content:
    """Read what `write_archive` saved, check its version and checksum, and migrate it."""
    if not Path(path).is_file():
        problem = "it is a folder" if Path(path).is_dir() else "there is no such file"
        raise FileNotFoundError(f"cannot load {path}: {problem}")
    try:
        tensors, metadata = read_tensors(path, memory_map)
    except (SafetensorError, KeyError) as error:
        raise ModelFileError(f"{path} is damaged, or is not a fieldwise model: {error}") from None
    version = metadata.get("fieldwise_format")
    if version is None:
        raise ModelFileError(f"{path} is a safetensors file, but not a fieldwise model")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ModelFileError(
            f"{path} has model format {version}, and this fieldwise reads formats 1 to "
            f"{FORMAT_VERSION}: upgrade fieldwise"
        )
    if metadata.get("checksum") != _compute_checksum(metadata.get("content", ""), tensors):
        raise ModelFileError(f"{path} is damaged: its content does not match its checksum")
    content = _insert_tensors(json.loads(metadata["content"]), tensors)
    if version == "1":
        _migrate_format_1(content)
    return content


def _migrate_format_1(content: Content) -> None:
    """Format 2 adds trees to a model, and their leaf counts to its background."""
    model = content["network"]["fm"] if "network" in content else content
    if "crosses" not in model:  # a recommender or a checkpoint, which are the same in both
        return
    model["trees"] = None
    if model.get("background"):
        model["background"]["leaf_counts"] = None


def _extract_tensors(
    value: Any, name: str, tensors: Tensors, compressed: tuple[str, ...] = ()
) -> Any:
    """Return `value` as JSON, and move its arrays into `tensors`, named by their paths."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        children = {
            key: _extract_tensors(item, f"{name}/{key}".lstrip("/"), tensors, compressed)
            for key, item in items
        }
        return children if isinstance(value, dict) else list(children.values())
    if isinstance(value, pa.Array):
        if value.type == pa.int64():
            return {"$integers": _extract_tensors(value.to_numpy(), name, tensors)}
        offsets = np.frombuffer(value.buffers()[1], np.int64, len(value) + 1, 8 * value.offset)
        utf8 = np.frombuffer(value.buffers()[2], np.uint8)[offsets[0] : offsets[-1]]
        buffers = {"offsets": offsets - offsets[0], "utf8": utf8}
        return {"$texts": _extract_tensors(buffers, name, tensors)}
    if isinstance(value, np.ndarray):
        if name.startswith(compressed) and value.nbytes >= _MIN_COMPRESSED_BYTES:
            return {"$compressed": _extract_tensors(_compress(value), name, tensors)}
        tensors[name] = np.ascontiguousarray(value)
        return {"$tensor": name}
    return value.item() if isinstance(value, np.generic) else value


def _insert_tensors(value: Any, tensors: Tensors) -> Any:
    """The inverse of `_extract_tensors`."""
    if isinstance(value, list):
        return [_insert_tensors(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    items = {key: _insert_tensors(item, tensors) for key, item in value.items()}
    if "$tensor" in items:
        return tensors[items["$tensor"]]
    if "$compressed" in items:
        return _decompress(**items["$compressed"])
    if "$integers" in items:
        # `pa.array` would import pandas, which would double a scorer's start-up time.
        integers = items["$integers"].astype(np.int64, casting="safe", copy=False)
        return pa.Array.from_buffers(pa.int64(), integers.size, [None, pa.py_buffer(integers)])
    if "$texts" in items:
        offsets, utf8 = items["$texts"]["offsets"].astype(np.int64), items["$texts"]["utf8"]
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(utf8)]
        texts = pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
        texts.validate(full=True)
        return texts
    return items


def _compress(array: np.ndarray) -> Content:
    """The rows' first bytes come first, and so on, since like bytes side by side shrink most."""
    planes = np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8).T.copy()
    zstd = np.frombuffer(pa.Codec("zstd").compress(planes), np.uint8)
    return {"dtype": _CODES[array.dtype], "shape": array.shape, "zstd": zstd}


def _decompress(dtype: str, shape: list[int], zstd: np.ndarray) -> np.ndarray:
    n_bytes = math.prod(shape) * _DTYPES[dtype].itemsize
    try:
        planes = np.frombuffer(pa.Codec("zstd").decompress(zstd, n_bytes), np.uint8)
    except (OSError, MemoryError) as error:
        raise ValueError(f"an array does not decompress: {error}") from None
    return planes.reshape(-1, shape[0]).T.copy().view(_DTYPES[dtype]).reshape(shape)


def _compute_checksum(text: str, tensors: Tensors) -> str:
    checksum = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{tensor.dtype}{tensor.shape}".encode(), checksum)
        checksum = zlib.crc32(_as_bytes(tensor), checksum)
    return f"{checksum:08x}"


def write_tensors(tensors: Tensors, path: Path, metadata: dict[str, str]) -> None:
    """Write C-contiguous `tensors` as a safetensors file."""

    def alignment(name: str) -> int:
        return min(_ALIGNMENT, tensors[name].nbytes & -tensors[name].nbytes)

    # The format allows no padding between tensors. In this order, each starts on a multiple of the
    # largest power of two that divides its size, up to a cache line.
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
            file.write(_as_bytes(tensors[name]))


def read_tensors(path: FilePath, memory_map: bool) -> tuple[Tensors, dict[str, str]]:
    """Read the tensors and the metadata of a safetensors file. A memory map is copy-on-write."""
    with Path(path).open("rb") as file, safe_open(path, "numpy"):
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        metadata, data_start = header.pop("__metadata__", None) or {}, file.tell()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if memory_map else None
        tensors = {}
        for name, entry in header.items():
            start, stop = (data_start + offset for offset in entry["data_offsets"])
            if mapped is None:
                buffer = np.empty(stop - start + _ALIGNMENT, np.uint8)
                data = buffer[-buffer.ctypes.data % _ALIGNMENT :][: stop - start]
                file.seek(start)
                file.readinto(data.data)
            else:
                data = np.frombuffer(mapped, np.uint8, stop - start, start)
            tensors[name] = data.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return tensors, metadata


def _as_bytes(tensor: np.ndarray) -> memoryview:
    return tensor.reshape(-1).view(np.uint8).data
