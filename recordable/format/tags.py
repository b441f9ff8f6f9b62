"""What each tag of format 1 declares: its kind, its fields, and which of those are children or imported names.

Every reader goes by this table, so none has to import a codec to find its way through a record.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from types import NoneType
from typing import NamedTuple

from recordable.format.arrays import ARRAY_FIELDS
from recordable.format.strict_json import Form


class Kind(enum.Enum):
    LINK = enum.auto()
    """Stands for another node."""
    GAP = enum.auto()
    PICKLE = enum.auto()
    VALUE = enum.auto()
    """A small immutable value, such as a date."""
    CODE = enum.auto()
    """A class or a function."""
    CONTAINER = enum.auto()
    OBJECT = enum.auto()
    """Stored by its parts, each of which a live object has a counterpart for."""
    MODULE = enum.auto()
    ARRAY = enum.auto()
    """A NumPy array, or bytes."""
    TENSOR = enum.auto()
    MEMBER = enum.auto()
    """A part of another node's object, which comes back with that object."""
    CUSTOM_SAVE = enum.auto()
    """An object that wrote its own files."""
    OPAQUE = enum.auto()
    """Stored in a form that only its codec can relate to an object."""


class Role(enum.Enum):
    FACT = enum.auto()
    """Plain JSON that describes the node."""
    IMPORT = enum.auto()
    """A dotted name that loading imports."""
    ENTRIES = enum.auto()
    """The items of a container. Their keys or positions are steps of a path."""
    NAMED = enum.auto()
    """An object of nodes. Its keys are steps of a path."""
    PART = enum.auto()
    """A node that selectors do not reach into."""
    STEP = enum.auto()
    """The same, but reports give the field's name as a step of the path."""
    RESTATED = enum.auto()
    """A node that says again, for `restore`, what the other fields say. Loading does not need it."""


class Field(NamedTuple):
    role: Role
    form: Form = object
    is_required: bool = True


@dataclass(frozen=True)
class Tag:
    kind: Kind
    fields: Mapping[str, Field]
    holds_state: bool = False
    """Whether a missing or surplus one is a mismatch for `restore`, rather than changed data."""
    version: int = 1
    """Raised when its nodes change. Its codec goes on reading the earlier ones."""

    @functools.cached_property
    def may_have_elements(self) -> bool:
        return self.kind in (Kind.TENSOR, Kind.ARRAY)

    @functools.cached_property
    def is_open(self) -> bool:
        """Whether fields that it does not declare hold nodes, as an integration's codec may add some."""
        return self.kind is Kind.OPAQUE

    @functools.cached_property
    def required(self) -> set[str]:
        return {name for name, each in self.fields.items() if each.is_required}

    @functools.cached_property
    def forms(self) -> dict[str, Form]:
        return {name: each.form for name, each in self.fields.items() if each.form is not object}

    @functools.cached_property
    def types(self) -> dict[str, list[type]]:
        """For each of those fields, the types that fit whatever they hold."""
        choices = {name: form if type(form) is tuple else (form,) for name, form in self.forms.items()}
        return {name: [each for each in forms if type(each) is type] for name, forms in choices.items()}

    @functools.cached_property
    def facts(self) -> set[str]:
        return {name for name, each in self.fields.items() if each.role is Role.FACT}

    @functools.cached_property
    def imports(self) -> list[str]:
        return [name for name, each in self.fields.items() if each.role is Role.IMPORT]

    @functools.cached_property
    def ingredients(self) -> set[str]:
        """The fields that loading builds the object from."""
        return {name for name, role in self.content.items() if role is not Role.RESTATED}

    @functools.cached_property
    def content(self) -> dict[str, Role]:
        """The fields that hold nodes."""
        return {name: f.role for name, f in self.fields.items() if f.role not in (Role.FACT, Role.IMPORT)}


def _fact(form: Form) -> Field:
    return Field(Role.FACT, form)


def _optional(**fields: Field) -> dict[str, Field]:
    return {name: each._replace(is_required=False) for name, each in fields.items()}


_TEXT, _NUMBER, _FLAG, _SHAPE = _fact(str), _fact(int), _fact(bool), _fact([int])
_PART, _STEP, _RESTATED = Field(Role.PART), Field(Role.STEP), Field(Role.RESTATED)
_LIST, _NAMED, _ITEMS = Field(Role.PART, list), Field(Role.NAMED, dict), Field(Role.ENTRIES, list)

_CLASS = {"class": Field(Role.IMPORT, str)}
_STATE = _optional(attributes=_NAMED, state=_PART)
_ANY = _optional(state_dict=_RESTATED, tie=_NUMBER, type=_TEXT)
_OBJECT = _CLASS | _STATE | _optional(call=_LIST, new=_LIST)
_TENSOR = {"dtype": _TEXT} | _optional(parameter=_FLAG, requires_grad=_FLAG, device=_TEXT, **_CLASS) | _STATE
_ASSEMBLED = _TENSOR | {"shape": _SHAPE, "parts": Field(Role.PART, dict)}
_ELEMENTS = {"shape": _fact(list)} | _optional(**dict.fromkeys(ARRAY_FIELDS, _fact(object)))
"""`StoredArray` checks their values."""
_DTYPE = _fact((str, list, dict))
_SHELL = {"shell": _PART, "state_dict": _PART} | _optional(
    versions=_PART, params=Field(Role.RESTATED, [list])
)
_CUSTOM_SAVE = _CLASS | {"given": _TEXT}

