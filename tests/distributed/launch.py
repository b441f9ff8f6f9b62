"""Run a function on real gloo ranks on loopback. They fork from one process that has imported torch."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "recordable.codecs.torch"]
)
DIED = "died"


def _rank(function, arguments, rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    try:
        # The group ends with the process: torch 2.6 can hang in `destroy_process_group` after a collective.
        outcome = function(*arguments), None
    except BaseException:
        outcome = None, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))


def on_ranks(size, function, *arguments):
    """What each rank returned, or DIED."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _context.Process(target=_rank, args=(function, arguments, rank, size, folder))
            for rank in range(size)
        ]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(300)
                assert process.exitcode is not None, "a rank hangs"
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
        files = [Path(folder, str(rank)) for rank in range(size)]
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else (DIED, None) for file in files]
    failures = [f"Rank {rank}: {failure}" for rank, (_, failure) in enumerate(outcomes) if failure]
    assert not failures, "\n".join(failures)
    return [result for result, _ in outcomes]


def on(size, function, *arguments):
    """Size 0 is this process, which has no process group."""
    return on_ranks(size, function, *arguments) if size else [function(*arguments)]
