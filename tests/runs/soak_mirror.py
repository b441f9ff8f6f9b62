"""Kill a mirrored job 20 times, five of them with its disk: python soak_mirror.py DISK MIRROR STORAGE_OPTIONS STEPS

It prints how each life began and ended. Each is forked from this process, which saves importing torch every time.
"""

import json
import os
import random
import shutil
import signal
import sys
import time
import traceback
import warnings

import torch

import recordable
from tests.runs import job

REQUEUE = 75

disk, mirror, storage_options, steps = sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), int(sys.argv[4])
keywords = {"background": True, "keep_last": 2, "keep_best": 1, "metric": "loss", "mode": "min"}


def live(pipe):
    def report(step):
        os.write(pipe, b"%d\n" % step)
        time.sleep(0.02)

    warnings.simplefilter("error", UserWarning)  # A kill must never leave damage, or a fork.
    warnings.filterwarnings(
        "ignore", "The mirror .* is behind|Could not prune gs:|Saved gs:.* older files remain"
    )
    try:
        job.train(
            disk,
            steps,
            total=steps,
            report=report,
            mirror=mirror,
            storage_options=storage_options,
            **keywords,
        )
    except recordable.StorageError:  # The bucket was out at the start or at the end.
        os._exit(REQUEUE)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


torch.optim.AdamW([torch.zeros(1)]).zero_grad()  # The first optimizer imports much of torch.
__import__("gcsfs")
chance, kills = random.Random(0), 0
with_disk = chance.sample(range(1, 21), 5)
while True:
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        live(writing)
    os.close(writing)
    with open(reading) as reports:
        saved = [reports.readline() for _ in range(chance.randint(1, steps // 20 - 2))]
        time.sleep(chance.uniform(0, 0.04))
        if kills < 20 and saved[0]:
            os.kill(child, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    kills += code == -signal.SIGKILL
    if loses_disk := code == -signal.SIGKILL and kills in with_disk:
        shutil.rmtree(disk)
    print(json.dumps({"first": int(saved[0] or 0), "code": code, "loses_disk": loses_disk}), flush=True)
    if code not in (-signal.SIGKILL, REQUEUE):
        sys.exit(code)
