"""Prints how many threads each rank's optimizer gets, on machines of twelve cores."""

from megatrain_cli.distributed.launch import read_launch
from megatrain_cli.distributed.launched import launched_ranks
from megatrain_cli.setup.rank_device import open_rank_device
from megatrain_cli.system import host

if __name__ == "__main__":
    host.usable_cores = lambda *_: 12
    with launched_ranks(read_launch(), print) as ranks:
        threads = ranks.main.gather(open_rank_device("cpu", ranks, print).optimizer_threads)
        if ranks.is_rank_zero:
            print(threads)
