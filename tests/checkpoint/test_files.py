"""Ranged reads, which are cut and padded to the blocks that the checksums cover."""

import random

import pytest

import recordable
from recordable.checkpoint.files import Files
from recordable.checkpoint.plan import File
from recordable.checkpoint.writer import write_files
from recordable.format.manifest import BLOCK


@pytest.mark.parametrize("store", ["local_place", "memory_place"])
def test_any_ranges_of_a_file_come_back_even_if_they_overlap(request, store):
    folder, generator = request.getfixturevalue(store).location, random.Random(0)
    data = generator.randbytes(3 * BLOCK + 17)
    files = Files(folder.store, [folder.path], write_files([File.of("file", data)], folder))
    edges = [0, 1, 500, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 3 * BLOCK, len(data) - 1, len(data)]
    for _ in range(60):
        ranges = [sorted(generator.choices(edges, k=2)) for _ in range(generator.randint(1, 4))]
        buffers = [bytearray(end - start) for start, end in ranges]
        files.read(
            {"file": [(start, memoryview(each)) for (start, _), each in zip(ranges, buffers, strict=True)]}
        )
        assert buffers == [data[start:end] for start, end in ranges]
    with pytest.raises(recordable.CorruptError, match="smaller than its record says"):
        files.read({"file": [(len(data) - 1, memoryview(bytearray(2)))]})
