"""Ops that real models call, and that a child which stands in for a GPU cannot simply run on the CPU."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from toolkit._seam.fake_gpu.host import OnHost

_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")


class StandInOps(OnHost):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _needs_other_ranks(op, args):
            raise NotImplementedError(
                f"{op} needs the other ranks, which a forked child cannot reach. "
                "Pass the part of the function between two collectives."
            )
        if op is torch.ops.aten.histc.default and not args[0].is_floating_point():  # only a GPU counts integers
            values = self._redirect(args[0])
            return op(values.double(), *args[1:], **(kwargs or {})).to(values.dtype)
        return super().__torch_dispatch__(op, types, args, kwargs)


def _needs_other_ranks(op: Any, args: Any) -> bool:
    """A process group's threads do not come along into a fork, so a collective there would wait for ever."""
    if getattr(op, "namespace", None) not in _COLLECTIVES or op.__name__.startswith(("wait_", "_wrap_")):
        return False
    has_values = any(isinstance(t, torch.Tensor) and not t.is_meta for t in tree_leaves(args))
    return has_values and torch.distributed.get_backend() != "fake"
