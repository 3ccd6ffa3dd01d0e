"""Running on the CPU (or on meta tensors) what a program asks of "cuda"."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from toolkit._seam.fake_gpu import dispatch
from toolkit._seam.tensors import map_tensors, tensors_in
from toolkit.compiler.fake_gpu import fused_attention

aten = torch.ops.aten
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward}
_HALVES = (torch.float16, torch.bfloat16)


class OnHost(dispatch.RedirectCuda):
    """Stands in for the ops that only a GPU has, or that are slow without one. `fetch` gets each tensor of each op."""

    def __init__(self, device: str, fetch: Callable[[Tensor], None] = lambda tensor: None) -> None:
        super().__init__(device)
        self.fetch = fetch

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if call := dispatch.random_call_in(op, args, kwargs):
            return self._run_twice_alike(call)
        tensors = tensors_in((args, kwargs))
        if _is_collective(op) and not all(t.is_meta for t in tensors) and torch.distributed.get_backend() != "fake":
            # A process group's threads do not come along into a fork, so the op would wait for ever.
            raise NotImplementedError(
                f"{op} needs the other ranks, which a forked child cannot reach. "
                "Pass the part of the function between two collectives."
            )
        for tensor in tensors:
            self.fetch(tensor)
        if op is aten.histc.default and not args[0].is_floating_point():  # only a GPU counts integers
            return op(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
        if self.device.type == "meta":
            if any(tensor.is_meta for tensor in tensors_in(args)):
                if op is aten._to_copy.default:  # `.cpu()` has nothing to copy
                    kwargs["device"] = self.device
                args, kwargs = map_tensors(lambda t: t.to("meta") if t.ndim else t, (args, kwargs))
        elif op in fused_attention.OPS:
            return fused_attention.on_host(op, args, kwargs)
        elif getattr(op, "overloadpacket", None) in _PRODUCTS:
            return _in_float32(op, args, kwargs)
        return op(*args, **kwargs)

    def _run_twice_alike(self, call: dispatch.RandomCall) -> Any:
        """A CUDA generator's state has 16 bytes. Here they hold a seed for the CPU's."""
        state = torch.randint(2**62, (2,), device="cpu").view(torch.uint8) if call.saves else call.state
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0 if state.is_meta else int(state.view(torch.int64)[0]))
            result = self.run(call.op, call.args, call.kwargs)
        return (state, result) if call.saves else result


def _is_collective(op: Any) -> bool:
    return op.namespace in _COLLECTIVES and not op.__name__.startswith(("wait_", "_wrap_"))


def _in_float32(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A GPU sums a half-precision product in float32 too, and most CPUs take minutes over one that is not widened."""
    if "dtype" in op.__name__:  # only a GPU has `out_dtype=`, which is the last argument
        return op.overloadpacket(*(t.to(args[-1]) for t in args[:-1]), **kwargs)
    dtypes = {t.dtype for t in tensors_in((args, kwargs))}
    if len(dtypes) != 1 or (dtype := dtypes.pop()) not in _HALVES:
        return op(*args, **kwargs)
    out = kwargs.pop("out", None)
    wide = op.overloadpacket(*map_tensors(Tensor.float, args), **kwargs)
    return map_tensors(lambda t: t.to(dtype), wide) if out is None else out.copy_(wide)
