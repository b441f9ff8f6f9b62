import ctypes
import gc
import mmap
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import recordable
from stores.pages import aligned_buffer, map_copy_on_write
from tests.processes import run_code


@pytest.mark.parametrize("platform", sorted({sys.platform, "darwin"}))
@pytest.mark.parametrize("size", [1, 4 << 20, (2 << 20) + 1])
def test_a_buffer_is_aligned_and_writable_on_every_platform(monkeypatch, platform, size):
    monkeypatch.setattr(sys, "platform", platform)
    buffer = aligned_buffer(size)
    buffer[:] = b"x" * size
    assert ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % mmap.PAGESIZE == 0


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's advice")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_holds_no_copy_of_a_large_buffer():
    buffer = aligned_buffer(4 << 20)
    buffer[-1] = 7
    if (child := os.fork()) == 0:
        os._exit(buffer[-1])
    assert (os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), buffer[-1]) == (0, 7)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("kind", [np.arange, torch.arange])
def test_a_file_stays_mapped_until_the_last_view_of_it_goes(tmp_path, kind):
    def is_mapped():
        gc.collect()
        return str(tmp_path) in Path("/proc/self/maps").read_text()

    recordable.save([kind(5000), kind(10)], tmp_path)
    view = recordable.load(tmp_path, mmap=True)[0][10:]
    view += 1
    assert is_mapped() and view[-1] == 5000
    recordable.verify(tmp_path)
    del view
    assert not is_mapped()


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX's codes")
def test_a_file_that_cannot_be_mapped_is_an_error_and_not_zeros(tmp_path):
    with (tmp_path / "file").open("wb") as unreadable, pytest.raises(PermissionError):
        map_copy_on_write(unreadable.fileno(), 10)


def test_a_thousand_files_need_few_descriptors(tmp_path):
    pytest.importorskip("resource")
    code = """
        import resource, sys
        from pathlib import Path
        import numpy as np, torch, recordable
        from recordable.engine import pack

        def state(start):
            return [(np.full if n % 2 else torch.full)((5000,), start + n) for n in range(1000)]

        def check(found):
            assert [each[-1] for each in found] == list(range(1000))

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        pack.FILE_BYTES = 1
        with recordable.Run(sys.argv[1]) as run:
            for step in (1, 2):
                run.save(step, state(0))
            assert len(list(Path(run.path(2)).rglob("*.safetensors"))) >= 1000
            check(run.load())
            check(run.load(mmap=True))
            run.resume(live := state(7))
            check(live)
    """
    run_code(code, tmp_path)
