"""What two ranks saved together: tensors cut by rows and by columns, and a generator of each rank's own."""

import torch

import recordable
from tests.format.making import ramp

CUTS = {"rows": 0, "columns": 1, "one_row": 0}


def build(shift):
    """The large ones are whole on each rank, and the ranks share out their writing."""
    return {
        "rows": ramp(5, 2, start=shift),
        "columns": ramp(2, 3, start=shift, dtype=torch.int64),
        "one_row": ramp(1, 2, start=shift),
        "large": [ramp(20_000, start=shift + index, dtype=torch.uint8) for index in range(2)],
        "generator": torch.Generator().manual_seed(7 + shift),
    }


def facts(state):
    return state | {"generator": state["generator"].initial_seed()}


def on_this_rank(shift):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh, state = init_device_mesh("cpu", (2,)), build(shift)
    state["generator"].manual_seed(7 + shift + 100 * mesh.get_rank())
    return state | {name: distribute_tensor(state[name], mesh, [Shard(axis)]) for name, axis in CUTS.items()}


def save_together(folder):
    recordable.save(on_this_rank(0), folder, distributed=True)


def restore_together(folder):
    state = on_this_rank(1)
    recordable.restore(state, folder, distributed=True)
    return {name: state[name].to_local().tolist() for name in CUTS}, state["generator"].initial_seed()


def write(folder):
    from tests.distributed.launch import on_ranks

    on_ranks(2, save_together, folder)
