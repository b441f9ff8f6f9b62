"""What the package asks of an environment."""

import configparser
import re

from packaging.version import Version

from recordable import plugins
from tests.processes import ROOT, run_code


def test_each_floor_is_the_version_that_the_oldest_tests_install():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = [setup["options"]["install_requires"], *setup["options.extras_require"].values()]
    floors = dict(re.findall(r"([\w-]+)(?:>=([\d.]+))?.*", "\n".join(lines)))
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "constraints-oldest.txt").read_text(), re.MULTILINE))
    assert "torch" in floors
    assert {name: Version(floor) for name, floor in floors.items()} == {
        name: Version(pins[name]) for name in floors
    }


def test_a_run_of_torchs_objects_imports_no_optional_library(tmp_path):
    code = """
        import sys, recordable, torch

        model = torch.nn.Linear(2, 2)
        state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
        state["loader"] = recordable.ResumableLoader(range(4))
        with recordable.Run(sys.argv[1]) as run:
            run.save(run.resume(state) + 1, state)
            run.resume(state), run.load(), str(recordable.inspect(run.path(1)))
        print(*sys.modules)
    """
    imported = run_code(code, tmp_path).split()
    assert {*plugins._LANDMARKS, "trl", "hydra", "datasets", "yaml"}.isdisjoint(imported)
    assert "recordable.codecs.torch" in imported and "recordable.integrations" not in imported
