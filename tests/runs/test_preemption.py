import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest

from recordable.data.loader import ResumableLoader
from recordable.errors import UnsupportedError
from recordable.runs.preemption import Preemption
from tests.processes import environment

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="workers are shielded only on Linux")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_watched_signal_only_sets_the_flag(number):
    with closing(Preemption([signal.SIGTERM, signal.SIGUSR1])) as preemption:
        assert not preemption.requested
        signal.raise_signal(number)
    assert preemption.requested


def test_closing_puts_the_previous_handler_back():
    with closing(Preemption([signal.SIGUSR1])) as outer:
        inner = Preemption([signal.SIGUSR1, signal.SIGUSR1])
        inner.close()
        inner.close()
        signal.raise_signal(signal.SIGUSR1)
    assert (outer.requested, inner.requested) == (True, False)


def test_a_signal_that_cannot_be_caught_is_refused_and_leaves_no_handler():
    before = signal.getsignal(signal.SIGUSR1)
    with pytest.raises(UnsupportedError, match="SIGKILL"):
        Preemption([signal.SIGUSR1, signal.SIGKILL])
    assert signal.getsignal(signal.SIGUSR1) == before


def test_watching_off_the_main_thread_is_refused():
    with ThreadPoolExecutor(1) as pool, pytest.raises(UnsupportedError, match="main thread"):
        pool.submit(Preemption, [signal.SIGTERM]).result()


@linux_only
def test_workers_block_a_signal_only_while_it_is_watched():
    def blocked(_=None):
        return signal.pthread_sigmask(signal.SIG_BLOCK, ())

    loader = ResumableLoader([0], collate_fn=blocked, num_workers=1)
    with closing(Preemption([signal.SIGUSR1])):
        assert list(loader) == [{signal.SIGUSR1}]
        assert blocked() == set()
    assert list(loader) == [set()]


JOB = """
import signal, sys, time
from recordable.data.loader import ResumableLoader
from recordable.runs.preemption import Preemption

class Data:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index > 20:
            time.sleep(600)  # So only a SIGTERM from the parent can end this worker.
        return index

if __name__ == "__main__":
    preemption = Preemption([signal.SIGTERM, signal.SIGUSR1])
    batches = iter(ResumableLoader(Data(), num_workers=2, multiprocessing_context=sys.argv[1]))
    print("starting", flush=True)
    sys.stdin.readline()
    first = [next(batches).item() for _ in range(2)]
    print("running", flush=True)
    sys.stdin.readline()
    rest = [next(batches).item() for _ in range(19)]
    print(preemption.requested, first + rest == list(range(21)), flush=True)
"""


@contextmanager
def job_in_its_own_process_group(script, start_method):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, script, start_method]
    with subprocess.Popen(command, env=environment(), text=True, start_new_session=True, **pipes) as job:
        try:
            yield job
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


@linux_only
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.slow
def test_workers_survive_a_signal_to_the_whole_job_and_still_end_with_it(tmp_path, start_method):
    (tmp_path / "job.py").write_text(JOB)
    with job_in_its_own_process_group(tmp_path / "job.py", start_method) as job:
        for stage in ["starting", "running"]:
            assert job.stdout.readline() == f"{stage}\n"
            os.killpg(job.pid, signal.SIGTERM)
            os.killpg(job.pid, signal.SIGUSR1)
            time.sleep(0.1)
            print(file=job.stdin, flush=True)
        # The workers hold the pipes too, so this returns only once they have ended.
        output, errors = job.communicate(timeout=60)
    assert (output, job.returncode) == ("True True\n", 0), errors
