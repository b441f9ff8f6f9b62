"""python -m tests.integrations.trainer.killed FOLDER URL OPTIONS: train, kill and resume each kind of job.

Each stage is a process of its own, forked from this one, which has only imported the libraries.
"""

import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from pathlib import Path

import recordable
from tests.integrations.trainer import parts, trl_parts
from tests.integrations.trainer.parts import transformers

RANKS = {"alone": 1, "LoRA": 1, "SFTTrainer": 1, "two ranks": 2}


def build(kind, folder, checkpoint):
    wrap = parts.mixed if checkpoint else lambda cls: cls
    if kind == "SFTTrainer":
        return trl_parts.build("SFT", folder, wrap, given={"checkpoint": checkpoint} if checkpoint else {})
    changes = {"masks": True, "checkpoint": checkpoint}
    if kind == "LoRA":
        changes["parts"] = {"model": parts.with_lora(parts.model())}
    elif kind == "two ranks":
        changes |= {"ddp_backend": "gloo", "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    return parts.build(folder, wrap(transformers.Trainer), **changes)


class Kill(transformers.TrainerCallback):
    """In the second epoch, once the mirror has step 8."""

    def __init__(self, checkpoint):
        self.mirror = checkpoint["mirror"], checkpoint["storage_options"]

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 9:
            mirror = recordable.Run(self.mirror[0], storage_options=self.mirror[1], distributed=False)
            for _ in range(600):
                if 8 in mirror.steps():
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(0.1)


class FirstStep(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.step = state.global_step


def rank(kind, folder, checkpoint, variables):
    os.environ.update(variables)
    trainer = build(kind, folder, checkpoint)
    trainer.add_callback(first := FirstStep())
    if folder.name == "killed":
        trainer.add_callback(Kill(checkpoint))
    digest = parts.trained(trainer, bool(checkpoint))
    result = {"from": first.step, "weights": digest, "ranks": trainer.args.world_size}
    (folder / f"result-{trainer.args.process_index}.json").write_text(json.dumps(result))


def stage(kind, folder, checkpoint):
    size = RANKS[kind]
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free.getsockname()[1]),
            "GLOO_SOCKET_IFNAME": "lo",
        }
    everyone = meeting | {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    variables = [everyone | {"RANK": str(each), "LOCAL_RANK": str(each)} for each in range(size)]
    processes = [
        multiprocessing.get_context("fork").Process(target=rank, args=(kind, folder, checkpoint, each))
        for each in (variables if size > 1 else [{}])
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(200)
        process.kill()
    results = [json.loads(file.read_text()) for file in sorted(folder.glob("result-*"))]
    return {"status": [process.exitcode for process in processes], "results": results}


def main(root, url, options):
    outcomes = {}
    for number, kind in enumerate(RANKS):
        checkpoint = {"mirror": f"{url}/{number}", "storage_options": json.loads(options), "background": True}
        outcomes[kind] = {
            name: stage(kind, Path(root, kind, name), None if name == "stock" else checkpoint)
            for name in ("stock", "killed", "resumed")
        }
    Path(root, "outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