TAGS: dict[str, Tag] = {}

UNKNOWN = Tag(Kind.OPAQUE, _ANY | _optional(**_CLASS, data=_PART))
"""For a tag of a later release, and for a codec that needs no more than `data`."""


_PLUGIN_TENSOR = Tag(Kind.TENSOR, _ANY | _ASSEMBLED)


def declaration(tag: str) -> Tag:
    """A plugin's own kind of tensor needs no entry here if its tag ends in `_tensor`."""
    return TAGS.get(tag) or (_PLUGIN_TENSOR if tag.endswith("_tensor") else UNKNOWN)


def _declare(
    names: str, kind: Kind, *fields: Mapping[str, Field], holds_state: bool = False, **more: Field
) -> None:
    declared = {name: each for group in (_ANY, *fields, more) for name, each in group.items()}
    if taken := TAGS.keys() & names.split():
        raise ValueError(f"{taken} are declared twice.")
    TAGS.update(dict.fromkeys(names.split(), Tag(kind, declared, holds_state)))


_declare("record", Kind.LINK, record=_TEXT)
_declare("ref", Kind.LINK, _optional(record=_TEXT, id=_NUMBER))
_declare("gap", Kind.GAP, path=_fact([str]), reason=_TEXT)
_declare("pickle", Kind.PICKLE, path=_fact([str]), data=_PART, outside=_LIST)

TAGS["packed"] = Tag(Kind.OPAQUE, {}, version=2)
"""It has no version 1, so that release 1.0 asks for an upgrade rather than take such a record for damaged."""

# Python.
_declare(
    "int float decimal complex fraction str range slice ellipsis pattern path posix_path windows_path "
    "date time datetime timedelta timezone zoneinfo logger",
    Kind.VALUE,
    value=_PART,
)
_declare("enum", Kind.VALUE, _CLASS, _optional(name=_TEXT, value=_PART))
_declare("hint", Kind.VALUE, _optional(name=_TEXT, either=_LIST, subscript=_LIST))
_declare("attachment", Kind.VALUE, name=_TEXT, file=_TEXT)
_declare("global", Kind.CODE, _CLASS)
_declare(
    "bytes bytearray array",
    Kind.ARRAY,
    _optional(base64=_TEXT, typecode=_TEXT, itemsize=_NUMBER, **_ELEMENTS),
)
_declare("list tuple", Kind.CONTAINER, items=_ITEMS)
_declare("dict", Kind.CONTAINER, pairs=Field(Role.ENTRIES, [[object, object]]))
_declare(
    "collection protocol.dict protocol.mapping",
    Kind.CONTAINER,
    _CLASS | _STATE,
    _optional(fields=_fact([str]), default_factory=_STEP, maxlen=_fact((int, NoneType))),
    base=_TEXT,
    items=Field(Role.ENTRIES),
)
_declare("object torch.scheduler torch.handle", Kind.OBJECT, _OBJECT)
_declare("method", Kind.OBJECT, {"self": _PART}, _optional(function=_PART, name=_TEXT))
_declare("partial", Kind.OBJECT, _optional(extra=_PART), attributes=_NAMED)
_declare("weakref", Kind.OBJECT, to=_PART)
_declare("shell torch.stateful_loader", Kind.OBJECT, _SHELL)
_declare(
    "random torch.generator numpy.bit_generator numpy.random_state", Kind.OBJECT, algorithm=_TEXT, state=_PART
)
_declare(
    "registered",
    Kind.OPAQUE,
    _optional(parameter=_FLAG, requires_grad=_FLAG),
    type=_TEXT,
    version=_NUMBER,
    data=_PART,
)

# The records of this library and of its users.
_declare("own", Kind.CUSTOM_SAVE, _CUSTOM_SAVE)
_declare("state", Kind.OBJECT, _CLASS, state_dict=_PART, holds_state=True)
_declare("pyhocon.tree", Kind.OPAQUE, config=_TEXT, holds_state=True)
_declare("config.tree", Kind.OPAQUE, _CLASS | _STATE, config=_TEXT)
_declare("config.file", Kind.OPAQUE, _CLASS | _STATE, main=_TEXT, includes=_PART, files=_fact([[str, str]]))

