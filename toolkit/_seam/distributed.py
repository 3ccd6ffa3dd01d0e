"""The key-value store that torch.distributed's ranks share."""

import torch.distributed as dist


def shared_store(prefix: str) -> "dist.Store":
    """Unlike a collective, it needs no device and has no watchdog, and a rank can give up waiting on it."""
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
