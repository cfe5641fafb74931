"""Several GPUs and machines, as `profile` projects them from one GPU's rates and those that the user states."""

import re
from dataclasses import dataclass, field, replace

from megatrain_cli.core.rates import ExchangeRates, LinkRates, Rates
from megatrain_cli.core.topology import Topology
from megatrain_cli.errors import InputError

_GB_IN = {"GB": 1.0, "MB": 1e-3, "Gbit": 1 / 8, "Mbit": 1e-3 / 8, "Gbps": 1 / 8, "Mbps": 1e-3 / 8}


@dataclass(frozen=True)
class Projection:
    """The ranks to plan for, and the rates between them that the user gave."""

    topology: Topology = field(default_factory=Topology)
    network_gb_per_s: float | None = None
    gpu_link_gb_per_s: float | None = None

    def rates_of_a_rank(self, alone: Rates, host_copy_gb_per_s: float) -> Rates:
        """A machine's ranks share its memory's bandwidth, and on the CPU its cores."""
        each = self.topology.per_machine
        if alone.link is None:
            copying = alone.device_copy_gb_per_s / each
            rates = replace(alone, matmul_tflops=alone.matmul_tflops / each, device_copy_gb_per_s=copying)
            between = host_copy_gb_per_s / each
        else:
            # A copy within RAM both reads and writes. One GPU has shown that the memory gives at least its own rate.
            up = alone.link.h2d_gb_per_s
            down = alone.link.d2h_gb_per_s
            both = alone.link.duplex_gb_per_s
            share = max(2 * host_copy_gb_per_s, up, down, 2 * both) / each
            link = LinkRates(min(up, share), min(down, share), min(both, share / 2))
            rates = replace(alone, link=link)
            between = link.duplex_gb_per_s
        gpu_link = (self.gpu_link_gb_per_s or between) if each > 1 else None
        return replace(rates, exchange=ExchangeRates(gpu_link, self.network_gb_per_s, self.network_gb_per_s))


def read_projection(gpus: int, machines: int, network: str | None, gpu_link: str | None) -> Projection:
    if machines > 1 and network is None:
        raise InputError("--machines needs the rate of each machine's network. Add it, as in --network 100Gbit/s.")
    if (network is not None and machines == 1) or (gpu_link is not None and gpus == 1):
        raise InputError("--network counts only with --machines above 1, and --gpu-link with --gpus above 1. Add that.")
    return Projection(Topology(gpus, machines), _read_rate("--network", network), _read_rate("--gpu-link", gpu_link))


def _read_rate(flag: str, text: str | None) -> float | None:
    """The case counts, and `Gb` is refused: a byte taken for a bit would be wrong eight times over."""
    if text is None:
        return None
    match = re.fullmatch(rf"([0-9]{{1,9}}(?:\.[0-9]+)?)\s*({'|'.join(_GB_IN)})(?:/s)?", text.strip())
    if match is None or not float(match[1]):
        raise InputError(f"{flag} must be a rate above 0 with its unit, such as 100Gbit/s or 12.5GB/s, not `{text}`.")
    return float(match[1]) * _GB_IN[match[2]]
