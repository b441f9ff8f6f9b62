"""Small packages on `sys.path`, and checkpoints that name whatever a test likes."""

import dataclasses
import importlib
import sys
import textwrap
import uuid

import recordable
from recordable.format.manifest import FileInfo, Manifest, checksum

THING = "class Thing:\n    pass\n"


class Projects:
    """Each package gets a new name, since what is known of a distribution is cached."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch, self.names = folder, monkeypatch, []

    def module(self, place, source=THING, name=None):
        self.names.append(name := name or f"package_{uuid.uuid4().hex[:8]}")
        (folder := self.folder / place).mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
        self._monkeypatch.syspath_prepend(folder)
        return name

    def install(self, source=THING, requires=None, version="1.0"):
        name = self.module("site-packages", source)
        self.describe(name, version, requires)
        return name

    def describe(self, name, version, requires=None):
        (info := self.folder / "site-packages" / f"{name}-0.dist-info").mkdir(exist_ok=True, parents=True)
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        (info / "METADATA").write_text("\n".join(lines + [f"Requires-Dist: {requires}"] * bool(requires)))

    def forget(self):
        for name in list(sys.modules):
            if name.partition(".")[0] in self.names:
                del sys.modules[name]
        importlib.invalidate_caches()


def thing(package):
    return importlib.import_module(package).Thing()


def rewrite(folder, file_name, old, new):
    """Change a stored file, and its checksum with it."""
    (file,) = (path for path in folder.rglob(f"*{file_name}") if old in path.read_text())
    file.write_bytes(data := file.read_text().replace(old, new).encode())
    (stored,) = folder.glob("manifest-*.json")
    manifest = Manifest.from_bytes(stored.read_bytes(), stored.name)
    files = {**manifest.files, file.relative_to(folder).as_posix(): FileInfo(len(data), checksum([data]))}
    stored.write_bytes(dataclasses.replace(manifest, files=files).to_bytes())


def naming(name, folder):
    """A checkpoint that holds the class or function of this name."""
    recordable.save({"named": sorted}, folder)
    rewrite(folder, "record.json", "builtins.sorted", name)
    return folder
