"""docs/format.md is enough to read the golden checkpoints without the library."""

import numpy as np
import pytest

from tests.format import goldens, reader


def ramp(*shape, start=0):
    return (np.arange(np.prod(shape, dtype=int)) + start).reshape(shape)


def read(name, scratch):
    return reader.open_folder(goldens.folder_of(name, scratch)).read()


def test_every_golden_folder_passes_the_documented_checks(tmp_path):
    checkpoints = [each for name in goldens.STORED for each in goldens.checkpoints_of(name, tmp_path)]
    assert len(checkpoints) > len(goldens.STORED)
    assert all(each.manifest["root"] in each.files for each in checkpoints)


def test_a_changed_byte_in_the_last_block_fails_those_checks(tmp_path):
    folder = goldens.folder_of("tensors", tmp_path)
    file = max(folder.rglob("*.safetensors"), key=lambda each: each.stat().st_size)
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    with pytest.raises(AssertionError, match=file.name):
        reader.open_folder(folder)


def test_it_reads_tensors_of_every_dtype(tmp_path):
    found = read("tensors", tmp_path)["dtypes"]
    assert found.pop("bool").tolist() == [[False, True, True], [True, True, True]]
    assert found.pop("bfloat16").ravel().tolist() == [0, 0x3F80, 0x4000, 0x4040, 0x4080, 0x40A0]
    assert found.pop("float8_e4m3fn").tobytes() == bytes.fromhex("00 38 40 44 48 4a")
    assert found.pop("float8_e5m2").tobytes() == bytes.fromhex("00 3c 40 42 44 45")
    assert len(found) == 13
    for name, array in found.items():
        assert (array.dtype, array.tolist()) == (name, ramp(2, 3).tolist())


def test_it_reads_views_and_layouts(tmp_path):
    found, base = read("tensors", tmp_path), ramp(3, 4)
    assert [each.tolist() for each in found["views"]] == [
        each.tolist() for each in (base[1], base.T, base[:, 1::2])
    ]
    assert [each.tolist() for each in found["overlapping"]] == [[1, 2, 3, 4], [3, 4, 5, 6]]
    assert found["transposed"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert found["expanded"].tolist() == [[0, 1]] * 3
    assert (found["scalar"].tolist(), found["empty"].shape) == (2.5, (0, 3))
    assert np.array_equal(found["two_blocks"], ramp(2**20 + 8) % 256)


def test_it_assembles_sharded_tensors(tmp_path):
    found = read("sharded", tmp_path)
    for name, shape in {"rows": (5, 2), "columns": (2, 3), "one_row": (1, 2)}.items():
        assert found[name].tolist() == ramp(*shape).tolist()
    assert np.array_equal(found["large"], [ramp(20_000) % 256, ramp(20_000, start=1) % 256])


def test_it_follows_references_between_records(tmp_path):
    found = read("experiment", tmp_path)
    weights = found["model"]["state_dict"]
    expected = (ramp(4, 3, start=sum(b"head.weight")) % 16 + 1) / 8
    assert weights["embedding.weight"].tolist() == weights["head.weight"].tolist() == expected.tolist()
    assert found["optimizer"]["params"][0][0].tolist() == expected.tolist()


def test_it_reads_the_layout_of_a_bucket(tmp_path):
    items = read("cloud", tmp_path)["progress"]["items"]
    assert (items["epoch"], items["weight"].tolist()) == (0, [0, 1])


def test_it_reads_a_stream():
    with goldens.STORED["stream"].open("rb") as stream:
        assert reader.open_stream(stream).read()["weight"].tolist() == [[0, 1, 2], [3, 4, 5]]
        assert stream.read() == b""