# NumPy.
_METADATA = _optional(dtype_metadata=_LIST)
_declare("numpy.array", Kind.ARRAY, _ELEMENTS, _METADATA, dtype=_DTYPE)
_declare(
    "numpy.objects",
    Kind.ARRAY,
    _optional(items=_ITEMS, attributes=_NAMED),
    _METADATA,
    dtype=_DTYPE,
    shape=_SHAPE,
    order=_TEXT,
)
_declare("numpy.derived", Kind.OBJECT, _CLASS | _STATE, array=_PART)
_declare(
    "numpy.scalar", Kind.VALUE, _optional(value=_PART, bytes=_TEXT, is_record=_FLAG), _METADATA, dtype=_DTYPE
)
_declare("numpy.dtype", Kind.VALUE, _METADATA, value=_DTYPE)
_declare("numpy.seed_sequence", Kind.VALUE, value=_PART)
_declare("numpy.generator", Kind.OBJECT, bits=_PART)

# PyTorch.
MODULE_MEMBERS = ("parameters", "buffers", "modules")
"""The fields of a module's node that hold what is registered with it."""
SHARED_SHARDS = "torch.shared_shards"
"""A `torch.sharded` whose chunks another has too, which release 1.0 would take for damage."""
SHARDED = ("torch.sharded", SHARED_SHARDS)
_declare(" ".join(("torch.tensor", "torch.subclass", *SHARDED)), Kind.TENSOR, _TENSOR, _ELEMENTS)
_declare("torch.meta torch.quantized", Kind.TENSOR, _ASSEMBLED)
_declare("torch.sparse", Kind.TENSOR, _ASSEMBLED, layout=_TEXT)
_declare("torch.wrapper", Kind.TENSOR, _ASSEMBLED, _CLASS, stride=_SHAPE, context=_PART)
_declare("torch.lazy", Kind.TENSOR, _TENSOR, of=_TEXT)
_declare("torch.nested", Kind.TENSOR, _TENSOR, layout=_TEXT, shape=_fact([[int]]), items=_ITEMS)
_declare("torch.member", Kind.MEMBER, of=_PART, name=_TEXT, dtype=_TEXT, shape=_SHAPE)
_declare("torch.constant torch.device torch.size", Kind.VALUE, value=_PART)
_declare("torch.averaging", Kind.VALUE, maker=_TEXT, arguments=Field(Role.PART, dict))
_declare(
    "torch.module transformers.module torchmetrics.metric lightning.module pytorch_lightning.module",
    Kind.MODULE,
    _CLASS | _STATE,
    _optional(parameters=_NAMED, buffers=_NAMED, modules=_NAMED, versions=_PART, parametrized=_fact([str])),
    holds_state=True,
)
_declare("torch.shell", Kind.MODULE, _SHELL, holds_state=True)
_declare(
    "torch.own",
    Kind.CUSTOM_SAVE,
    _CUSTOM_SAVE,
    _optional(tied=Field(Role.PART, dict)),
    members=Field(Role.RESTATED, dict),
    holds_state=True,
)
_declare(
    "torch.optimizer",
    Kind.OBJECT,
    _CLASS | _STATE,
    state_dict=_RESTATED,
    params=Field(Role.RESTATED, [list]),
    holds_state=True,
)
_declare("torch.loader", Kind.OBJECT, _CLASS, _optional(extra=Field(Role.PART, dict)), attributes=_NAMED)

# Integrations. Those that are not here have just `data`.
_declare("transformers.require_grads transformers.offloading_checkpoint diffusers.checkpoint", Kind.CODE)
_declare(
    "omegaconf.config",
    Kind.OBJECT,
    _optional(**_CLASS, attributes=_NAMED, parents=Field(Role.STEP, list), yaml=_TEXT),
    values=_STEP,
    state=Field(Role.PART, {"flags": [[list, str, object]], "types": [[list, str, object]]}),
)
_declare(
    "pyarrow.dataset",
    Kind.OPAQUE,
    rows=_NUMBER,
    columns=_fact([[str, str]]),
    schema=_PART,
    parts=_fact([str]),
)
_declare("dateutil.zone", Kind.VALUE, value=_PART)
_declare("gymnasium.object", Kind.OBJECT, type=_TEXT, attributes=_NAMED)
_declare("lightning.part pytorch_lightning.part", Kind.OBJECT, _CLASS | _STATE)
_declare(
    "lightning.trainer pytorch_lightning.trainer",
    Kind.OPAQUE,
    dict.fromkeys(
        ("arguments", "strategy", "module", "callbacks", "loggers", "plugins", "checkpoint", "logs"), _STEP
    ),
    holds_state=True,
)
_declare(
    "keras.layer",
    Kind.OPAQUE,
    _optional(custom=_PART, shell=_PART, members=Field(Role.RESTATED, list), optimizer=_fact(dict)),
    shapes=_fact([list]),
    state=_PART,
    holds_state=True,
)
_declare(
    "keras.optimizer",
    Kind.OPAQUE,
    dict.fromkeys(("config", "custom", "values"), _PART),
    shapes=_fact([list]),
    trains=_LIST,
    holds_state=True,
)
_declare("keras.member", Kind.MEMBER, _optional(dtype=_TEXT, shape=_SHAPE), of=_PART, position=_NUMBER)
