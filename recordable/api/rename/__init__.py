"""Apply `rename` to the stored tree, so that the match and the accounting see only the live paths.

The tree is opened along the paths that the rules name, parts are moved, and it is closed again in the shape
of the target. The nodes stay the same objects, so whatever refers to a moved weight follows it.
"""

from __future__ import annotations

from recordable.api.rename.closing import Closer
from recordable.api.rename.parts import Opener, Part, key_among
from recordable.engine.codec import Matcher
from recordable.errors import MismatchError, NotFoundError
from recordable.format.nodes import is_plain
from recordable.format.records import Node, Record
from recordable.paths import Rule, TreePath, show

_ROOT = ""
"""The root's key in a holder that is made for it, so that it can be moved like any other part."""


def renamed(root: Node, record: Record, target: object, rules: list[Rule], matcher: Matcher) -> Node:
    """Return the new root. New nodes belong to `record`."""
    matcher.supply(target, deeply=True)
    opener, top = Opener(matcher), Part(root)
    moves, holder = _moves(rules, top, opener), Part(children={_ROOT: top})
    # The longest rule wins, and all apply at once, so that two names can be swapped.
    moved = [(moves[path], _detach(holder, (_ROOT, *path))) for path in sorted(moves, key=len, reverse=True)]
    for path, part in sorted(moved, key=lambda each: len(each[0])):
        _attach(part, holder, (_ROOT, *path), opener)
    return Closer(record, opener, matcher).close(opener.open(holder)[_ROOT], target, (), is_in_module=False)


def _moves(rules: list[Rule], top: Part, opener: Opener) -> dict[TreePath, TreePath]:
    """Return the live path of each stored one that a rule names. Of two rules, that with fewer stars wins."""
    moves: dict[TreePath, TreePath] = {}
    for rule in sorted(rules, key=lambda each: each.stars):
        if not (found := rule.source.find(top, opener.open)):
            raise NotFoundError(
                f"rename={{{rule}}} matches nothing in the checkpoint.",
                path=str(rule.source),
                remedy="Its keys are stored paths, counted from `at`. `recordable show` prints them.",
            )
        moves = {path: rule.apply(path) for path in found} | moves
    return moves


def _detach(holder: Part, path: TreePath) -> Part:
    children, holder.has_lost_parts = holder.children or {}, True
    return _detach(children[path[0]], path[1:]) if path[1:] else children.pop(path[0])


def _attach(part: Part, holder: Part, path: TreePath, opener: Opener, depth: int = 0) -> None:
    """Put a part at a path, whose first `depth` steps have led to `holder`."""
    children = opener.open(holder)
    if holder.children is None and not holder.is_new:
        raise _collision(path[1:depth])
    holder.children, key = children, key_among(children, path[depth])
    if depth + 1 < len(path):
        _attach(part, children.setdefault(key, Part()), path, opener, depth + 1)
        return
    other, children[key] = children.get(key), part
    if other is None or other.is_husk:
        return
    if not (opener.open(other) and opener.open(part)):
        raise _collision(path[1:])
    # Two holders become one, unless what they hold collides. Any two modules have settings such as `training`.
    for name, child in opener.open(other).items():
        if not (child.field == "attributes" and is_plain(child.node) and name in opener.open(part)):
            _attach(child, part, (*path, name), opener, depth + 1)


def _collision(path: TreePath) -> MismatchError:
    return MismatchError(
        f"`rename` puts two stored values at {show(path)}.",
        path=show(path),
        remedy="Give the other one a rule too, which may lead to a name that the target lacks.",
    )
