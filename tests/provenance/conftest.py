import importlib
import sys
import textwrap
import uuid

import pytest

from tests import processes


class Project:
    """A folder on `sys.path`. In its paths and sources, `PKG` stands for a name that no other test has."""

    def __init__(self, folder):
        self.folder, self.name = folder, f"project_{uuid.uuid4().hex[:8]}"

    def write(self, path, source=""):
        file = self.folder / path.replace("PKG", self.name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(source).replace("PKG", self.name))
        importlib.invalidate_caches()
        return file

    def module(self, name="PKG"):
        return importlib.import_module(name.replace("PKG", self.name))

    def restart(self):
        """Forget its modules, as a new process would have."""
        for name in [name for name in sys.modules if name.startswith(self.name)]:
            del sys.modules[name]

    def delete(self):
        self.restart()
        self.folder.rename(self.folder.with_name("deleted"))
        importlib.invalidate_caches()

    def run(self, *arguments, **keywords):
        return processes.run(*arguments, cwd=self.folder.parent, **keywords)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # An edit within a second could pass for none.
    yield (made := Project(folder))
    made.restart()


@pytest.fixture
def exp(tmp_path):
    return tmp_path / "exp"
