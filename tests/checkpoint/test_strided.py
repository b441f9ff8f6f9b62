"""Strided tensors and arrays, which are written in row-major order a piece at a time."""

import math
import random

import numpy as np
import pytest
import torch

import recordable
from recordable.checkpoint import strided
from recordable.checkpoint.plan import CHUNK
from recordable.checkpoint.strided import Strided, boxes
from recordable.codecs.torch.memory import byte_range, row_major_bytes
from tests.costs import peak


def random_range(generator, size):
    start = generator.randrange(size)
    return start, generator.randint(1, size - start)


def random_view(generator, dtype, steps):
    shape = [generator.choice([1, 2, 3, 9, 20]) for _ in range(generator.randint(1, 4))]
    data = bytearray(generator.randbytes(math.prod(shape) * np.dtype(dtype).itemsize))
    array = np.frombuffer(data, dtype).reshape(shape)
    array = array[tuple(slice(None, None, generator.choice(steps)) for _ in shape)]
    return array.transpose(generator.sample(range(len(shape)), len(shape)))


def piece(part, start, count):
    part.copy_to(target := memoryview(bytearray(count)), start)
    return bytes(target)


@pytest.mark.parametrize("shape", [(), (7,), (2, 50), (50, 2), (3, 1, 4, 5), (2,) * 8])
def test_a_range_is_cut_into_a_few_boxes_that_hold_just_its_elements(shape):
    generator, numbers = random.Random(0), np.arange(math.prod(shape)).reshape(shape)
    for _ in range(100):
        first, count = random_range(generator, numbers.size)
        cut = list(boxes(shape, first, count))
        assert len(cut) <= max(2 * len(shape) - 1, 1)
        assert [number for _, place in cut for number in range(count)[place]] == list(range(count))
        for box, place in cut:
            assert list(numbers[box.slices].flat) == list(range(first, first + count)[place])


@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4", "c16", "M8[s]", "S3", "i4,u1"])
def test_any_bytes_of_any_view_of_an_array(monkeypatch, dtype):
    monkeypatch.setattr(strided, "_TILE_BYTES", 400)
    generator = random.Random(0)
    for _ in range(150):
        array = random_view(generator, dtype, [1, 1, 2, -1])
        array = np.broadcast_to(array, (generator.choice([1, 1, 3]), *array.shape))
        start, count = random_range(generator, array.nbytes)
        assert piece(Strided(array), start, count) == array.tobytes()[start : start + count]


@pytest.mark.parametrize("dtype", ["u1", "i2", "i8"])
def test_any_bytes_of_any_view_of_a_tensor(dtype):
    generator = random.Random(0)
    for _ in range(150):
        array = random_view(generator, dtype, [1, 1, 2])
        start, count = random_range(generator, array.nbytes)
        tensor, expected = torch.from_numpy(array), array.tobytes()[start : start + count]
        copied = byte_range(tensor, start, count)
        assert copied.numpy().tobytes() == expected
        if not tensor.is_contiguous():
            assert copied.untyped_storage().nbytes() < count + 2 * tensor.itemsize
            assert piece(row_major_bytes(tensor), start, count) == expected


def test_a_conjugate_view_gives_its_values_and_not_its_memory():
    tensor = torch.randn(3, 4, dtype=torch.complex64).T.conj()
    assert piece(row_major_bytes(tensor), 0, tensor.nbytes) == tensor.resolve_conj().numpy().tobytes()


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("shape", [(2, 1024, 2048), (CHUNK // 2, 3)])
def test_a_transpose_with_long_rows_is_copied_once_and_in_small_pieces(tmp_path, monkeypatch, kind, shape):
    array = np.arange(math.prod(shape), dtype=np.int32).reshape(shape).swapaxes(-1, -2)
    recordable.save(kind(np.ones((2, 2)).T), tmp_path)  # Imports are not counted.
    copy, filled = strided.copy_in_tiles, []

    def counted(source, target):
        filled.append(source.nbytes)
        copy(source, target)

    monkeypatch.setattr(strided, "copy_in_tiles", counted)
    monkeypatch.setattr(strided, "_TILE_BYTES", CHUNK)  # Or it would count each level of halves again.
    recordable.save(kind(array), tmp_path)
    assert sum(filled) == array.nbytes
    monkeypatch.undo()
    assert peak(lambda: recordable.save(kind(array), tmp_path)) < CHUNK
    assert np.array_equal(recordable.load(tmp_path), array)
