"""Add a golden checkpoint, for a new codec or a new version of one. Those that exist are never written again.

1. Write a module in `cases/`, as `goldens.py` describes. Leave the existing cases' values as they are.
2. Run `python -m tests.format.write NAME`.
3. Put the line that it prints in `DIGESTS`, in `test_golden.py`.
"""

import sys
import tempfile
import zipfile
from contextlib import chdir
from pathlib import Path

import recordable
from tests.format import goldens
from tests.processes import ROOT


def write(name):
    if name in goldens.STORED:
        raise SystemExit(f"{goldens.STORED[name]} exists, and is kept for good. Add a case of another name.")
    if name.startswith("keras"):
        goldens.keep_keras_on_torch()
    case = goldens.case(name)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        if name == "stream":
            (target := goldens.GOLDEN / "stream.bin").write_bytes(recordable.dumps(case.build(0)))
            return target
        folder = Path(scratch, "checkpoint")
        if hasattr(case, "write"):
            case.write(folder)
        else:
            recordable.save(case.build(0), folder, **getattr(case, "SAVE_OPTIONS", {}))
        _refuse_local_paths(folder, [scratch, ROOT, sys.prefix])
        return _keep(folder, goldens.GOLDEN / name, is_browsable=name == "experiment")


def _refuse_local_paths(folder, paths):
    for file in filter(Path.is_file, folder.rglob("*")):
        if any(str(path).encode() in file.read_bytes() for path in paths):
            raise SystemExit(f"{file} holds a path of this machine. Give the case relative paths.")


def _keep(folder, target, *, is_browsable):
    """Files alone, as git and buckets keep them. The manifest lists the empty folders."""
    files = {
        file.relative_to(folder): file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()
    }
    if is_browsable:
        for path, data in files.items():
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            (target / path).write_bytes(data)
        return target
    with zipfile.ZipFile(target.with_suffix(".zip"), "x") as archive:
        for path, data in files.items():
            archive.writestr(zipfile.ZipInfo(path.as_posix()), data, zipfile.ZIP_DEFLATED)
    return target.with_suffix(".zip")


if __name__ == "__main__":
    for each in sys.argv[1:]:
        print(f'    "{each}": "{goldens.digest(write(each))}",')
