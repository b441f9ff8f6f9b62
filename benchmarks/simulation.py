"""Rank 0's part in a save by 1,024 ranks. Its own code runs; the other ranks' messages are made up."""

from __future__ import annotations

import dataclasses
import functools
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import recordable
from benchmarks import states
from benchmarks.report import table
from recordable.api.save import Scratch
from recordable.distributed.inventory import Holding, Inventory
from recordable.distributed.partition import RankPlan
from recordable.engine.collector import uncollected
from recordable.engine.context import SaveContext
from recordable.engine.encode import Content, encode
from recordable.format import layout
from recordable.format.arrays import Box
from recordable.format.manifest import FileInfo, block_count
from recordable.settings import resolve

WIDTH, MATRICES = 4096, 304
JOBS = ((64, 1), (256, 1), (1024, 1), (1024, 8))
"""Ranks and pipeline stages."""


def _first_rank_of(stage: int, stages: int, width: int) -> RankPlan:
    """A stage's other ranks have the same records, and other shards."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(MATRICES)))
    model = model[stage * MATRICES // stages : (stage + 1) * MATRICES // stages]
    fully_shard(model, mesh=init_device_mesh("cpu", (width,))).to_empty(device="cpu")
    content = Content(states.with_adamw(model), generators=recordable.RngState())
    return RankPlan(
        encode(content, SaveContext(resolve(), Scratch().make, is_collective=True)), stage * width
    )


def _inventory_of(position: int, first: Inventory) -> Inventory:
    @functools.cache
    def moved(holding: Holding) -> Holding:
        box = holding.box
        return holding._replace(box=box and Box((position * box.sizes[0], *box.starts[1:]), box.sizes))

    holdings = {file: list(map(moved, each)) for file, each in first.holdings.items()}
    return dataclasses.replace(first, holdings=holdings)


@functools.cache
def _of(path: str, first: int, rank: int) -> str:
    return path.replace(f"rank-{first:06d}", f"rank-{rank:06d}")


class _Rank0:
    """Counts the time of its steps, and the bytes that it is sent for them."""

    seconds, received = 0.0, 0

    def run(self, step: Callable[[list[Any]], Any], messages: Iterable[object]) -> Any:
        sent = list(map(pickle.dumps, messages))
        started = time.perf_counter()
        with uncollected():
            answer = step(list(map(pickle.loads, sent)))
            pickle.dumps(answer)
        self.seconds += time.perf_counter() - started
        self.received += sum(map(len, sent))
        return answer


def _line(size: int, stages: int) -> list[object]:
    width, rank0 = size // stages, _Rank0()
    firsts = [_first_rank_of(stage, stages, width) for stage in range(stages)]
    ranks, plan = [(rank, firsts[rank // width]) for rank in range(size)], firsts[0]

    inventories = [each.take_inventory(None) for each in firsts]
    wanted = rank0.run(
        plan.ask_for_pieces, (_inventory_of(r % width, inventories[r // width]) for r in range(size))
    )
    shares = rank0.run(plan.share_out, (first.tree.portable(wanted[rank]) for rank, first in ranks))
    placements = [
        dict(zip(share.arrays, first.lay_out(share), strict=True))
        for first, share in zip(firsts, shares[::width], strict=True)
    ]
    sizes = {
        _of(file.path, rank - rank % width, rank): file.size
        for rank, first in ranks
        for file in first.plan.files
        if not file.path.startswith("ranks/")
    }
    moved = (
        [
            each._replace(path=_of(each.path, rank - rank % width, rank))
            for each in map(placements[rank // width].__getitem__, shares[rank].arrays)
        ]
        for rank in range(size)
    )
    rank0.run(plan.describe, moved)

    sizes |= {file.path: file.size for file in plan.plan.files}
    for rank in range(1, size):
        sizes |= {layout.rank_record(rank): 1, f"{layout.rank_folder(rank)}/tensors-000.safetensors": 1}
    listing = {path: FileInfo(each, "0" * 16 * block_count(each)) for path, each in sizes.items()}
    manifest = dataclasses.replace(plan.plan.manifest, files=listing).to_bytes()
    records = sum(each for path, each in sizes.items() if path.endswith(".json"))
    megabytes = (f"{each / 1e6:.1f}" for each in (len(manifest), records, rank0.received))
    return [f"{size:,}", stages, f"{len(sizes):,}", *megabytes, f"{rank0.seconds:.1f}"]


def _lines() -> Iterator[list[object]]:
    for size, stages in JOBS:
        dist.init_process_group("fake", rank=0, world_size=size // stages, store=FakeStore())
        try:
            yield _line(size, stages)
        finally:
            dist.destroy_process_group()


def measure(folder: Path) -> str:
    headings = ["Manifest, MB", "Records, MB", "Sent to rank 0, MB", "Rank 0 plans for, s"]
    return table(["Ranks", "Stages", "Files", *headings], _lines())
