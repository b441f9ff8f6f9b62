"""A program that feeds forged checkpoints to the library: `python -m tests.checkpoint.fuzzer COUNT SEED`.

It runs apart from the tests so that its memory can be limited, and a crash reported.
"""

import collections
import copy
import dataclasses
import datetime
import decimal
import faulthandler
import fractions
import functools
import io
import json
import random
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch
from pyhocon import ConfigFactory
from torch import nn

import recordable
from recordable.format import safetensors
from tests.checkpoint.forging import Forgery
from tests.checkpoint.states import Part
from tests.codecs import subclasses

SPARE_MEMORY = 1 << 30
CPU_SECONDS = 5
ODD_VALUES = [
    *(None, True, 0, 1, -1, 2, 7, 0.5, 1e308, 10**9, 2**31, 2**40, 2**63 - 1, 2**63, -(2**63), 10**400),
    *("", "x", "..", "../x", "/", "\0", "\ud800", "9" * 5000, "1e999999999", "record.json"),
    *([], [[]], [0], [0, 0], [-1, -1], [2**40], [2**40, 0], [2**20] * 3, [1] * 100, ["x"], [None]),
    *({}, {"x": 1}, {"$": "x"}, {"$": []}, {"$": "ref", "id": 0}, {"$": "record", "record": "record.json"}),
]
Point = collections.namedtuple("Point", "x y")


def plain_values():
    loop = []
    loop.append(loop)
    return {
        "containers": [(1, 2), {3}, frozenset("a"), {0: 1}, Point(1, 2), collections.deque([1], 3), loop],
        "mappings": [collections.OrderedDict(a=1), collections.defaultdict(list), collections.Counter("ab")],
        "numbers": [float("nan"), 1j, 2**80, decimal.Decimal("1.5"), fractions.Fraction(1, 3), range(3)],
        "others": [b"x", bytearray(2000), Path("a"), datetime.datetime(2020, 1, 1), re.compile("a")],
        "code": [functools.partial(torch.add, alpha=2), Part, random.Random(0)],
    }


def arrays():
    base, weights = np.arange(12.0), torch.arange(12.0)
    return {
        "numpy": [base, base[::2], np.asfortranarray(np.eye(3)), np.array(["ab"]), np.float32(1)],
        "odd": [np.zeros(2, "i4,f8"), np.array([None, 1]), np.dtype("M8[s]"), np.random.default_rng(0)],
        "torch": [weights, weights[2:].view(2, 5), torch.ones(1).expand(4), torch.ones(2, 3).t()],
        "special": [torch.eye(2).to_sparse(), torch.ones(2, device="meta"), torch.Generator(), torch.int8],
    }


def training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(3, 2)).sum().backward()
    optimizer.step()
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2),
    }


def subclassed():
    return {kind: subclasses.job(kind, 2.0) for kind in subclasses.KINDS} | {
        "array": subclasses.Quantity([1], "m")
    }


def records():
    config = ConfigFactory.parse_string("a { b = [1, x] }")
    entries = {"dict": recordable.DictRecordable({"a": (1,)}), "none": recordable.NoneRecordable()}
    return recordable.RecordableMapping(
        entries | {"conf": recordable.HoconConfigRecordable(config), "tree": config, "part": Part(np.ones(2))}
    )


def slots(document):
    """Each container with each of its keys; of a long list, just the start."""
    keys = document if isinstance(document, dict) else range(min(len(document), 12))
    for key in keys:
        yield document, key
        if isinstance(document[key], dict | list):
            yield from slots(document[key])


def changed_json(document, generator):
    """A copy with a few changes, and what they were."""
    document, changes = copy.deepcopy(document), []
    for _ in range(generator.choice([1, 1, 1, 2, 4])):
        if not (everywhere := list(slots(document))):
            break
        (holder, key), kind = generator.choice(everywhere), generator.random()
        alike = [other[name] for other, name in everywhere if name == key or kind > 0.9]
        if kind < 0.1:
            changes.append(f"{key!r} removed")
            del holder[key]
        elif kind < 0.15 and isinstance(holder, dict):
            holder[(name := str(generator.choice([*ODD_VALUES, "$", "$id", "$in"])))] = holder.pop(key)
            changes.append(f"{key!r} renamed {name[:40]!r}")
        else:
            holder[key] = copy.deepcopy(generator.choice(ODD_VALUES if kind < 0.75 else alike))
            changes.append(f"{key!r} of {holder.get('$') if isinstance(holder, dict) else 'a list'!a:.20}")
            changes[-1] += f" = {holder[key]!a:.80}"
    return document, "; ".join(changes)


