"""Long lists of numbers and repeated strings lie in a binary file, and nothing but the format knows."""

import json
import math
import random
import struct
from pathlib import Path

import pytest

import recordable
from recordable.api.open import read
from recordable.outline.diff import compare
from stores import locate
from tests.checkpoint.forging import Forgery
from tests.format import reader

LISTS = {
    "floats": [-0.0, 5e-324, 1.7e308, 1.7e308, *(n / 7 for n in range(1000))],
    "small integers": [-(1 << 31), (1 << 31) - 1, *range(1000)],
    "large integers": [1 << 31, -(1 << 63), (1 << 63) - 1, *range(1000)],
    "floats with others": [0, math.nan, None, True, "text", [1.5] * 1000, *(n / 7 for n in range(1000))],
    "integers with others": [1.0, False, 1 << 63, *range(1000)],
}


def forged(change):
    forgery = Forgery.of([0.5] * 1000)
    record = json.loads(forgery.files[path := forgery.manifest["root"]])
    return forgery.with_file(path, record | {"value": change(record["value"])}).stream()


def records_of(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.rglob("record.json"))]


@pytest.mark.parametrize("name", LISTS)
def test_each_item_keeps_its_type_and_its_bits(name, tmp_path):
    recordable.save(LISTS[name], tmp_path)
    assert records_of(tmp_path)[0]["value"]["$"] == "packed"
    recordable.restore(restored := [], tmp_path)
    found = [restored, recordable.load(tmp_path), recordable.load(tmp_path, plain=True)]
    assert list(map(repr, found)) == [repr(LISTS[name])] * 3
    assert recordable.load(tmp_path, at="1001") == LISTS[name][1001]


@pytest.mark.parametrize("seed", range(5))
def test_any_mixture_of_numbers_comes_back(seed):
    draw = random.Random(seed)
    makers = [lambda: struct.unpack("d", draw.randbytes(8))[0], lambda: draw.getrandbits(draw.randrange(66))]
    weights = [draw.choice([1, 1000]) for _ in makers]
    values = [make() for make in draw.choices(makers, weights, k=1500)]
    assert repr(recordable.loads(recordable.dumps(values))) == repr(values)


def test_short_lists_and_a_few_repeats_stay_readable(tmp_path):
    recordable.save(state := {"losses": [0.5] * 999, "prompts": ["long " * 100] * 20}, tmp_path)
    assert [each["value"] for each in records_of(tmp_path)] == [state]
    assert not list(tmp_path.rglob("*.bin")) and "packed" not in records_of(tmp_path)[0]["codecs"]


def test_the_json_file_of_a_dict_record_stays_plain(tmp_path):
    recordable.DictRecordable({"losses": [0.5] * 2000}).save(tmp_path)
    (file,) = tmp_path.rglob("state_dict.json")
    assert json.loads(file.read_text()) == {"losses": [0.5] * 2000}


def test_the_file_takes_no_name_that_an_entry_has(tmp_path):
    recordable.save(state := {"record.bin": list(range(1000)), "inner": {"losses": [0.5] * 1000}}, tmp_path)
    assert recordable.load(tmp_path) == state


def test_a_reader_that_follows_the_page_reads_it(tmp_path):
    text = "é" * 1000
    recordable.save(state := {"a": [None, *range(1000)], "b": [{text: text} for _ in range(500)]}, tmp_path)
    assert reader.open_folder(tmp_path).read() == state


@pytest.mark.parametrize(
    "forge",
    [
        lambda node: node | {"bytes": [8, 8000]},
        lambda node: node | {"bytes": [-8, 8]},
        lambda node: node | {"bytes": [0, 7]},
        lambda node: node | {"file": "other.bin"},
        lambda node: node | {"others": [[1000, None]]},
        lambda node: [node, node],
    ],
)
def test_a_node_that_does_not_fit_its_file_is_damage(forge):
    with pytest.raises(recordable.CorruptError):
        recordable.loads(forged(forge))


def test_a_later_form_asks_for_an_upgrade():
    with pytest.raises(recordable.UnsupportedError, match="Upgrade recordable"):
        recordable.loads(forged(lambda node: node | {"as": "zstd"}))


def test_show_and_diff_see_the_values_and_not_the_file(tmp_path):
    def state(last):
        return {"inner": {"losses": [*[0.5] * 1000, last], "kind": Path, "again": Path}}

    for name, last in {"a": 1.0, "b": 2.0}.items():
        recordable.save(state(last), tmp_path / name)
    shown = str(recordable.inspect(tmp_path / "a"))
    assert "record.bin" not in shown and "same as" not in shown
    found = read(locate(tmp_path / "a"), lambda a: read(locate(tmp_path / "b"), lambda b: compare(a, b)))
    assert [(each.path, each.aspect) for each in found] == [(("inner", "losses"), "item 1000")]
