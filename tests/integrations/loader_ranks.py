"""Fits on two ranks, unbroken and resumed. Each rank writes the batches it trained on to `FOLDER/RANK.json`."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

from recordable import ResumableLoader
from tests.data.loader_parts import StreamWithStatefulIterator
from tests.integrations.loader_fits import fit, keeping_all


class Share(StreamWithStatefulIterator):
    """Its state names the samples that are left, so it holds for one rank only."""

    def share(self):
        return range(dist.get_rank(), 16, 2)

    def sample(self, index):
        return index


LOADERS = {
    "shuffled": lambda: ResumableLoader(range(16), 2, shuffle=True, collate_fn=list),
    "stream": lambda: ResumableLoader(Share(), 2, collate_fn=list),
}

if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    folder, arguments, seen = Path(sys.argv[1]), {"devices": 2, "strategy": "ddp", "max_steps": 11}, {}
    for name, build in LOADERS.items():
        saves = keeping_all(folder / name, every_n_train_steps=6)
        unbroken = fit(build(), callbacks=[saves], **arguments).trained
        resumed = fit(build(), start=saves.best_model_path, **arguments).trained
        seen[name] = {"unbroken": unbroken, "resumed": resumed[6:]}
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()
