"""An op that is its own reference would pass with any backward, so it is also held to finite differences."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from toolkit.emulator.checking import trials
from toolkit.emulator.checking.examples import plain
from toolkit.emulator.checking.trials import CheckTrial
from toolkit.numerics import closeness

_STEPS = (1e-6, 1e-4, 1e-2)  # an op that narrows to float32 inside needs the longer ones


def correct(trial: CheckTrial, op: Callable[..., Any], wide: torch.dtype) -> None:
    """Where differences contradict the op's gradient at every step size, they replace it as what is expected."""
    call = plain(trial.call, lambda tensor: tensor.to(wide))
    centre = trials.outputs_of(plain(call).pass_to(op))

    def slope(i: int, position: int, step: float) -> float:
        step *= max(abs(float(call.tensors[i].view(-1)[position])), 0.01)
        moved = plain(call)
        moved.tensors[i].view(-1)[position] += step
        total = 0.0
        for after, before, seed in zip(trials.outputs_of(moved.pass_to(op)), centre, trial.seeds, strict=True):
            if after.shape != before.shape:
                return math.nan
            if seed is not None:  # an infinity that stays as it was does not count
                total += float((torch.where(after == before, 0.0, after.double() - before.double()) * seed).sum())
        return total / step

    for i, tensor in enumerate(call.tensors):
        if (expected := trial.expected.get(f"gradient {i}")) is None or not tensor.numel():
            continue
        claimed, is_changed = expected.exact.double().flatten().clone(), False
        for position in torch.linspace(0, tensor.numel() - 1, 24).long().unique().tolist():
            if (derivative := _contradiction(partial(slope, i, position), float(claimed[position]))) is not None:
                claimed[position], is_changed = derivative, True
        if is_changed:
            corrected = claimed.view(tensor.shape)
            trial.expected[f"gradient {i}"] = expected._replace(exact=corrected, native=corrected)


def _contradiction(slope: Callable[[float], float], claimed: float) -> float | None:
    """The derivative, where one-sided slopes show beyond doubt that it is not `claimed`."""
    means, bends = [], []
    for step in _STEPS:
        right, left = slope(step), slope(-step)
        means.append((right + left) / 2)
        bends.append(abs(right - left))
        if not math.isfinite(means[-1]) or abs(means[-1] - claimed) <= closeness.SLOPE_RTOL * abs(means[-1]):
            return None
    found, spread = means[1], abs(means[1] - means[2])
    if min(bends[1:]) > closeness.SLOPE_RTOL * abs(found):
        return None  # a kink, where any of several gradients is right
    if spread > closeness.SLOPE_SPREAD * abs(found) or abs(found - claimed) <= 2 * spread:
        return None  # a jump, or a result that is rounded coarsely
    if not found and abs(claimed) <= closeness.SLOPE_ATOL:
        return None  # a slope too small to move the result
    return found