def changed_bytes(data, generator):
    data, at = bytearray(data), generator.randrange(len(data) or 1)
    new = generator.choice([b"", b"\xff" * 8, bytes(8), b"[" * 5000, generator.randbytes(4)])
    data[at : at + generator.choice([1, len(new), len(new), len(data)])] = new
    return bytes(data), f"{new[:8]} at byte {at}"


def changed_header(data, generator):
    end = 8 + int.from_bytes(data[:8], "little")
    document, change = changed_json(json.loads(data[8:end]), generator)
    header = json.dumps(document).encode().ljust(end - 8)
    return len(header).to_bytes(8, "little") + header + data[end:], change


def forge(sound, generator):
    kind = generator.random()
    if kind < 0.15:
        manifest, change = changed_json(sound.manifest, generator)
        return sound.with_manifest(manifest), f"manifest: {change}"
    if kind < 0.17:
        manifest, change = changed_bytes(json.dumps(sound.manifest).encode(), generator)
        return sound.with_manifest(manifest), f"manifest: {change}"
    path = generator.choice(list(sound.files))
    if kind < 0.3 or not path.endswith((".safetensors", ".json", ".conf")):
        data, change = changed_bytes(sound.files[path], generator)
    elif path.endswith(".safetensors") and kind < 0.5:
        data, change = changed_header(sound.files[path], generator)
    else:
        path = generator.choice([path for path in sound.files if path.endswith((".json", ".conf"))])
        data, change = changed_json(json.loads(sound.files[path]), generator)
    return sound.with_file(path, data), f"{path}: {change}"


def read_headers(forgery):
    for data in (data for path, data in forgery.files.items() if path.endswith(".safetensors")):
        try:
            safetensors.read_header(lambda count, data=data: data[:count], len(data))
        except ValueError as error:  # What it promises; its callers name the file.
            raise recordable.CorruptError from error


def calls(forgery, make, folder, generator):
    stream = forgery.stream()
    yield "loads", lambda: recordable.loads(stream)
    yield "header", lambda: read_headers(forgery)
    if generator.random() < 0.1:
        yield "loads", lambda: recordable.loads(io.BytesIO(changed_bytes(stream, generator)[0]))
    if generator.random() < 0.4:
        forgery.write(folder)
        key = generator.choice(list(target := make()))
        yield "restore", lambda: recordable.restore(target, folder, strict=generator.random() < 0.5)
        yield "load", lambda: recordable.load(folder, at=key, mmap=True)
        yield "inspect", lambda: (recordable.inspect(folder), recordable.verify(folder))


class TooSlow(BaseException):
    pass


def too_slow(*_):
    raise TooSlow


@dataclasses.dataclass
class Tally:
    accepted: int = 0
    refused: int = 0
    escaped: dict = dataclasses.field(default_factory=dict)
    """An example for each place from which something else than our own error came."""

    def run(self, call, description):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            call()
            self.accepted += 1
        except (Exception, TooSlow) as error:
            # torch's way of saying MemoryError is a RuntimeError, which would pass for a refusal.
            if isinstance(error, recordable.RecordableError) and "can't allocate memory" not in str(error):
                self.refused += 1
                return
            frames = traceback.extract_tb(error.__traceback__)
            frame = [each for each in frames if "/recordable/" in each.filename or each is frames[0]][-1]
            place = f"{type(error).__name__} from {frame.filename}:{frame.lineno}"
            self.escaped.setdefault(place, f"{description}: {error!a:.200}")
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


def main(count, seed):
    warnings.simplefilter("ignore")
    faulthandler.enable()
    signal.signal(signal.SIGPROF, too_slow)
    makers = [plain_values, arrays, training, subclassed, records]
    sound = {make: Forgery.of(make(), metadata={"a": [float("inf")]}) for make in makers}
    for forgery in sound.values():
        recordable.loads(forgery.stream())
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    tally = Tally()
    with tempfile.TemporaryDirectory() as scratch:
        for case in range(seed, seed + count):
            generator = random.Random(case)
            make = generator.choice(makers)
            forgery, change = forge(sound[make], generator)
            print(f"case {case}, {make.__name__}, {change}", file=sys.stderr)  # In case this process dies.
            for name, call in calls(forgery, make, Path(scratch, make.__name__), generator):
                tally.run(call, f"{name} in case {case}, {change}")
    print(json.dumps(dataclasses.asdict(tally), indent=1))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
