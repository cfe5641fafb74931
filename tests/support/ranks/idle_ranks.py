"""Under torchrun: ranks that outlast their process groups' timeout, and print how long torchrun would let them stop."""

import time
from datetime import timedelta

from megatrain_cli.cli.common import show_failure
from megatrain_cli.distributed import launched
from megatrain_cli.distributed.launch import read_launch

if __name__ == "__main__":
    launched._NO_TIMEOUT = timedelta(seconds=5)
    with launched.launched_ranks(read_launch(), show_failure) as ranks:
        time.sleep(8)
        if ranks.is_rank_zero:
            print(ranks.seconds_to_stop)
