"""Large files: written through a ring of buffers, and read a few rows at a time."""

import errno
import os
from unittest import mock

import numpy as np
import pytest

from megatrain_cli.checkpoint import disk_io, native
from megatrain_cli.checkpoint.lora.adapter import array_of
from megatrain_cli.checkpoint.tensors import Tensor, rows_at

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


def test_scattered_rows_of_a_store_take_about_one_read_a_block(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    table = rng.integers(256, size=(6000, 1000)).astype(np.float32)  # three blocks in bf16, which holds these exactly
    exact = Tensor("table", "BF16", array_of(table.shape, lambda start, stop: table.ravel()[start:stop]))
    written = native.write_arrays(tmp_path, [Tensor("table", "BF16", exact.rounded())], lambda _: None)
    native.write_manifest(tmp_path, [written], {}, training=None)
    array = native.open_checkpoint(tmp_path).tensors[0].array
    checksum = mock.Mock(wraps=native.checksum)
    monkeypatch.setattr(native, "checksum", checksum)
    for ids in (rng.integers(6000, size=1024).tolist(), [5999, 0, 5999], []):
        checksum.reset_mock()
        assert np.array_equal(rows_at(array.read_floats, 1000, ids, array.block_bytes), table[ids])
        assert checksum.call_count <= 6  # a row may reach into the next block
