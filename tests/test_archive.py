"""The safetensors container: alignment, compatibility with the library, and memory maps."""

import mmap

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file as library_load
from support import samples

from fieldwise import ModelFileError, load
from fieldwise.archive import read_archive, read_tensors, write_archive, write_tensors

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


@pytest.mark.parametrize("memory_map", [False, True])
def test_large_arrays_under_the_given_paths_are_compressed_without_loss(memory_map, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "file"
    arrays = {
        "counts": rng.poisson(2, 100_000),
        "members": rng.integers(200, size=(30_000, 3), dtype=np.int32),
        "evidence": rng.normal(size=(10_000, 2, 1)).astype(np.float32),
        "small": np.arange(5),
    }
    write_archive(path, {"packed": arrays, "plain": np.zeros(10_000)}, compressed=["packed/"])
    content = read_archive(path, memory_map)
    for name, array in arrays.items():
        assert_array_equal(content["packed"][name], array, strict=True)
    assert is_mapped(content["plain"]) == memory_map
    assert path.stat().st_size < sum(array.nbytes for array in arrays.values()) / 3


def test_an_array_that_does_not_decompress_is_damage(tmp_path):
    broken = {"$compressed": {"dtype": "F32", "shape": [9], "zstd": np.arange(9, dtype=np.uint8)}}
    write_archive(tmp_path / "file", {"crosses": broken})
    with pytest.raises(ModelFileError, match="does not decompress"):
        load(tmp_path / "file")
