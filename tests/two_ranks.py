"""Two real ranks on gloo, as forks, which have Inductor imported already."""

import os

import torch.distributed as dist

from toolkit._seam.inductor import setup
from toolkit.processes import isolated_map


def join(folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)


def on_two_ranks(work):
    setup.warm_up()
    results = isolated_map(work, [0, 1], workers=2, timeout_s=400)
    for result in results:
        if isinstance(result, Exception):
            raise AssertionError(getattr(result, "details", "")) from result
    return results
