"""The safetensors container: alignment, compatibility with the library, and memory maps."""

import mmap

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file as library_load
from support import samples

from fieldwise import ModelFileError, load
from fieldwise.archive import read_tensors, write_tensors

TENSORS = {
    "odd": np.arange(3, dtype=np.uint8),
    "empty": np.zeros((0, 3), np.int32),
    "flags": np.array([True, False]),
    "doubles": np.arange(5.0),
    "short": np.arange(7, dtype=np.int16),
    "vectors": np.arange(48, dtype=np.float32).reshape(3, 1, 16),
}


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "obj", array), mmap.mmap)


@pytest.mark.parametrize("memory_map", [False, True])
def test_tensors_come_back_aligned_and_the_library_reads_the_same(memory_map, tmp_path):
    write_tensors(TENSORS, path := tmp_path / "file", {"note": "é"})
    tensors, metadata = read_tensors(path, memory_map)
    for name, tensor in TENSORS.items():
        assert_array_equal(tensors[name], tensor, strict=True)
        assert_array_equal(library_load(path)[name], tensor, strict=True)
        assert tensors[name].flags.aligned
    assert (tensors["vectors"].ctypes.data % 64, metadata) == (0, {"note": "é"})


def test_a_model_is_mapped_only_on_request_and_its_file_never_changes(tmp_path):
    (table, y), path = samples.clicks(200), tmp_path / "model.fm"
    estimator = samples.classifier().fit(table, y)
    estimator.save(path)
    whole = path.read_bytes()
    assert not is_mapped(load(path)._fit.model.weights.vectors)
    mapped = load(path, memory_map=True)
    assert is_mapped(mapped._fit.model.weights.vectors)
    trained = load(path, memory_map=True).partial_fit(table, y)
    assert path.read_bytes() == whole
    trained.save(path)
    assert_array_equal(mapped.raw_score(table), estimator.raw_score(table))
    (tmp_path / "damaged.fm").write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(ModelFileError, match="checksum"):
        load(tmp_path / "damaged.fm", memory_map=True)
