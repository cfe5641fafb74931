import pytest
import torch

from megatrain_cli.engine.slots import SlotMaker, SlotMisuse
from megatrain_cli.hardware.copy_engine import CopyEngine
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.host import HostMemory


def test_a_slot_refuses_what_would_be_a_race():
    device = Device()
    copy_engine = CopyEngine(device, HostMemory(device, print))
    slot = SlotMaker(torch.float32, device, copy_engine)(4)
    slot.prefetch("layer 0", torch.arange(3.0))
    with pytest.raises(SlotMisuse, match="wanted layer 1 from a slot that holds layer 0"):
        slot.acquire("layer 1")
    with pytest.raises(SlotMisuse, match="not held"):
        slot.release(keep=True)
    assert slot.acquire("layer 0").tolist() == [0, 1, 2]
    with pytest.raises(SlotMisuse, match="still held"):
        slot.prefetch("layer 1", torch.zeros(3))
    slot.release(keep=True)
    slot.prefetch("layer 0", torch.arange(3.0))
    copy_engine.close()
    assert copy_engine.bytes_moved() == (12, 0)
