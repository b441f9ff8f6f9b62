"""A keyword holds for its own call. Only an `options` block reaches further."""

import contextlib

import pytest

import recordable


class Exporter(recordable.Recordable):
    """Its `save` also saves something elsewhere."""

    def __init__(self, value, where):
        self.value, self.where = value, where

    def save(self, output_dir):
        recordable.save(self.value, self.where)

    @classmethod
    def load(cls, restore_dir):
        return cls(None, None)


OVERWRITING = {
    "run": lambda state, where: recordable.Run(where).save(1, state),
    "background": lambda state, where: recordable.Run(where, background=True).save(1, state),
    "save": lambda state, where: recordable.save(state, where, replace=True),
}


@pytest.mark.parametrize("name", OVERWRITING)
def test_replace_does_not_reach_a_save_elsewhere(name, tmp_path):
    recordable.save({"months": "of work"}, precious := tmp_path / "precious")
    with pytest.raises(recordable.MismatchError, match="replace=True"):
        OVERWRITING[name]({"exporter": Exporter([1], precious)}, tmp_path / "exp")
    assert recordable.load(precious) == {"months": "of work"}


def test_nor_do_metadata_and_pickle_fallback(tmp_path):
    recordable.save(Exporter([1], tmp_path / "other"), tmp_path / "exp", metadata={"secret": 1})
    assert recordable.inspect(tmp_path / "other").metadata == {}
    with pytest.raises(recordable.UnsupportedError):
        recordable.save(Exporter([lambda: 0], tmp_path / "other"), tmp_path / "exp", pickle_fallback=True)


def test_an_options_block_does(tmp_path):
    recordable.save({}, tmp_path / "other")
    with recordable.options(replace=True, metadata={"note": 1}):
        recordable.save(Exporter([1], tmp_path / "other"), tmp_path / "exp")
    assert recordable.load(tmp_path / "other") == [1]
    assert recordable.inspect(tmp_path / "other").metadata == {"note": 1}


class Nesting(recordable.Recordable):
    """Its `save` stores a lambda inside its own folder, under an `options` block or none."""

    def __init__(self, **block):
        self.block = block

    def save(self, output_dir):
        with recordable.options(**self.block):
            recordable.save([lambda: 0], output_dir / "inner")

    @classmethod
    def load(cls, restore_dir):
        return cls()


@pytest.mark.parametrize(
    ("around", "call", "inside", "pickles"),
    [
        (None, True, None, True),
        (True, False, None, False),
        (None, True, False, False),
        (None, False, True, True),
    ],
)
def test_the_innermost_pickle_fallback_holds_for_a_nested_save(around, call, inside, pickles, tmp_path):
    refused = pytest.raises(recordable.UnsupportedError)
    with recordable.options(pickle_fallback=around), contextlib.nullcontext() if pickles else refused:
        recordable.save(Nesting(pickle_fallback=inside), tmp_path / "exp", pickle_fallback=call)
    assert (tmp_path / "exp").exists() == pickles
