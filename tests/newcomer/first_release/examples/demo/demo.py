"""Kill a training job, resume it, and check that it ends bit for bit where an unbroken one does."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from pyhocon import ConfigFactory

import recordable

HERE = Path(__file__).resolve().parent


def run_script(name, *arguments, kill_after_step=None):
    command = [sys.executable, HERE / name, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print("   ", line, end="", flush=True)
            if line.startswith(f"step {kill_after_step},"):
                process.kill()
                print("    killed")
                return
    if process.returncode:
        sys.exit(f"{name} failed")


def print_files(paths):
    shown = set()
    for parts in sorted(path.split("/") for path in paths):
        for depth, name in enumerate(parts, 1):
            if tuple(parts[:depth]) not in shown:
                shown.add(tuple(parts[:depth]))
                print("  " * (depth + 1) + name + "/" * (depth < len(parts)))


def weights(where):
    state = recordable.load(where, only=["model", "averaged"])
    return {f"{entry}/{name}": each for entry in state for name, each in state[entry].state_dict().items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "where", nargs="?", default=time.strftime("runs/demo-%Y%m%d-%H%M%S"), help="a new folder or URL"
    )
    parser.add_argument("--storage-options", default="{}", help="as JSON")
    parser.add_argument("--config", default=HERE.parents[1] / "configs" / "demo.conf")
    arguments = parser.parse_args()
    config, access = arguments.config, arguments.storage_options
    unbroken, resumed = f"{arguments.where}/unbroken", f"{arguments.where}/resumed"
    training = ConfigFactory.parse_file(config)["training"]
    halfway = training["steps"] // 2 // training["save_every"] * training["save_every"]

    print("1. An unbroken run")
    run_script("train.py", config, unbroken, access)
    print("2. The same run, killed in the middle of an epoch and of a save")
    run_script("train.py", config, resumed, access, kill_after_step=halfway)
    print("3. The same command again")
    run_script("train.py", config, resumed, access)
    print("4. Another process rebuilds the pipeline from the folder, and writes")
    run_script("generate.py", resumed, access)

    with recordable.options(storage_options=json.loads(access)):
        print(f"5. The latest step in {resumed}, besides its manifest")
        print_files(recordable.inspect(resumed).files)
        expected, found = weights(unbroken), weights(resumed)
    if differing := [name for name in expected if not torch.equal(expected[name], found[name])]:
        sys.exit(f"The weights differ: {', '.join(differing)}")
    print(f"All {len(expected)} tensors of the resumed run are bit-identical to the unbroken run's.")


if __name__ == "__main__":
    main()
