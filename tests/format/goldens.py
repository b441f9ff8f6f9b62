"""The checkpoints in `golden/`, each of which has a module of its name in `cases/`.

A case has `build(shift)`, of which `build(0)` was saved and `build(1)` has other values in the same shapes,
and `facts(state)`, which uses a state and returns plain values to compare. One with a test of its own has only
`write(folder)`.
"""

import hashlib
import importlib
import json
import os
import re
import sys
import zipfile
from contextlib import chdir
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from packaging.version import Version

import recordable
from recordable.engine import registry
from tests.codecs.likeness import assert_same
from tests.format import reader

GOLDEN = Path(__file__).parent / "golden"
STORED = {path.stem: path for path in sorted(GOLDEN.glob("[a-z]*"))}

IN_A_CHILD = ("keras", "tensorflow")
"""A process has one Keras back end, and TensorFlow is heavy."""

NEEDS = {
    "accelerate": ["accelerate"],
    "gymnasium": ["gymnasium", "stable_baselines3"],
    "dataset": ["pyarrow"],
    "diffusers": ["diffusers"],
    "keras": ["keras"],
    "lightning": ["lightning"],
    "omegaconf": ["omegaconf"],
    "omegaconf_objects": ["omegaconf"],
    "lightning_resumed": ["lightning"],
    "pandas": ["pandas", "pyarrow"],
    "polars": ["polars"],
    "polars_object": ["polars"],
    "protocol": ["dateutil"],
    "pyarrow": ["pyarrow"],
    "pytorch_lightning": ["pytorch_lightning"],
    "scipy": ["scipy"],
    "sentence_transformers": ["sentence_transformers"],
    "sentencepiece": ["sentencepiece", "transformers", "google", "google.protobuf"],
    "sklearn": ["sklearn", "skops"],
    "tensorflow": ["tensorflow"],
    "tokenizers": ["tokenizers"],
    "torchdata": ["torchdata"],
    "torchmetrics": ["torchmetrics"],
    "trainer": ["transformers", "accelerate"],
    "transformers": ["transformers"],
    "unplugged": ["gymnasium", "stable_baselines3"],
    "zones": ["dateutil"],
}
LEAST_VERSIONS = {
    "keras": ("keras", "3.15"),
    "sentencepiece": ("transformers", "5"),
    "transformers": ("transformers", "5"),
}
"""These cases name classes or settings that earlier releases of the package lack."""


def lacking(name):
    """The first package that a case needs and that is not installed."""
    missing = next((package for package in NEEDS.get(name, ()) if not find_spec(package)), None)
    package, least = LEAST_VERSIONS.get(name, (None, None))
    is_too_old = not missing and package and Version(version(package)) < Version(least)
    return f"{package} {least}" if is_too_old else missing


def case(name):
    return importlib.import_module(f"tests.format.cases.{name}")


def digest(path):
    files = sorted(path.rglob("*"), key=Path.as_posix) if path.is_dir() else [path]
    lines = [
        f"{file.relative_to(GOLDEN).as_posix()} {hashlib.sha256(file.read_bytes()).hexdigest()}"
        for file in files
        if file.is_file()
    ]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]


def folder_of(name, scratch):
    """The checkpoint itself if it is kept as a folder, and otherwise a copy that may be changed."""
    if STORED[name].is_dir():
        return STORED[name]
    with zipfile.ZipFile(STORED[name]) as archive:
        archive.extractall(Path(scratch, name))
    return Path(scratch, name)


def check(name, scratch):
    """`load` and `restore` each have to give what the case builds."""
    module, folder = case(name), folder_of(name, scratch)
    options = getattr(module, "load_options", dict)()
    recordable.verify(folder)
    with chdir(scratch):
        expected = module.facts(module.build(0))
        assert_same(expected, module.facts(recordable.load(folder, **options)))
        target = module.build(1)
        recordable.restore(target, folder, allow_pickle=options.get("allow_pickle"))
        assert_same(expected, module.facts(target))


def codec_versions():
    """The library's own, of the plugins that this process has imported."""
    own = (each for each in registry.readers().values() if type(each).__module__.startswith("recordable."))
    return {each.tag: each.declared.version for each in own}


def keep_keras_on_torch():
    """Keras imports TensorFlow on any back end, if it can."""
    os.environ["KERAS_BACKEND"] = "torch"
    sys.modules["tensorflow"] = None


def checkpoints_of(name, scratch):
    """As the independent reader opens them. A run has several."""
    if name == "stream":
        with STORED[name].open("rb") as stream:
            return [reader.open_stream(stream)]
    return [reader.open_folder(file.parent) for file in folder_of(name, scratch).rglob("manifest-*.json")]


def records_of(checkpoint):
    """Each description, with the tags of its nodes."""
    for path, data in checkpoint.files.items():
        if path.endswith(("/record.json", ".record.json")):
            yield json.loads(data), set(re.findall(r'"\$": ?"([\w.]+)"', data.decode()))
