"""Kill a training job at random moments until it finishes: python soak.py WHERE STORAGE_OPTIONS STEPS

Each life is forked from this process, which saves importing torch every time.
"""

import json
import os
import random
import signal
import sys
import time
import traceback
import warnings

import torch

from tests.runs import job

where, storage_options, steps = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
keywords = {"background": True, "keep_last": 2, "keep_best": 1, "metric": "loss", "mode": "min"}
torch.optim.AdamW([torch.zeros(1)]).zero_grad()  # The first optimizer imports much of torch.
__import__("gcsfs")
chance, kills = random.Random(0), 0
while True:
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            warnings.filterwarnings("error", "Resumed from")  # A kill must never leave a damaged step.
            report = lambda step: os.write(writing, b".")  # noqa: E731, B023
            job.train(where, steps, total=steps, report=report, storage_options=storage_options, **keywords)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writing)
    # Time one step, so that the kill lands anywhere in the next however fast the store is.
    os.read(reading, 1)
    started = time.monotonic()
    os.read(reading, 1)
    time.sleep(chance.uniform(0, 1.2) * (time.monotonic() - started))
    if kills < 20:
        os.kill(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.close(reading)
    if code != -signal.SIGKILL:
        print(kills)
        sys.exit(code)
    kills += 1
