"""A user's classes and functions. The golden checkpoints name them, so they can never move or be renamed."""

import collections
import dataclasses
import enum
import json
from pathlib import Path

import torch
from torch import nn

import recordable

Point = collections.namedtuple("Point", ["x", "y"])


class Colour(enum.Flag):
    RED = 1
    BLUE = 2


@dataclasses.dataclass
class Settings:
    name: str
    rate: float

    def describe(self):
        return f"{self.name} at {self.rate}"

    @classmethod
    def default(cls):
        return cls("default", 0.5)


class Tagged(list):
    pass


class Metres(float):
    pass


class Refusal(Exception):
    pass


class Pair:
    def __init__(self, left, right):
        self.left, self.right = left, right

    def __getstate__(self):
        return [self.left, self.right]

    def __setstate__(self, state):
        self.left, self.right = state


def double(value):
    return 2 * value


class Counter:
    def __init__(self, count=0):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class SealedCounter(Counter):
    def __getstate__(self):
        raise TypeError("it is sealed")


class Opaque:
    """Only pickle can rebuild it, and does so by names alone, in any version of Python."""

    def __init__(self, label, tensor):
        self.label, self.tensor = label, tensor

    def __reduce__(self):
        return make_opaque, (self.label, self.tensor)


def make_opaque(label, tensor):
    return Opaque(label, tensor)


class Celsius:
    def __init__(self, degrees):
        self.degrees = degrees


recordable.register(Celsius, lambda each: [each.degrees], lambda data, _: Celsius(*data), version=3)


class Vocabulary(recordable.Recordable):
    """Follows the convention, and has a record and an empty folder inside its own."""

    def __init__(self, words, counts):
        self.words, self.counts = words, counts

    def save(self, output_dir):
        folder = Path(output_dir, recordable.instance_full_classname(self))
        (folder / "cache").mkdir(parents=True)
        (folder / "words.txt").write_bytes(" ".join(self.words).encode())
        return recordable.DictRecordable(self.counts).save(folder / "counts")

    @classmethod
    def load(cls, restore_dir):
        folder = Path(restore_dir, recordable.full_classname(cls))
        assert (folder / "cache").is_dir()
        counts = recordable.DictRecordable.load(folder / "counts")
        return cls((folder / "words.txt").read_text().split(), dict(counts))


class Note:
    """Meets the protocol by its form, and writes straight into the folder that it is given."""

    def __init__(self, text):
        self.text = text

    def save(self, output_dir):
        Path(output_dir, "note.txt").write_text(self.text)
        return True

    @classmethod
    def load(cls, restore_dir):
        return cls(Path(restore_dir, "note.txt").read_text())


class Bundle(recordable.Recordable):
    """Saves its entries in two calls, each of which writes its own copy of the parameters that they share."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def save(self, output_dir):
        recordable.save_recordable_mapping(output_dir, {"model": self.model})
        recordable.save(self.optimizer, Path(output_dir, "optimizer"))
        return True

    @classmethod
    def load(cls, restore_dir):
        model = recordable.runtime_load_recordable_mapping(restore_dir, ["model"])["model"]
        return cls(model, recordable.load(Path(restore_dir, "optimizer")))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4, 3)
        self.norm = nn.BatchNorm1d(3)
        self.head = nn.Linear(3, 4)
        self.head.weight = self.embedding.weight
        self.scale = 0.5

    def forward(self, tokens):
        return self.head(self.norm(self.embedding(tokens))) * self.scale


class Gate(recordable.RecordableTorchModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))

    def forward(self, inputs):
        return inputs * self.weight


class SelfSavingGate(Gate):
    def save(self, output_dir):
        Path(output_dir, "weight.json").write_text(json.dumps(self.weight.tolist()))
        return True

    @classmethod
    def load(cls, restore_dir):
        gate = cls()
        gate.weight.data = torch.tensor(json.loads(Path(restore_dir, "weight.json").read_text()))
        return gate


class SealedLinear(nn.Linear):
    def __getstate__(self):
        raise TypeError("it is sealed")


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Marked(torch.Tensor):
    pass


def add_one(module, inputs, output):
    return output + 1
