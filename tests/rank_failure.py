"""A task that fails on one rank. It is separate from rank_work.py, whose imports would slow down each worker."""

import time

from sfodkit.errors import SfodkitError
from sfodkit.runtime import distributed
from sfodkit.runtime.launcher import launch_distributed


@launch_distributed
def fail_on_rank_one(device):
    if distributed.get_rank():
        raise SfodkitError("error on rank 1")
    time.sleep(600)
