"""Save cases here, bring them all back in one new process, and compare what they compute, bit for bit."""

import hashlib
import importlib
import json
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from urllib.parse import urlparse

import numpy as np
import torch

import recordable
from tests import processes, servers

FORMS = ("entry", "attribute", "root")


@dataclass(frozen=True)
class Case:
    make: Callable
    """Builds the object as a program would at its start."""
    use: Callable
    """Computes something from it. This may change it."""
    edit: Callable = lambda obj: None
    """What happens to it before it is saved."""
    forms: tuple = ("entry",)


class Holder(torch.nn.Module):
    def __init__(self, held):
        super().__init__()
        self.held = held


def wrapped(obj, form):
    return {"entry": {"held": obj}, "attribute": Holder(obj), "root": obj}[form]


def unwrapped(obj, form):
    return obj if form == "root" else obj["held"] if form == "entry" else obj.held


def digest(value):
    """JSON that is equal only for equal values."""
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        assert not value.isnan().any(), "a NaN would hide differences"
        data = value.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return f"{value.dtype} {list(value.shape)} {hashlib.sha1(data).hexdigest()}"
    if isinstance(value, Mapping):
        return {str(key): digest(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [digest(each) for each in value]
    assert isinstance(value, str | int | float | None), type(value)
    return value


def outcome(case, obj):
    torch.manual_seed(7)
    return digest(case.use(obj))


def replay(module, folder, clouds=()):
    """Outcomes by (case, form or URL scheme): the original's, then those after `load` and after `restore`.

    `clouds` pairs case names with further places to keep them in.
    """
    jobs, outcomes = [], {}
    for name, case in module.CASES.items():
        torch.manual_seed(0)
        obj = case.make()
        case.edit(obj)
        places = [(form, form, servers.Place(str(folder / name / form))) for form in case.forms]
        places += [(urlparse(place.url).scheme, "entry", place) for each, place in clouds if each == name]
        for label, form, place in places:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Saved without")
                recordable.save(wrapped(obj, form), place.url, storage_options=place.options)
            jobs.append([name, label, form, place.url, place.options])
        expected = outcome(case, obj)
        outcomes |= {(name, label): {"original": expected} for label, _, _ in places}
    processes.run("-m", __name__, module.__name__, json.dumps(jobs), folder / "outcomes.json")
    for name, label, way, result in json.loads((folder / "outcomes.json").read_text()):
        outcomes[name, label][way] = result
    return outcomes


def keys_of(cases):
    return [(name, form) for name, case in cases.items() for form in case.forms]


def _load(case, form, url, options):
    return unwrapped(recordable.load(url, storage_options=options), form)


def _restore(case, form, url, options):
    torch.manual_seed(1)
    obj = case.make()
    if form == "attribute" and not isinstance(obj, torch.nn.Module):  # Those keep their live values.
        recordable.restore(obj, url, at="held", storage_options=options)
    else:
        recordable.restore(wrapped(obj, form), url, storage_options=options)
    return obj


def watch(offences, ports):
    """Refuse any connection but those to the test's own servers, and note that and any unpickling."""

    def hook(event, arguments):
        if event == "pickle.find_class":
            offences.append(f"unpickled {arguments}")
        elif event in ("socket.connect", "socket.getaddrinfo"):
            address = arguments[1] if event == "socket.connect" else arguments
            if address[0] != "127.0.0.1" or int(address[1]) not in ports:
                offences.append(f"contacted {address}")
                raise OSError("This process is offline.")

    sys.addaudithook(hook)


def main(module, jobs, output):
    jobs, offences, results = json.loads(jobs), [], []
    watch(offences, {urlparse(job[-1].get("endpoint_url", "")).port for job in jobs})
    cases = importlib.import_module(module).CASES
    # All loading comes first, so that it cannot profit from what a constructor leaves behind.
    for way, bring_back in (("load", _load), ("restore", _restore)):
        for name, label, *job in jobs:
            offences.clear()
            try:
                result = outcome(cases[name], bring_back(cases[name], *job))
            except Exception:
                result = traceback.format_exc()
            results.append([name, label, way, list(offences) or result])
    with open(output, "w") as file:
        json.dump(results, file)


if __name__ == "__main__":
    importlib.import_module(__spec__.name).main(*sys.argv[1:])
