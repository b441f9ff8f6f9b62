"""The dotted names under which classes and functions are stored."""

from __future__ import annotations

import functools
import re
import sys
from pathlib import Path
from typing import Any

MAIN = ("__main__", "__mp_main__")
STORED_PACKAGE = "recordable_code_"
"""With a digest after it, the package that the code from a checkpoint runs in. It is no part of a stored name."""


def script_name() -> str:
    """What another program would import the running script as. A notebook has no such name."""
    main = sys.modules.get("__main__")
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    return _name_of_script(getattr(main, "__file__", None) or "")


@functools.lru_cache(maxsize=1)
def _name_of_script(path: str) -> str:
    file = Path(path)
    return file.stem if file.suffix == ".py" and re.fullmatch(r"[\w-]+", file.stem) else "__main__"


def module_name(obj: Any) -> str:
    module = getattr(obj, "__module__", None)
    if module is None and hasattr(obj, "__objclass__"):  # A method of a class written in C.
        module = obj.__objclass__.__module__
    if module is None and type(obj).__name__ == "ufunc":  # Only NumPy's have one, from release 2.2 on.
        for home in ("numpy", "scipy.special"):
            if getattr(sys.modules.get(home), obj.__name__, None) is obj:
                return home
    if module == "pathlib._local":  # Only Python 3.13 has its classes there.
        return "pathlib"
    return script_name() if module in MAIN else without_stored_package(str(module))


def without_stored_package(module: str) -> str:
    return module.partition(".")[2] if module.startswith(STORED_PACKAGE) else module


def stored_package_of(obj: object) -> str | None:
    """The package of a class or function whose code came from a checkpoint."""
    package = package_of(str(getattr(obj, "__module__", "")))
    return package if package.startswith(STORED_PACKAGE) else None


def full_classname(cls: type) -> str:
    """Give the dotted name of a class, which is also the name of the folder that an instance is stored in.

    Args:
        cls: Any class. One of the running script is named after that script's file, not `__main__`.

    Returns:
        "package.module.Class".

    Example:
        >>> recordable.full_classname(torch.nn.Linear)
        'torch.nn.modules.linear.Linear'
    """
    return f"{module_name(cls)}.{cls.__qualname__}"


def instance_full_classname(obj: object) -> str:
    """Give the `full_classname` of an object's class.

    Args:
        obj: Any object.

    Returns:
        "package.module.Class".

    Example:
        >>> recordable.instance_full_classname({})
        'builtins.dict'
    """
    return full_classname(type(obj))


def importable_name(obj: Any) -> str | None:
    """The name that leads back to this very class or function, if there is one."""
    name = module_name(obj)
    module = sys.modules.get("__main__" if name == script_name() else name)
    # Functions written in C, such as `torch.relu`, are often found under their short name alone.
    for qualname in filter(None, (getattr(obj, "__qualname__", None), getattr(obj, "__name__", None))):
        for found in (module, sys.modules.get(getattr(obj, "__module__", ""))):
            for part in qualname.split("."):
                found = getattr(found, part, None)
            if found is obj:
                return f"{name}.{qualname}"
    return None


def is_findable(obj: Any) -> bool:
    """Whether a stored class's name leads to a class again. A notebook may have defined that one anew."""
    if not isinstance(obj, type) or importable_name(obj):
        return True
    found = sys.modules.get(obj.__module__)
    for part in obj.__qualname__.split("."):
        found = getattr(found, part, None)
    return isinstance(found, type)


def inherits(cls: type, package: str, name: str) -> bool:
    """Whether it is a package's class of this name, or a subclass. This imports nothing, which can be slow."""
    return any(base.__name__ == name and package_of(base.__module__) == package for base in cls.__mro__)


def is_within(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith(f"{prefix}.")


def package_of(name: str) -> str:
    return name.partition(".")[0]
