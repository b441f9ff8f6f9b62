"""Kill a training job, resume it, and check that it ends bit for bit where an unbroken one does.

Then delete the model's source, and write text with the checkpoint alone.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from pyhocon import ConfigFactory

import recordable

HERE = Path(__file__).resolve().parent


def run_script(script, *arguments, kill_after_step=None):
    command = [sys.executable, "-B", script, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print("   ", line, end="", flush=True)
            if line.startswith(f"step {kill_after_step},"):
                process.kill()
                print("    killed")
                return
    if process.returncode:
        sys.exit(f"{script.name} failed")


def print_files(paths):
    shown = set()
    for parts in sorted(path.split("/") for path in paths):
        for depth, name in enumerate(parts, 1):
            if tuple(parts[:depth]) not in shown:
                shown.add(tuple(parts[:depth]))
                print("  " * (depth + 1) + name + "/" * (depth < len(parts)))


def weights(where):
    state = recordable.load(where, only=["model", "averaged"], plain=True)
    return {f"{entry}/{name}": each for entry in state for name, each in state[entry].items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "where", nargs="?", default=time.strftime("runs/demo-%Y%m%d-%H%M%S"), help="a new folder or URL"
    )
    parser.add_argument("--storage-options", default="{}", help="as JSON")
    parser.add_argument("--config", default=HERE.parents[1] / "configs" / "demo.conf")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as project:
        for name in ("characters.py", "train.py", "generate.py"):
            shutil.copy(HERE / name, project)
        demonstrate(Path(project), arguments.config, arguments.where, arguments.storage_options)


def demonstrate(project, config, where, access):
    train, unbroken, resumed = project / "train.py", f"{where}/unbroken", f"{where}/resumed"
    training = ConfigFactory.parse_file(config)["training"]
    halfway = training["steps"] // 2 // training["save_every"] * training["save_every"]

    print("1. An unbroken run")
    run_script(train, config, unbroken, access)
    print("2. The same run, killed in the middle of an epoch and of a save")
    run_script(train, config, resumed, access, kill_after_step=halfway)
    print("3. The same command again")
    run_script(train, config, resumed, access)

    with recordable.options(storage_options=json.loads(access)):
        print(f"4. The latest step in {resumed}, besides its manifest")
        print_files(recordable.inspect(resumed).files)
        expected, found = weights(unbroken), weights(resumed)
    if differing := [name for name in expected if not torch.equal(expected[name], found[name])]:
        sys.exit(f"The weights differ: {', '.join(differing)}")
    print(f"All {len(expected)} tensors of the resumed run are bit-identical to the unbroken run's.")

    print("5. `recordable check` runs such a test on any script, and leaves its folder alone", flush=True)
    command = [sys.executable, "-B", train, config, resumed, access]
    if subprocess.call([sys.executable, "-m", "recordable", "check", "--", *command]):
        sys.exit("The check failed")

    print("6. With the model's source deleted, another process writes text from the folder alone")
    train.unlink()
    (project / "characters.py").unlink()
    run_script(project / "generate.py", resumed, access)


if __name__ == "__main__":
    main()
