"""Whether a source is that of the running code, or was edited between its import and its first reading."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any

from recordable.provenance.source import Source


def with_bases(obj: Any) -> Sequence[Any]:
    return obj.__mro__ if isinstance(obj, type) else [obj]


def functions_of(obj: object) -> list[FunctionType]:
    """The functions that are written in a class, or a function itself, without their decorators."""
    if isinstance(obj, type):
        inside = (function for each in list(vars(obj).values()) for function in _unwrapped(each))
        return [each for each in inside if each.__code__.co_qualname.startswith(f"{obj.__qualname__}.")]
    return _unwrapped(obj)


def _unwrapped(member: Any) -> list[FunctionType]:
    """It goes by the type alone, since `isinstance` would wake a lazy proxy."""
    kind: Any = type(member)
    if issubclass(kind, property):
        return [each for name in ("fget", "fset") for each in _unwrapped(getattr(member, name))]
    if kind is functools.cached_property:
        return _unwrapped(vars(member)["func"])
    can_wrap = kind in (FunctionType, staticmethod, classmethod, type(functools.cache(len)))
    if can_wrap and (inner := getattr(member, "__wrapped__", member)) is not member:
        return _unwrapped(inner)
    return [member] if kind is FunctionType else []


def behaviour(code: CodeType) -> tuple[object, ...]:
    """Bytecode without its file and line numbers."""
    constants = (behaviour(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.co_code, code.co_names, code.co_varnames, *constants


def _compiles_plainly(module: ModuleType) -> bool:
    """An import hook, such as pytest's or jaxtyping's, runs other bytecode than the source gives."""
    return type(getattr(module, "__loader__", None)) is SourceFileLoader


def _defines(source: Source, function: FunctionType) -> bool:
    """Whether the source has this bytecode and these default arguments. A lambda has no definition to tell."""
    written = source.definitions.get(function.__code__.co_qualname)
    return _compiles_to(source, function.__code__) and (not written or _has_defaults(function, written))


@functools.lru_cache(maxsize=16384)
def _compiles_to(source: Source, code: CodeType) -> bool:
    """It is cached by the bytecode, since a function would keep all in its closure alive."""
    return behaviour(code) in map(behaviour, source.compiled.get(code.co_qualname, ()))


def edited_functions(source: Source, module: ModuleType, obj: object) -> list[str]:
    """Those of a class or function that are not as the source has them. It may be from before a reload."""
    functions = functions_of(obj) if _compiles_plainly(module) else ()
    return [each.__code__.co_qualname for each in functions if not _defines(source, each)]


def edited_names(source: Source, module: ModuleType) -> list[str]:
    """The module's functions, default arguments and constants that are not as the source has them."""
    if source.tree is None:
        return ["its syntax"]
    if not _compiles_plainly(module):
        return []
    return list(dict.fromkeys(_edited(source, source.tree.body, vars(module), module.__file__, "")))


def _edited(
    source: Source, body: Sequence[ast.stmt], live: Mapping[str, Any], file: str | None, prefix: str
) -> Iterator[str]:
    for name, value in list(live.items()):
        written = source.definitions.get(prefix + name, ())
        for function in _unwrapped(value):
            code = function.__code__
            is_from_here = code.co_filename == file and code.co_qualname == prefix + name
            if is_from_here and not _defines(source, function):
                yield prefix + name
        is_class = issubclass(type(value), type) and value.__qualname__ == prefix + name
        if is_class and (written or any(each.__code__.co_filename == file for each in functions_of(value))):
            inside = [statement for each in written for statement in each.body]
            yield from _edited(source, inside, vars(value), file, f"{prefix}{name}.")
    for statement in body:
        match statement:
            case ast.Assign([ast.Name(name)], node) | ast.AnnAssign(ast.Name(name), _, ast.expr() as node):
                if source.assignments[name] == 1 and name in live and _differs(node, live[name]):
                    yield prefix + name


def _has_defaults(function: FunctionType, written: Sequence[ast.AST]) -> bool:
    """Whether one of the definitions of its name has its default arguments, as far as those are literals."""
    live = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for each in written:
        if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef):
            nodes = [*each.args.defaults, *filter(None, each.args.kw_defaults)]
            if len(nodes) == len(live) and not any(map(_differs, nodes, live)):
                return True
    return False


def _differs(node: ast.expr, live: object) -> bool:
    """Only numbers, strings and tuples of those can tell. A list may have grown, and an enum wraps its values."""
    try:
        written = ast.literal_eval(node)
    except (ValueError, TypeError):
        return False
    return _is_constant(written) and _is_constant(live) and written != live


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return type(value) in (bool, int, float, str)
