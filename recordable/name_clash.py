"""`stores` is installed beside this package, and its name is plain enough for a project to have one too."""

from importlib.machinery import PathFinder
from importlib.util import find_spec

_MODULES = ("stores.location", "stores.where")


def refuse_another_stores() -> None:
    """Fail early and clearly, without running the other module."""
    spec = find_spec("stores")
    if spec is None:
        return
    folders = list(spec.submodule_search_locations or [])
    if not all(PathFinder.find_spec(module, folders) for module in _MODULES):
        raise ImportError(
            f"recordable installs a top-level package named `stores`, but {spec.origin or folders[0]} hides it. "
            "Rename that, or move it inside your own package.",
            name="stores",
        )
