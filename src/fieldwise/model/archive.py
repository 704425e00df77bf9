"""The container of a model file: nested JSON and arrays in one checksummed safetensors file."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from safetensors import SafetensorError

from fieldwise.atomic import atomic_write
from fieldwise.model.tensor_file import as_bytes, load_file, save_file

FORMAT_VERSION = 1


class ModelFileError(ValueError):
    """A file that is no model, or a damaged one."""


def write_archive(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    """Save dicts, lists, JSON's scalars, NumPy arrays and Arrow arrays of ids."""
    tensors: dict[str, np.ndarray] = {}
    text = json.dumps(_packed(content, "", tensors))
    metadata = {
        "fieldwise_format": str(FORMAT_VERSION),
        "content": text,
        "checksum": _checksum(text, tensors),
    }
    with atomic_write(path) as draft:
        save_file(tensors, draft, metadata)


def read_archive(path: str | os.PathLike[str], memory_map: bool = False) -> dict[str, Any]:
    if not Path(path).is_file():
        problem = "it is a folder" if Path(path).is_dir() else "there is no such file"
        raise FileNotFoundError(f"cannot load {path}: {problem}")
    try:
        tensors, metadata = load_file(path, memory_map)
    except (SafetensorError, KeyError) as error:
        raise ModelFileError(f"{path} is damaged, or is not a fieldwise model: {error}") from None
    _check_version(path, metadata.get("fieldwise_format"))
    if metadata.get("checksum") != _checksum(metadata.get("content", ""), tensors):
        raise ModelFileError(f"{path} is damaged: its content does not match its checksum")
    return _unpacked(json.loads(metadata["content"]), tensors)


def _check_version(path: str | os.PathLike[str], version: str | None) -> None:
    if version is None:
        raise ModelFileError(f"{path} is a safetensors file, but not a fieldwise model")
    if version != str(FORMAT_VERSION):
        raise ModelFileError(
            f"{path} has model format {version}, and this fieldwise reads format "
            f"{FORMAT_VERSION}: upgrade fieldwise"
        )


def _checksum(text: str, tensors: dict[str, np.ndarray]) -> str:
    checksum = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{tensor.dtype}{tensor.shape}".encode(), checksum)
        checksum = zlib.crc32(as_bytes(tensor), checksum)
    return f"{checksum:08x}"


def _packed(value: Any, name: str, tensors: dict[str, np.ndarray]) -> Any:
    """`value` as JSON, with each array replaced by the name of its tensor."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        packed = {key: _packed(item, f"{name}/{key}".lstrip("/"), tensors) for key, item in items}
        return packed if isinstance(value, dict) else list(packed.values())
    if isinstance(value, pa.Array):
        if value.type == pa.int64():
            return {"$integers": _packed(value.to_numpy(), name, tensors)}
        ends = np.frombuffer(value.buffers()[1], np.int64, len(value) + 1, 8 * value.offset)
        text = np.frombuffer(value.buffers()[2], np.uint8)[ends[0] : ends[-1]]
        return {"$texts": _packed({"offsets": ends - ends[0], "utf8": text}, name, tensors)}
    if isinstance(value, np.ndarray):
        tensors[name] = np.ascontiguousarray(value)
        return {"$tensor": name}
    return value.item() if isinstance(value, np.generic) else value


def _unpacked(value: Any, tensors: dict[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_unpacked(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    items = {key: _unpacked(item, tensors) for key, item in value.items()}
    if "$tensor" in items:
        return tensors[items["$tensor"]]
    if "$integers" in items:
        # `pa.array` would import pandas, which takes as long as all else that a scorer needs.
        integers = items["$integers"].astype(np.int64, casting="safe", copy=False)
        return pa.Array.from_buffers(pa.int64(), integers.size, [None, pa.py_buffer(integers)])
    if "$texts" in items:
        offsets, text = items["$texts"]["offsets"].astype(np.int64), items["$texts"]["utf8"]
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
        texts = pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
        texts.validate(full=True)
        return texts
    return items
