"""Holding a result to its own scale. With a fixed atol, anything would pass where the right values are below it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from toolkit.emulator.checking import trials
from toolkit.emulator.checking.examples import plain
from toolkit.emulator.checking.trials import CheckTrial, Values
from toolkit.numerics import closeness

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


def noise(
    trial: CheckTrial,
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
        floats = {k: v for k, v in native.items() if (v.is_floating_point() or v.is_complex()) and k in exact}
        alike = {label: value for label, value in floats.items() if value.shape == exact[label].shape}
        return {label: scale_of(_wide(v) - _wide(exact[label].to(v.dtype))) for label, v in alike.items()}

    def nudged(tensor: Tensor, dtype: torch.dtype, epsilons: int, generator: torch.Generator) -> Tensor:
        steps = torch.randint(-epsilons, epsilons + 1, tensor.shape, generator=generator, dtype=torch.float64)
        return (tensor.double() * (1 + steps * torch.finfo(dtype).eps)).to(dtype)

    found = measured(native, exact)
    for _ in range(_PROBES * any(0 < scale_of(exact[label]) < closeness.SMALL_SCALE for label in found)):
        near = plain(trial.call, lambda tensor: nudged(tensor, tensor.dtype, 4, generator))
        try:
            own = trials.evaluate(trial, reference, near)
        except Exception:
            continue  # the inputs have left the reference's domain
        further = run_wide(lambda tensor: nudged(tensor, wide, 64, generator), near) or {}
        found |= {label: max(size, found[label]) for label, size in measured(own, further).items() if label in found}
    return found


def adopt_scales(trial: CheckTrial, example: CheckTrial) -> None:
    """Give a trial at least the example's scales. A single element may be close to zero by chance."""
    for label in trial.expected.keys() & example.expected.keys():
        trial.expected[label] = trial.expected[label]._replace(least_scale=scale_of(example.expected[label].exact))
