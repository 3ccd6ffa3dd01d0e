"""The gradient of `clamp`. What it is at a bound differs between versions of torch, so it is measured on import."""

import functools
import operator
from typing import Any

import torch

from toolkit._seam.inductor.lowering import dispatch
from toolkit.lowering.dtypes import Strength
from toolkit.lowering.values import FUNCTIONS, Value


def _slope_at_bound(is_tensor: bool) -> float:
    with dispatch.outside_any_trace(), torch.inference_mode(False), torch.enable_grad():
        x = torch.ones((), dtype=torch.float32, device="cpu", requires_grad=True)
        backward: Any = x.clamp(min=x.detach() if is_tensor else 1.0).grad_fn
        # The node is called directly, since a process that has run autograd's engine cannot fork and run it again.
        grads = backward(x.detach())
        return (grads[0] if is_tensor else grads).item()


# Measured on import, since autograd is switched off inside an op.
_PASSES_AT_NUMBER = _slope_at_bound(is_tensor=False) == 1
_SHARES_WITH_TENSOR = _slope_at_bound(is_tensor=True) == 0.5


def gradients(has_low: bool, has_high: bool, grad: Value, x: Value, *bounds: Value) -> list[Any]:
    """The gradients of `x` and of each bound that is given."""
    where = FUNCTIONS["where"]
    sides = [operator.lt] * has_low + [operator.gt] * has_high
    beyond = [side(x, bound) for side, bound in zip(sides, bounds, strict=True)]
    are_numbers = all(bound.expr.strength == Strength.NUMBER for bound in bounds)
    if are_numbers or not _SHARES_WITH_TENSOR:
        is_closed = _PASSES_AT_NUMBER or not are_numbers
        tests = [operator.ge if is_closed else operator.gt] * has_low
        tests += [operator.le if is_closed else operator.lt] * has_high
        inside = functools.reduce(operator.and_, [test(x, bound) for test, bound in zip(tests, bounds, strict=True)])
        if len(bounds) == 2:
            beyond = [beyond[0] & (bounds[0] < bounds[1]), beyond[1] | (bounds[1] < bounds[0])]
        return [where(condition, grad, 0) for condition in (inside, *beyond)]
    if len(bounds) == 1:
        share = where(x == bounds[0], grad * 0.5, grad)
        return [where(beyond[0], 0, share), where(sides[0](bounds[0], x), 0, share)]
    low, high = bounds
    share = where(((x == low) | (x == high)) & (low < high), grad * 0.5, grad)
    return [
        where(beyond[0] | beyond[1], 0, share),
        where(((x < low) & (low <= high)) | ((x == low) & (low < high)), share, 0),
        where(((x > high) & (low <= high)) | ((x == high) & (low < high)) | (high < low), share, 0),
    ]
