"""Every golden checkpoint, and so every tag, has a plain form that needs none of the code that saved it."""

import json

import pytest

from recordable.api.open import read
from recordable.format.nodes import is_plain, stored_in
from recordable.format.records import Tagged, follow
from recordable.plain.steps import steps
from recordable.plain.tree import PlainTree
from recordable.settings import Options
from stores import locate
from tests.format import goldens
from tests.processes import run_code

CHILD = """
    import json, sys
    from pathlib import Path

    import numpy, torch

    import recordable

    FOREIGN = set(json.loads(sys.argv[1]))
    assert FOREIGN.isdisjoint(sys.modules)
    sys.modules.update(dict.fromkeys(FOREIGN))  # Importing one now fails, as if it were not installed.


    def refuse_pickles(event, arguments):
        assert event != "pickle.find_class", arguments


    def look_through(value, seen):
        if id(value) in seen:
            return
        seen[id(value)] = value
        types.add(f"{type(value).__module__}.{type(value).__name__}")
        if isinstance(value, dict):
            inside = [*value, *value.values()]
        elif isinstance(value, torch.Tensor):
            assert not value.requires_grad
            inside = [] if value.is_nested else vars(value).values()
        elif isinstance(value, numpy.ndarray):
            inside = value.ravel().tolist() if value.dtype.hasobject else []
        else:
            inside = value if type(value).__name__ in ("list", "tuple", "set", "frozenset", "deque") else []
        for each in inside:
            look_through(each, seen)


    sys.addaudithook(refuse_pickles)
    types = set()
    for place in map(Path, sys.argv[2:]):
        if place.is_file():
            values = [recordable.loads(place.read_bytes(), plain=True)]
        else:
            values = [recordable.load(place, plain=True, mmap=mmap) for mmap in (False, True)]
        look_through(values, {})
    plugins = [name for name in sys.modules if name.startswith(("recordable.integrations", "recordable.protocol"))]
    print(json.dumps([sorted(types), plugins]))
"""

PLAIN_TYPES = {
    "array": "array",
    "builtins": "NoneType bool bytearray bytes complex dict ellipsis float frozenset int list range set slice "
    "str tuple",
    "collections": "Counter OrderedDict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "re": "Pattern",
    "torch": "ScriptObject Size Tensor device dtype memory_format",
    "torch.nested._internal.nested_tensor": "NestedTensor",
    "torch.nn.parameter": "UninitializedParameter",
    "zoneinfo": "ZoneInfo",
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each step of a run counts by itself."""
    scratch = tmp_path_factory.mktemp("golden")
    tops = {name: goldens.folder_of(name, scratch) for name in goldens.STORED if name != "stream"}
    return {name: [file.parent for file in top.rglob("manifest-*.json")] for name, top in tops.items()}


def test_every_golden_checkpoint_loads_with_no_stored_package_and_no_pickle(folders):
    needed = {package for packages in goldens.NEEDS.values() for package in packages}
    foreign = sorted(needed - {"google", "google.protobuf"} | {"tests"})
    places = [goldens.STORED["stream"], *(folder for each in folders.values() for folder in each)]
    types, plugins = json.loads(run_code(CHILD, json.dumps(foreign), *places))
    assert plugins == []
    allowed = {f"{module}.{name}" for module, names in PLAIN_TYPES.items() for name in names.split()}
    assert {name for name in types if not name.startswith(("numpy.", "pathlib."))} <= allowed


@pytest.mark.parametrize("name", sorted(goldens.STORED.keys() - {"stream"}))
def test_a_path_leads_to_every_stored_array(name, folders):
    def unreachable(checkpoint):
        tree, stack, reached = PlainTree(checkpoint, Options()), [checkpoint.root], {}
        while stack:
            if not is_plain(node := follow(stack.pop())) and id(node) not in reached:
                reached[id(node)] = node
                stack += steps(node, tree).values()
        arrays = {each.array for each in reached.values() if isinstance(each, Tagged)}
        return [each for each in stored_in(checkpoint.root) if each.array and each.array not in arrays]

    for folder in folders[name]:
        assert read(locate(folder), unreachable) == []
