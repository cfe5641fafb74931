"""`megatrain convert` in this process, which saves the seconds that a new one takes to import transformers."""

from concurrent.futures import Future
from contextlib import contextmanager

import pytest
import torch

from megatrain_cli.commands import convert as conversion


@contextmanager
def describing_in_this_process(*arguments):
    future = Future()
    future.set_result(conversion.describe(*arguments))
    yield future


def convert(source, destination, to=None, dtype=None, shard_bytes=None, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conversion, "describing", describing_in_this_process)
        conversion.convert_model(str(source), destination, to, dtype, shard_bytes, lambda _: None, **options)
    return destination


def assert_same_bits(tensors, others):
    assert {name: (t.dtype, t.shape) for name, t in tensors.items()} == {
        n: (t.dtype, t.shape) for n, t in others.items()
    }
    for name, tensor in tensors.items():
        assert torch.equal(*(t.contiguous().view(-1).view(torch.uint8) for t in (tensor, others[name]))), name
