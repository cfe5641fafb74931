"""Large files, written through a ring of buffers."""

import errno
import os

import numpy as np
import pytest

from megatrain_cli.checkpoint import disk_io

BUFFER_BYTES = 2**16


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setattr(disk_io, "_BUFFER_BYTES", BUFFER_BYTES)


def write_in_pieces(path, size):
    content = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    with disk_io.large_file(path, size) as write:
        for piece in np.array_split(content, 7):
            write(piece)
    return content.tobytes()


@pytest.mark.parametrize("size", [0, 5, BUFFER_BYTES, 12 * BUFFER_BYTES, 50 * BUFFER_BYTES + 1])
def test_the_file_holds_what_was_written(tmp_path, size):
    assert write_in_pieces(tmp_path / "file", size) == (tmp_path / "file").read_bytes()


@pytest.mark.parametrize("failing", [0, 8, 9])
def test_no_failed_write_goes_unnoticed(tmp_path, monkeypatch, failing):
    pwrite = os.pwrite

    def refuse_one(descriptor, content, offset):
        if offset == failing * BUFFER_BYTES:
            raise OSError(errno.ENOSPC, "No space left")
        return pwrite(descriptor, content, offset)

    monkeypatch.setattr(os, "pwrite", refuse_one)
    with pytest.raises(OSError, match="No space left"):
        write_in_pieces(tmp_path / "file", 9 * BUFFER_BYTES + 1)
