"""`dump` and `loads` on the files that people give them."""

import gzip
import io

import pytest

import recordable
from tests.checkpoint.states import TwoFiles, number_of, state


class Trickle(io.RawIOBase):
    """Like a pipe or a socket: it cannot seek, and moves a few bytes at a time."""

    def __init__(self, inner):
        self.inner = inner

    def readinto(self, buffer):
        return self.inner.readinto(memoryview(buffer)[:999])

    def write(self, data):
        return self.inner.write(data[:999])


@pytest.mark.parametrize(
    "wrap",
    [lambda file, _: file, lambda file, _: Trickle(file), lambda file, mode: gzip.open(file, mode)],  # noqa: SIM115
    ids=["file", "pipe", "gzip"],
)
def test_several_checkpoints_follow_each_other_in_one_stream(wrap):
    writer = wrap(file := io.BytesIO(), "wb")
    for number in (1, 2, 3):
        recordable.dump(state(number) | {"own": TwoFiles(number, number)}, writer)
    if writer is not file:
        writer.close()
    reader = wrap(io.BytesIO(file.getvalue()), "rb")
    assert number_of(recordable.loads(reader)) == 1
    assert recordable.loads(reader, at="number") == 2
    assert number_of(recordable.loads(reader)) == 3
    with pytest.raises(EOFError, match="at its end"):
        recordable.loads(reader)


@pytest.mark.parametrize("wrap", [bytes, lambda data: Trickle(io.BytesIO(data))], ids=["bytes", "pipe"])
def test_a_streams_own_lengths_are_not_believed(wrap):
    sound = recordable.dumps(state(1))
    for at in (16, 24 + int.from_bytes(sound[16:24], "little")):
        for length in (0, 2**29, 2**62, 2**64 - 1):
            with pytest.raises(recordable.CorruptError):
                recordable.loads(wrap(sound[:at] + length.to_bytes(8, "little") + sound[at + 8 :]))


def test_a_failing_file_is_a_storage_error():
    class Full(io.RawIOBase):
        def write(self, data):
            raise OSError(28, "No space left on device")

    with pytest.raises(recordable.StorageError, match="No space left"):
        recordable.dump(state(1), Full())
