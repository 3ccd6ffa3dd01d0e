"""Running on the CPU (or on meta tensors) what a program asks of "cuda"."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten


class OnHost(TorchDispatchMode):
    """Redirects `device="cuda"`, and stands in for ops that only a GPU has. `touch` sees each tensor an op gets."""

    supports_higher_order_operators = True

    def __init__(self, where: str, touch: Callable[[Tensor], None] | None = None) -> None:
        super().__init__()
        self.where, self.touch = torch.device(where), touch

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self._redirect, (args, kwargs or {}))
        if op in _ATTENTION and self.where.type != "meta":
            return _attention(op, args, kwargs)
        if getattr(op, "overloadpacket", None) in _PRODUCTS and self.where.type != "meta":
            return _in_float32(op, args, kwargs)
        if self.where.type == "meta" and any(isinstance(t, Tensor) and t.is_meta for t in tree_leaves(args)):
            if op is aten._to_copy.default:  # `.cpu()` has nothing to copy
                kwargs["device"] = self.where
            args, kwargs = tree_map(lambda t: t.to("meta") if isinstance(t, Tensor) and t.ndim else t, (args, kwargs))
        return op(*args, **kwargs)

    def _redirect(self, value: Any) -> Any:
        if self.touch and isinstance(value, Tensor):
            self.touch(value)
        return self.where if isinstance(value, torch.device) and value.type == "cuda" else value


def active() -> OnHost:
    """The mode that the calling code runs under."""
    return next(mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, OnHost))


_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward}
_HALVES = (torch.float16, torch.bfloat16)


def _in_float32(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A GPU sums a half-precision product in float32 too, and most CPUs take minutes over one that is not widened."""
    dtypes = {t.dtype for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)}
    if len(dtypes) != 1 or (dtype := dtypes.pop()) not in _HALVES or "dtype" in op._overloadname:
        return op(*args, **kwargs)
    out = kwargs.pop("out", None)
    wide = op.overloadpacket(*tree_map_only(Tensor, Tensor.float, args), **kwargs)
    return tree_map_only(Tensor, lambda t: t.to(dtype), wide) if out is None else out.copy_(wide)


_ATTENTION = {
    getattr(aten, f"_scaled_dot_product_{backend}_attention{direction}").default
    for backend in ("flash", "efficient", "cudnn")
    for direction in ("", "_backward")
}


def _attention(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Any fused attention op, forward or backward, in float32 and in the layouts that the GPU returns."""
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    if given["query"].is_meta:
        return op(*args, **kwargs)
    if given.get("dropout_p"):
        raise NotImplementedError("Attention dropout draws the GPU's own random numbers. Set dropout_p=0.")
    like = op(*tree_map(lambda t: t.to("meta") if isinstance(t, Tensor) else t, args), **kwargs)
    outputs = [
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype).zero_() if isinstance(t, Tensor) else t for t in like
    ]
    q, k, v = (given[name].float() for name in ("query", "key", "value"))
    k, v = (t.repeat_interleave(q.size(1) // t.size(1), 1) for t in (k, v))
    scale = q.size(-1) ** -0.5 if given.get("scale") is None else given["scale"]
    scores = q @ k.mT * scale
    if given.get("attn_bias") is not None:
        scores += given["attn_bias"]
    if given.get("is_causal"):
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    weights = aten._safe_softmax(scores, -1)
    grad = next((given[name].float() for name in ("grad_out", "grad_out_") if name in given), None)
    if grad is None:
        outputs[0].copy_(weights @ v)
        if outputs[1] is not None and outputs[1].numel():  # one backend pads its rows, and one adds a dimension
            outputs[1].flatten(2)[..., : q.size(2)] = scores.logsumexp(-1)
        return tuple(outputs)
    by_weight = grad @ v.mT
    by_score = weights * (by_weight - (by_weight * weights).sum(-1, keepdim=True))
    for out, value in zip(outputs, (by_score @ k * scale, by_score.mT @ q * scale, weights.mT @ grad), strict=False):
        out.copy_(value.unflatten(1, (out.size(1), -1)).sum(2))
    if len(outputs) > 3 and outputs[3] is not None:
        outputs[3].copy_(by_score)
    return tuple(outputs)
