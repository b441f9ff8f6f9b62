"""One text of Python source, and what it defines and imports."""

from __future__ import annotations

import ast
import functools
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import TypeAlias

from recordable.trust.origins import is_main_guard

Definition: TypeAlias = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True, eq=False)
class Source:
    """Each view of it is worked out once, when it is first needed."""

    text: bytes

    @functools.cached_property
    def tree(self) -> ast.Module | None:
        """None for a file that is in the middle of an edit."""
        try:
            with warnings.catch_warnings(action="ignore"):  # Importing it has given them.
                return ast.parse(self.text)
        except (SyntaxError, ValueError):
            return None

    @functools.cached_property
    def definitions(self) -> Mapping[str, Sequence[Definition]]:
        """The classes and functions by qualified name. An `if` may offer several for one."""
        found = defaultdict(list)
        for name, node in _definitions(self.tree, "") if self.tree else ():
            found[name].append(node)
        return dict(found)

    @functools.cached_property
    def compiled(self) -> Mapping[str, Sequence[CodeType]]:
        """The bytecode that importing it would give, by qualified name."""
        try:
            with warnings.catch_warnings(action="ignore"):
                waiting = [compile(self.text, "", "exec", dont_inherit=True)]
        except (SyntaxError, ValueError):
            return {}
        found = defaultdict(list)
        for code in waiting:
            found[code.co_qualname].append(code)
            waiting += [each for each in code.co_consts if isinstance(each, CodeType)]
        return dict(found)

    @functools.cached_property
    def has_main_guard(self) -> bool:
        return self.tree is not None and any(map(is_main_guard, self.tree.body))

    @functools.cached_property
    def importable(self) -> Sequence[ast.AST]:
        """The nodes that can run once it is imported: those outside its main guard and `if TYPE_CHECKING`."""
        nodes: list[ast.AST] = [self.tree] if self.tree else []
        for node in nodes:
            if isinstance(node, ast.If) and (is_main_guard(node) or _is_for_type_checkers(node)):
                nodes += node.orelse
            else:
                nodes += ast.iter_child_nodes(node)
        return nodes

    @functools.cached_property
    def assignments(self) -> Counter[str]:
        """How often each name is assigned anywhere, as a variable or as an attribute."""
        return Counter(
            node.id if isinstance(node, ast.Name) else node.attr
            for node in (ast.walk(self.tree) if self.tree else ())
            if isinstance(node, ast.Name | ast.Attribute) and not isinstance(node.ctx, ast.Load)
        )


def _is_for_type_checkers(node: ast.If) -> bool:
    return ast.unparse(node.test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING")


def _definitions(node: ast.AST, prefix: str) -> Iterator[tuple[str, Definition]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Definition):
            yield (name := prefix + child.name), child
            yield from _definitions(
                child, f"{name}." if isinstance(child, ast.ClassDef) else f"{name}.<locals>."
            )
        elif not isinstance(child, ast.expr):
            yield from _definitions(child, prefix)
