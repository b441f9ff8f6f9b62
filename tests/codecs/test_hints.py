import typing

import pytest
import torch

import recordable
from tests.codecs.likeness import copy_of

HINTS = [
    *(type(None), typing.Any, list[int], int | None, dict[str, tuple[int, ...]], typing.Literal["a", 1]),
    *(typing.List, typing.Dict[str, typing.Any], typing.Optional[int], typing.Callable[[int], str]),  # noqa: UP006, UP045
]


class Sized(typing.Protocol):
    size: int


def test_type_hints_come_back_equal_and_of_their_own_kind():
    values = [*HINTS, Sized]
    assert [(each, type(each)) for each in copy_of(values)] == [(each, type(each)) for each in values]


def test_an_uncommon_hint_is_refused_when_it_is_saved():
    with pytest.raises(recordable.UnsupportedError, match="hint: it is ~T"):
        recordable.dumps({"hint": typing.TypeVar("T")})


def test_torchs_version_loads_unasked():
    assert copy_of({"torch": torch.__version__})["torch"] >= (2, 0)
