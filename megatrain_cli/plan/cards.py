"""The cards that `profile --gpu` knows, and the rates that it projects from their vendor's peaks."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from megatrain_cli.core.capabilities import BF16_BYTES, FP8_CAPABILITY, FP32_BYTES
from megatrain_cli.core.rates import LinkRates, Rates
from megatrain_cli.errors import InputError
from megatrain_cli.plan import default_gpu
from megatrain_cli.quantities import GIB

# The shares of their peaks that an H200's memory and link reach. Other cards are taken to reach the same.
_MEMORY_SHARE = 2 * default_gpu.RATES[BF16_BYTES].device_copy_gb_per_s / 4800
_ONE_WAY_SHARE = 0.83
_DUPLEX_SHARE = 0.68
_RAM_SHARE = 0.7
_STATE_TRAFFIC = 2 * 3 * FP32_BYTES  # the host reads and writes a parameter's weight and moments


class Link(NamedTuple):
    """What joins a card to its host."""

    name: str
    peak_gb_per_s: float  # each way


class Sustained(NamedTuple):
    """The share of its peak at which a card runs large matmuls once it has reached its power limit."""

    bf16: float
    fp32: float


@dataclass(frozen=True)
class Host:
    """The machine that a card is taken to be in."""

    name: str
    cores: int
    peak_ram_gb_per_s: float | None  # None for the host whose rates were measured
    ram_bytes: int | None = None  # where it is sold as one piece with a single GPU

    @property
    def copy_gb_per_s(self) -> float:
        if self.peak_ram_gb_per_s is None:
            return default_gpu.HOST_COPY_GB_PER_S
        return _RAM_SHARE * self.peak_ram_gb_per_s / 2


@dataclass(frozen=True)
class Card:
    """A GPU. Each has compute capability 8.0 or later, and so `default_gpu.FEATURES`, but for FP8 before 8.9."""

    name: str
    capability: str
    memory_gib: float  # that CUDA can use, which is less than the box says
    peak_bf16_tflops: float  # dense, with fp32 accumulation, which halves a GeForce card's
    peak_fp32_tflops: float
    peak_memory_gb_per_s: float
    sustained: Sustained
    link: Link
    host: Host
    unified: bool = False  # its memory is the host's RAM

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * GIB)

    @property
    def has_fp8(self) -> bool:
        return tuple(map(int, self.capability.split("."))) >= FP8_CAPABILITY

    @property
    def machine(self) -> str:
        article = "a" if self.name.startswith(("G", "D")) else "an"  # as the letters are spoken
        return f"{article} {self.name} on {self.link.name} with {self.host.name}"

    def rates(self, element_bytes: int) -> Rates:
        measured = default_gpu.RATES[element_bytes]
        if element_bytes == BF16_BYTES:
            matmul = self.sustained.bf16 * self.peak_bf16_tflops
        else:
            matmul = self.sustained.fp32 * self.peak_fp32_tflops
        one_way = _ONE_WAY_SHARE * self.link.peak_gb_per_s
        duplex = _DUPLEX_SHARE * self.link.peak_gb_per_s
        alone = measured.optimizer_gparams_per_second
        link_busy = measured.optimizer_gparams_per_second_link_busy
        if self.host.peak_ram_gb_per_s is not None:
            # The link and the optimizer both draw on the RAM's bandwidth.
            ram = _RAM_SHARE * self.host.peak_ram_gb_per_s
            traffic = _STATE_TRAFFIC + element_bytes
            one_way = min(one_way, ram)
            duplex = min(duplex, ram / 2)
            alone = min(alone * self.host.cores / default_gpu.CORES, ram / traffic)
            link_busy = min(alone, (ram - 2 * duplex) / traffic)
        link = LinkRates(one_way, one_way, duplex)
        copy = _MEMORY_SHARE * self.peak_memory_gb_per_s / 2
        return Rates(link, matmul, copy, measured.launch_seconds, alone, link_busy)


_PCIE_4 = Link("PCIe 4", 31.5)
_PCIE_5 = Link("PCIe 5", 63)
_NVLINK_C2C = Link("NVLink-C2C", 450)
_IN_PLACE = Link("unified memory", 273 / 2)  # a copy reads and writes the same RAM

_SERVER = Host("16 Xeon cores", default_gpu.CORES, None)
_DESKTOP = Host("16 cores and two channels of DDR5", 16, 89.6)
_GRACE = Host("72 Grace cores", 72, 384, ram_bytes=480 * 10**9)
_SPARK = Host("20 Arm cores", 20, 273, ram_bytes=113 * GIB)  # what its system leaves of 128 GB

# Hopper's are an H200's, as measured. The others are estimates, a little below owners' published short benchmarks.
_HOPPER = Sustained(660 / 989, 50 / 67)
_GEFORCE = Sustained(0.95, 0.65)

# The A100, the H100 and the H200 are the SXM modules. For the DGX Spark, NVIDIA states only 1,000 TFLOPS in sparse FP4.
CARDS = (
    Card("RTX 3080", "8.6", 9.6, 59.5, 29.8, 760, _GEFORCE, _PCIE_4, _DESKTOP),
    Card("RTX 3090", "8.6", 23.5, 71, 35.6, 936, _GEFORCE, _PCIE_4, _DESKTOP),
    Card("RTX 4090", "8.9", 23.5, 165.2, 82.6, 1008, _GEFORCE, _PCIE_4, _DESKTOP),
    Card("RTX 5090", "12.0", 31.3, 209.5, 104.8, 1792, _GEFORCE, _PCIE_5, _DESKTOP),
    Card("A100", "8.0", 79.1, 312, 19.5, 2039, Sustained(0.75, 0.9), _PCIE_4, _SERVER),
    Card("L40S", "8.9", 44.3, 362, 91.6, 864, Sustained(0.55, 0.45), _PCIE_4, _SERVER),
    Card("H100", "9.0", 79.1, 989, 67, 3350, _HOPPER, _PCIE_5, _SERVER),
    Card("H200", "9.0", 139, 989, 67, 4800, _HOPPER, _PCIE_5, _SERVER),
    Card("GH200", "9.0", 94.5, 989, 67, 4000, _HOPPER, _NVLINK_C2C, _GRACE),
    Card("DGX Spark", "12.1", 113, 125, 29.7, 273, Sustained(0.7, 0.6), _IN_PLACE, _SPARK, unified=True),
)


def find_card(name: str) -> Card:
    """The card of this name, in any case, and with or without its spaces and its brand."""
    for card in CARDS:
        if _bare(card.name) == _bare(name):
            return card
    known = ", ".join(card.name for card in CARDS)
    if re.fullmatch(r"[0-9]{1,2}", name):
        advice = "For a number of GPUs, use --gpus. To choose one of this machine's, set resources.device=cuda:N."
    else:
        advice = "For another card, give one that is like it, and any smaller memory as resources.device_memory."
    raise InputError(f"--gpu must be one of {known}, not `{name}`. {advice}")


def card_like(device_name: str) -> Card:
    """The card that a GPU's name mentions, or else the default."""
    named = (card for card in CARDS if re.search(rf"\b{card.name}\b", device_name))
    return next(named, DEFAULT_CARD)


def _bare(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|dgx|[\s_-]", "", name.lower())


# Where a GPU is to be sized for, none is here and none is named.
DEFAULT_CARD = find_card("H200")
