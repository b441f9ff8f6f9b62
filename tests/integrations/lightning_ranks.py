"""Runs one of `JOBS` on two ranks. Each writes pairs of outcomes, unbroken and resumed, to `RANK.json`."""

import json
import os
import sys
import warnings
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.fsdp import fully_shard

import recordable
import tests.distributed.old_torch  # noqa: F401
from tests.integrations.exact_fits import Averaging, Dropping, fit, keeping_all, new_trainer, outcome
from tests.integrations.models.lightning_parts import pl


class Sharded(Dropping):
    def configure_model(self):
        fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def on_train_epoch_start(self):
        """Only DDP would keep the ranks' buffers the same."""


class EntrySaver(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            recordable.save(trainer, "entry", distributed=True)


def under_ddp():
    def trainer(*callbacks):
        return new_trainer(*callbacks, devices=2, strategy="ddp", max_steps=4)

    pl.seed_everything(dist.get_rank(), verbose=False)
    warnings.filterwarnings("error", ".*seed_everything")
    unbroken = outcome(fit(trainer(keeping_all("all", every_n_train_steps=1), EntrySaver())))
    loaded = recordable.load("entry")
    return {
        "within an epoch": (unbroken, outcome(fit(trainer(), start="all/step=01.ckpt"))),
        "last batch": (unbroken, outcome(fit(trainer(), start="all/step=02.ckpt"))),
        "own hook": (unbroken, outcome(fit(trainer(), start="all/step=02.ckpt", module=Averaging))),
        "last step": (unbroken, outcome(fit(trainer(), start="all/step=04.ckpt"))),
        "entry": (unbroken, outcome(fit(loaded, module=lambda: loaded.lightning_module))),
    }


def model_parallel(folder, epochs, start=None, shards=True, **arguments):
    strategy = pl.strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=shards)
    savers = [pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_last=True)] if folder else []
    trainer = new_trainer(*savers, devices=2, strategy=strategy, max_epochs=epochs, **arguments)
    return outcome(fit(trainer, "plain", start=start, module=Sharded))


def under_model_parallel():
    pairs, unbroken = {}, model_parallel(None, 3)
    for name, shards in (("sharded", True), ("whole", False)):
        model_parallel(name, 1, shards=shards)
        pairs[name] = unbroken, model_parallel(name, 3, "last", shards)
    model_parallel("adopted", 1, plugins=None)
    without_the_plugin = model_parallel(None, 3, "adopted/last.ckpt", plugins=None)
    return pairs | {"adopted": (without_the_plugin, model_parallel("adopted", 3, "last"))}


JOBS = {"ddp": under_ddp, "model parallel": under_model_parallel}


def on_rank(rank, job):
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", init_method=Path("meet").absolute().as_uri(), rank=rank, world_size=2)
    Path(f"{rank}.json").write_text(json.dumps(JOBS[job]()))
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(on_rank, (sys.argv[1],), nprocs=2, start_method="fork")
