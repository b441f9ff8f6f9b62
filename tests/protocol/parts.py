"""Recordables as users write them."""

import json
import os
from pathlib import Path

import torch
from torch import nn

from recordable import (
    Recordable,
    RecordableMapping,
    RecordableTorchModule,
    full_classname,
    instance_full_classname,
    runtime_load_recordable_mapping,
    save_recordable_mapping,
)


def tree(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*"))


def same_weights(one, other):
    ours, theirs = one.state_dict(), other.state_dict()
    return list(ours) == list(theirs) and all(torch.equal(ours[name], theirs[name]) for name in ours)


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2, 3)).square().sum().backward()
        optimizer.step()


class Words(Recordable):
    """Follows the convention, and notes the folders that it was given."""

    def __init__(self, *words):
        self.words = list(words)

    def save(self, output_dir):
        folder = Path(output_dir) / instance_full_classname(self)
        os.makedirs(folder / "lists" / "empty")
        (folder / "lists" / "words.json").write_text(json.dumps(self.words))
        (folder / ".count").write_text(str(len(self.words)))
        self.saved_in = Path(output_dir)
        return True

    @classmethod
    def load(cls, restore_dir):
        folder = Path(restore_dir) / full_classname(cls)
        loaded = cls(*json.loads((folder / "lists" / "words.json").read_text()))
        loaded.loaded_from, loaded.saw = folder, tree(folder)
        return loaded


class Note:
    """Meets the protocol by its form alone, and writes straight into its directory."""

    def __init__(self, text):
        self.text = text

    def save(self, output_dir):
        (Path(output_dir) / "note.txt").write_text(self.text)

    @classmethod
    def load(cls, restore_dir):
        loaded = cls((Path(restore_dir) / "note.txt").read_text())
        loaded.saw = tree(restore_dir)
        return loaded


class Scripted(Recordable):
    """Saves by whatever function it is given."""

    def __init__(self, write):
        self.write = write

    def save(self, output_dir):
        return self.write(Path(output_dir))

    @classmethod
    def load(cls, restore_dir):
        return {
            name: path.read_text() for name in tree(restore_dir) if (path := restore_dir / name).is_file()
        }


class Encoder(RecordableTorchModule):
    """Leaves saving to the library."""

    def __init__(self, width=3):
        super().__init__()
        self.layer = nn.Linear(3, width)

    def forward(self, x):
        return self.layer(x)


class OwnNet(RecordableTorchModule):
    """Keeps its weights in a file of its own."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))

    def forward(self, x):
        return self.layers(x + torch.arange(len(x))[:, None])

    def save(self, output_dir):
        folder = Path(output_dir) / instance_full_classname(self)
        folder.mkdir()
        torch.save(self.state_dict(), folder / "weights.pt")
        return True

    @classmethod
    def load(cls, restore_dir):
        module = cls()
        module.load_state_dict(torch.load(Path(restore_dir) / full_classname(cls) / "weights.pt"))
        return module


class Branches(RecordableTorchModule):
    """Hands its children back to the library."""

    def __init__(self, left, right):
        super().__init__()
        self.left, self.right = left, right

    def forward(self, x):
        return self.left(x) * self.right(x)

    def save(self, output_dir):
        folder = Path(output_dir) / instance_full_classname(self)
        return save_recordable_mapping(output_dir=folder, records={"left": self.left, "right": self.right})

    @classmethod
    def load(cls, restore_dir):
        return cls(**runtime_load_recordable_mapping(Path(restore_dir) / full_classname(cls)))


class Labelled(Encoder):
    """Adds a file to what its base class saves."""

    def save(self, output_dir):
        super().save(output_dir)
        folder = Path(output_dir) / instance_full_classname(self)
        (folder / "label.txt").write_text(f"beside {len(os.listdir(folder))} files")
        return True

    @classmethod
    def load(cls, restore_dir):
        module = super().load(restore_dir)
        module.label = (Path(restore_dir) / full_classname(cls) / "label.txt").read_text()
        return module


class Session(RecordableMapping):
    """Takes attributes from its records."""

    def __init__(self, records):
        super().__init__(records)
        self.epoch, self.vocabulary = records["progress"]["epoch"], records["vocabulary"]
        self.noise = torch.rand(1)
