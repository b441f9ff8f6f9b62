"""A power cut keeps what was synced, and any part of the rest."""

import os
import random
import shutil
import stat

import pytest

from stores import Location, locate
from stores.local import LocalStore
from tests.checkpoint.scenarios import SCENARIOS
from tests.checkpoint.states import THOROUGH


class Disk:
    """Watches the system calls below a folder, and knows which of their effects are durable.

    A change of names is atomic, and durable once one of its folders is synced. A file's data is
    durable once the file is synced. The disk may apply the other changes in any combination.
    """

    def __init__(self, root):
        self.root, self.held = root, {}
        self.names = self._scan()
        self.durable, self.pending, self.data = {}, [], {}
        self.moments = []

    def watch(self, patch):
        for name in ("open", "mkdir", "link", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, self._changing(getattr(os, name)))
        patch.setattr(os, "fsync", self._sync)

    def _scan(self, open_file=os.open):
        """Each (folder, name) with its inode. Holding the files open keeps their numbers from being reused."""
        names = {}
        for parent, folders, files in os.walk(self.root):
            for name in folders + files:
                inode = os.stat(path := f"{parent}/{name}").st_ino
                if inode not in self.held:
                    self.held[inode] = open_file(path, os.O_RDONLY)
                names[os.stat(parent).st_ino, name] = inode
        return names

    def _changing(self, call):
        def watched(*arguments, **keywords):
            result = call(*arguments, **keywords)
            before, self.names = self.names, self._scan()
            if change := {key: self.names.get(key) for key, _ in before.items() ^ self.names.items()}:
                self.pending.append(change)
                self._note()
            return result

        return watched

    def _sync(self, fd):
        status = os.fstat(fd)
        if stat.S_ISREG(status.st_mode):
            self.data[status.st_ino] = os.pread(self.held[status.st_ino], status.st_size, 0)
        for change in [each for each in self.pending if any(folder == status.st_ino for folder, _ in each)]:
            self.durable |= change
            self.pending.remove(change)
        self._note()

    def _note(self):
        self.moments.append((dict(self.durable), list(self.pending), dict(self.data)))

    def images(self, moment, generator):
        """What the disk could hold after a cut: pairs of a path and its content, or None for a folder."""
        durable, pending, data = moment
        choices = [[], pending, *([change] for change in pending)]
        choices += [[other for other in pending if other is not change] for change in pending]
        choices += [[each for each in pending if generator.random() < 0.5] for _ in range(20 * THOROUGH)]
        for kept in choices:
            names = durable | {key: inode for change in kept for key, inode in change.items()}
            yield tuple(self._below(os.stat(self.root).st_ino, "", names, data))

    def _below(self, folder, prefix, names, data):
        for name, inode in sorted(
            (key[1], inode) for key, inode in names.items() if key[0] == folder and inode
        ):
            if stat.S_ISDIR(os.fstat(self.held[inode]).st_mode):
                yield prefix + name, None
                yield from self._below(inode, f"{prefix}{name}/", names, data)
            else:
                yield prefix + name, data.get(inode, b"")


def cut_everywhere(tmp_path, scenario, store):
    (tmp_path / "disk").mkdir()
    disk, generator = Disk(tmp_path / "disk"), random.Random(0)
    folder = Location(store, f"{disk.root}/new/exp")
    with pytest.MonkeyPatch.context() as patch:
        disk.watch(patch)
        scenario.prepare(folder)
        for name in ("", "builtins.dict"):  # The user's files are theirs to sync.
            if (folder / name).list():
                LocalStore().sync((folder / name).path)
        disk.moments.clear()
        scenario.act(folder)
    final = set(disk.images(disk.moments[-1], generator))
    images = dict.fromkeys(image for moment in disk.moments for image in disk.images(moment, generator))
    for fd in disk.held.values():
        os.close(fd)
    for image in images:
        (after := tmp_path / "after").mkdir()
        for path, data in image:
            (after / path).mkdir() if data is None else (after / path).write_bytes(data)
        try:
            assert scenario.check(locate(after / "new/exp")) == 2 or image not in final
        except Exception as error:
            error.add_note("The disk held:\n" + "\n".join(path for path, _ in image))
            raise
        shutil.rmtree(after)
    print(f"{len(disk.moments)} moments, {len(images)} disks")


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.slow
def test_a_power_cut_loses_no_checkpoint_and_none_that_was_reported_saved(tmp_path, scenario):
    cut_everywhere(tmp_path, SCENARIOS[scenario], LocalStore(threads=1))


def test_the_model_notices_a_store_that_does_not_sync_its_staged_folders(tmp_path):
    class Careless(LocalStore):
        def sync(self, folder):
            if "save-" not in folder:
                super().sync(folder)

    with pytest.raises(Exception, match="is missing"):
        cut_everywhere(tmp_path, SCENARIOS["first save"], Careless(threads=1))
