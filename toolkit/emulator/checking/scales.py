"""Holding a result to its own scale. With a fixed atol, anything would pass where the right values are below it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from toolkit.emulator.checking import trials
from toolkit.emulator.checking.examples import plain
from toolkit.emulator.checking.trials import Expectation, Trial, Values
from toolkit.records.check import Tolerance

_SMALL = 0.01  # the scale below which atol shrinks
_PROBES = 3


def scale_of(tensor: Tensor) -> float:
    """The root mean square of the finite values."""
    sizes = _wide(tensor).abs()
    sizes = sizes[sizes.isfinite()]
    if not sizes.numel() or not (largest := float(sizes.max())):
        return 0.0
    return largest * math.sqrt(float((sizes / largest).square().mean()))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def atol(expected: Expectation, tolerance: Tolerance) -> float:
    """The absolute tolerance for one result. It is at most the one that was stated."""
    if not _is_inexact(expected.dtype):
        return tolerance.atol
    scale = max(scale_of(expected.exact), expected.least_scale)
    if scale <= 4 * expected.noise:  # the right value is zero, and what is left of it says nothing
        return tolerance.atol
    info = torch.finfo(expected.dtype)
    # float16 has coarse subnormals, and kernels may flush those of float32 and bfloat16.
    underflow = max(2 * info.eps * info.smallest_normal, min(info.smallest_normal, torch.finfo(torch.float32).tiny))
    share = min(max(tolerance.atol / _SMALL, tolerance.rtol), 0.25)
    return min(tolerance.atol, max(share * scale, 4 * expected.noise, underflow))


def noise(
    trial: Trial,
    reference: Callable[..., Any],
    run_wide: Callable[..., Values | None],
    wide: torch.dtype,
    native: Values,
    exact: Values,
    generator: torch.Generator,
) -> dict[str, float]:
    """The typical error of the reference in the case's own dtypes, beyond the rounding of its result.

    One run can be exact by luck, so small results are measured on neighbouring inputs too. The wide run's inputs move
    a little further, which changes nothing of a real result, and all of one that is only the remains of a cancellation.
    """

    def measured(native: Values, exact: Values) -> dict[str, float]:
        floats = {label: value for label, value in native.items() if _is_inexact(value.dtype) and label in exact}
        return {
            k: scale_of(_wide(v) - _wide(exact[k].to(v.dtype))) for k, v in floats.items() if v.shape == exact[k].shape
        }

    def nudged(tensor: Tensor, dtype: torch.dtype, epsilons: int, generator: torch.Generator) -> Tensor:
        steps = torch.randint(-epsilons, epsilons + 1, tensor.shape, generator=generator, dtype=torch.float64)
        return (tensor.double() * (1 + steps * torch.finfo(dtype).eps)).to(dtype)

    found = measured(native, exact)
    for _ in range(_PROBES * any(0 < scale_of(exact[label]) < _SMALL for label in found)):
        near = plain(trial.call, lambda tensor: nudged(tensor, tensor.dtype, 4, generator))
        try:
            own = trials.evaluate(trial, reference, near)
        except Exception:
            continue  # the inputs have left the reference's domain
        further = run_wide(lambda tensor: nudged(tensor, wide, 64, generator), near) or {}
        found |= {label: max(size, found[label]) for label, size in measured(own, further).items() if label in found}
    return found


def borrow(trial: Trial, example: Trial) -> None:
    """Give a trial at least the example's scales. A single element may be close to zero by chance."""
    for label in trial.expected.keys() & example.expected.keys():
        trial.expected[label] = trial.expected[label]._replace(least_scale=scale_of(example.expected[label].exact))
