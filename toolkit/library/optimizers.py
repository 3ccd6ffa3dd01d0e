"""An optimiser's step as one op, which updates its tensors in place."""

import math
from typing import Any

import toolkit as tk
from toolkit import ops


@tk.pointwise(mutates=("param", "exp_avg", "exp_avg_sq"))
def adamw_step(
    param: Any,
    exp_avg: Any,
    exp_avg_sq: Any,
    grad: Any,
    step: Any,
    lr: Any,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
) -> Any:
    """One step of `torch.optim.AdamW`, on tensors or lists of them. Those of 16 bits are rounded stochastically.

    `step` counts from 1. Pass it and `lr` as tensors, so that a new value compiles nothing.

    >>> torch.compile(adamw_step)(params, exp_avgs, exp_avg_sqs, grads, step, lr)
    """
    mean = beta1 * exp_avg + (1 - beta1) * grad
    square = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    first, second = (-ops.expm1(step * math.log(beta)) if beta else 1.0 for beta in (beta1, beta2))
    # 1 / (sqrt(square / second) + eps) from reciprocal roots, each a single instruction on a GPU.
    inverse = ops.rsqrt(square + 2.0**-126)
    root = ops.rsqrt(ops.rsqrt(second) + eps * inverse)
    new = param * (1 - lr * weight_decay) - lr / first * mean * inverse * root * root
    pairs = (new, param), (mean, exp_avg), (square, exp_avg_sq)
    return tuple(ops.cast(value, old.dtype, rounding="stochastic") for value, old in pairs)
