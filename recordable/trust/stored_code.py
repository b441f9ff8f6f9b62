"""Run the source that a checkpoint holds, apart from the program's modules and from any other version of it.

Each version becomes a package of its own, in a temporary folder on `sys.path`. So tracebacks and `inspect` find its
files, and the worker processes of a `DataLoader` can import it.
"""

from __future__ import annotations

import ast
import functools
import importlib
import sys
import threading
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from recordable.checkpoint.files import Files
from recordable.checkpoint.folders import lasting_folder
from recordable.format import layout
from recordable.format.manifest import Code, checksum
from recordable.names import STORED_PACKAGE, is_within, package_of

_INIT = f"import {__name__}\n\n{__name__}.redirect_imports()\n"
_lock = threading.Lock()
_folder = functools.cache(lasting_folder)


class StoredCode:
    """The code in one checkpoint. None of it is read or run before `package` is."""

    def __init__(self, files: Files, code: Code) -> None:
        self._files, self._code = files, code
        prefix = f"{layout.CODE}/"
        self._paths = {path.removeprefix(prefix): path for path in files.listing if path.startswith(prefix)}

    def has(self, name: str) -> bool:
        """Whether the class or function of a stored name is in there."""
        is_left_out = any(is_within(name, each) for each in self._code.without)
        return not is_left_out and _is_among(name, self._paths)

    @functools.cached_property
    def package(self) -> str:
        """The name of the package that its modules are in. The same code has the same one in every checkpoint."""
        read = self._files.read_whole(self._paths.values())
        files = {path: bytes(read[stored]) for path, stored in sorted(self._paths.items())}
        sources = (f"{path} {checksum([files[path]])}\n" for path in files if path.endswith(".py"))
        name = STORED_PACKAGE + checksum(map(str.encode, sources))
        with _lock:
            if str(_folder()) not in sys.path:
                sys.path.append(str(_folder()))
            if name not in sys.modules:
                for path, content in {**files, "__init__.py": _INIT.encode()}.items():
                    (file := _folder() / name / path).parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(content)
                importlib.invalidate_caches()
                importlib.import_module(name)
        return name


@functools.cache
def files_of(package: str) -> Mapping[str, bytes]:
    """The files that a package was made of."""
    root = Path(sys.modules[package].__path__[0])
    found = {each.relative_to(root).as_posix(): each for each in sorted(root.rglob("*.*")) if each.is_file()}
    return {
        path: file.read_bytes()
        for path, file in found.items()
        if path != "__init__.py" and file.suffix != ".pyc"
    }


def _is_among(name: str, paths: Mapping[str, object]) -> bool:
    """Whether a dotted name leads into one of the modules or regular packages at these paths."""
    parts = name.split(".")
    stems = ("/".join(parts[:depth]) for depth in range(1, len(parts) + 1))
    return any(f"{stem}.py" in paths or f"{stem}/__init__.py" in paths for stem in stems)


def redirected(name: Any, package: str) -> Any:
    """What a stored module means when it imports a name. A namespace package may be shared with a library."""
    paths, folder = files_of(package), f"{str(name).replace('.', '/')}/"
    is_stored = _is_among(str(name), paths) or any(path.startswith(folder) for path in paths)
    return f"{package}.{name}" if is_stored else name


def names_imported_by(node: ast.AST) -> list[ast.expr]:
    """If this is a call of `importlib.import_module`: the module's name, and the package that it is relative to."""
    match node:
        case ast.Call(ast.Name(called) | ast.Attribute(_, called)) if called.endswith("import_module"):
            named = [each.value for key in ("name", "package") for each in node.keywords if each.arg == key]
            return [each for each in (*node.args[:2], *named) if not isinstance(each, ast.Starred)]
    return []


class _Redirect(ast.NodeTransformer):
    """Points a stored module's imports at the other stored modules.

    The statements themselves change, since `torch.compile` would pass over a module's own `__import__`.
    """

    def __init__(self, package: str) -> None:
        self._package = package

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if not node.level:
            node.module = redirected(node.module, self._package)
        return node

    def visit_Import(self, node: ast.Import) -> ast.AST:
        aliases = []
        for each in node.names:
            name, top = redirected(each.name, self._package), package_of(each.name)
            if name == each.name or each.asname:
                aliases.append(ast.alias(name, each.asname))
            else:  # `import a.b` runs b, and binds a.
                aliases += [ast.alias(name, top), ast.alias(f"{self._package}.{top}", top)]
        node.names = aliases
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        calls = {name: self._redirecting(name) for name in names_imported_by(node)}
        node.args = [calls.get(each, each) for each in node.args]
        for each in node.keywords:
            each.value = calls.get(each.value, each.value)
        return node

    def _redirecting(self, name: ast.expr) -> ast.expr:
        function = ast.parse(f"__import__({__name__!r}, fromlist=['_']).redirected", mode="eval").body
        for each in ast.walk(function):
            ast.copy_location(each, name)
        return ast.Call(function, [name, ast.Constant(self._package)], [])


class _Loader(SourceFileLoader):
    def source_to_code(self, data: Any, path: Any, **_: Any) -> CodeType:  # type: ignore[override]
        tree = _Redirect(package_of(self.name)).visit(ast.parse(data, path))
        return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if path and name.startswith(STORED_PACKAGE) else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def redirect_imports() -> None:
    """Each such package calls this when it is imported, in whichever process."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
