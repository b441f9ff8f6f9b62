"""Which device a restore gives the tensors that it has to make.

The saved device says little: with several ranks it is rank 0's, on all of them. So a new tensor goes where its live
counterpart is. With none it follows its neighbours, and failing those it goes to a device that the target uses.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence

from recordable.engine.context import LoadContext
from recordable.engine.live import is_array, reachable
from recordable.engine.plan import Build, Operation, Replace, Update, values_in
from recordable.engine.registry import codec_for
from recordable.format.nodes import has_field, has_tag, is_tensor
from recordable.format.records import Node, Tagged, follow
from recordable.format.scan import scan
from recordable.paths import TreePath
from recordable.settings import Device

_ALWAYS_THERE = ("cpu", "meta")


def device_of(live: object) -> str | None:
    return codec_for(type(live)).device_of(live)


class Moves:
    """Where the tensors of each device have gone, in each part of a tree."""

    def __init__(self) -> None:
        self._below: dict[tuple[str, TreePath], str] = {}
        self.all: set[tuple[str, str]] = set()

    def note(self, old: str, new: str, path: TreePath) -> None:
        """That a model has left the CPU says nothing of the data in other entries, so that stays there."""
        self.all.add((old, new))
        for depth in reversed(range(old == "cpu", len(path) + 1)):
            # A placeholder, or a copy that is kept on the CPU, says less of the rest than an accelerator does.
            if (known := self._below.get((old, path[:depth]))) and (known != "cpu" or "cpu" in (old, new)):
                break
            self._below[old, path[:depth]] = new

    def near(self, old: str, path: TreePath) -> str | None:
        """Return where the nearest tensor of that device has gone."""
        found = (self._below.get((old, path[:depth])) for depth in reversed(range(len(path) + 1)))
        return next(filter(None, found), None)


class Placement:
    """It works nothing out until it is asked, since most restores make no tensor."""

    def __init__(
        self,
        target: object,
        context: LoadContext,
        operations: Sequence[Operation] = (),
        built: Container[int] = (),
    ) -> None:
        """`operations` are those of the plan, and `built` has the ids of the nodes that need no building."""
        self._target, self._operations, self._built = target, operations, built
        self._context, self._chosen = context, context.options.device
        self._notes: list[tuple[object, Node, TreePath]] = []
        self._counterparts: dict[int, str] = {}
        self._moves = Moves()
        self._tensor_moves: set[tuple[str, str]] = set()
        self._paths: dict[int, TreePath] = {}
        self._operations_seen = 0

    def note(self, live: object, node: Node, path: TreePath) -> None:
        """Note that a live value stands where the stored one stood."""
        self._notes.append((live, node, path))

    def note_now(self, live: object, node: Node, path: TreePath) -> None:
        """The same without holding on to the value, which may be a copy that a `state_dict` has made."""
        if (saved := _saved_device(node)) and (device := device_of(live)):
            self._counterparts.setdefault(id(node), device)
            self._moves.note(saved, device, path)
            if is_array(live) and "cpu" not in (saved, device):
                self._tensor_moves.add((saved, device))

    def counterpart(self, node: Tagged) -> str | None:
        """Return the device of the live value that stands in a node's place."""
        self._read_notes()
        return self._counterparts.get(id(node))

    def followed(self, saved: str, node: Tagged) -> str | None:
        """Return the device of a new value's counterpart, or else of its nearest neighbour from the same device."""
        if saved == "meta":
            return saved
        if counterpart := self.counterpart(node):
            return counterpart
        if self._moves.all <= {("cpu", "cpu")}:  # Then its path could make no difference.
            return None
        return self._moves.near(saved, self._path_of(node))

    def in_use(self, device: str) -> Device:
        """Return the device itself if the target uses it, else one to take its place."""
        if device in _ALWAYS_THERE or device in self._accelerators:
            return device
        if self._chosen is not None:
            return self._chosen
        if not self._devices:
            message = f"The target holds no tensor, so what was saved on {device} is on the CPU."
            self._context.warn_once(
                "device", f"{message} Name a device with `recordable.options(device=...)`."
            )
        return next(iter(self._accelerators), "cpu")

    def tensor_moves(self) -> set[tuple[str, str]]:
        """Return each accelerator that tensors were on with the one that they are on. Rank 0's says nothing."""
        self._read_notes()
        return set() if self._context.has_other_ranks else self._tensor_moves

    def uses_only_others(self, device: str) -> bool:
        return bool(self._accelerators) and device not in self._accelerators

    @functools.cached_property
    def _devices(self) -> dict[str, None]:
        """Those of tensors come first: a value that names a device may be an unused default."""
        held = sorted(reachable(self._target, enters_state=True), key=is_array, reverse=True)
        return dict.fromkeys(filter(None, map(device_of, held)))

    @functools.cached_property
    def _accelerators(self) -> list[str]:
        return [device for device in self._devices if device not in _ALWAYS_THERE]

    def _read_notes(self) -> None:
        notes, self._notes = self._notes, []
        named = [each for note in notes for each in _device_attributes(*note)]
        for note in sorted([*notes, *named], key=lambda note: not is_array(note[0])):
            self.note_now(*note)

    def _path_of(self, node: Tagged) -> TreePath:
        """Return the place of the new value that the node is part of."""
        operations, self._operations_seen = self._operations[self._operations_seen :], len(self._operations)
        for update in (each for each in operations if isinstance(each, Update)):
            for value in (each for each in values_in([update]) if isinstance(each, Build)):
                path = value.path if isinstance(value, Replace) else update.path
                for key in scan([value.node], self._built).nodes:
                    self._paths.setdefault(key, path)
        return self._paths.get(id(node), ())


def _saved_device(node: Node) -> str | None:
    if has_tag(node, "torch.device"):
        return str(node["value"])
    if is_tensor(node) and (node.array or "device" in node):
        return str(node.get("device", "cpu"))
    return None


def _device_attributes(live: object, node: Node, path: TreePath) -> list[tuple[object, Node, TreePath]]:
    """An object's note of its device may be all that tells, as for a metric whose lists are still empty."""
    saved = node["attributes"] if has_field(node, "attributes") else {}
    own = getattr(live, "__dict__", {}) if saved else {}
    return [
        (own[name], follow(each), (*path, name))
        for name, each in saved.items()
        if name in own and has_tag(each, "torch.device")
    ]
