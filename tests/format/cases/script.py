"""A class of the script that saved it, which a loading program has to import."""

import dataclasses
import sys

import recordable
from tests.processes import run


@dataclasses.dataclass
class Progress:
    epoch: int


def build(shift):
    return {"progress": Progress(3 + shift)}


def facts(state):
    return state


def write(folder):
    run("-m", __name__, folder)


if __name__ == "__main__":
    recordable.save(build(0), sys.argv[1])
