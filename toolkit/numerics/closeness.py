"""What is close enough. Every tolerance that the toolkit judges by stands here.

Element by element, a result is held to its reference, or to the same kernel under another config. As a whole, a
rewritten kernel is held to the error of Inductor's own, and a tuned function to its default compilation.
"""

from typing import NamedTuple

import torch


class Tolerances(NamedTuple):
    """`rtol` and `atol` hold against a reference, and are those of `torch.testing.assert_close`.

    `reordered` is the relative difference between two configs, which may add up a sum in different orders.
    """

    rtol: float
    atol: float
    reordered: float


_TOLERANCES = {
    torch.float16: Tolerances(1e-3, 1e-5, 2e-3),
    torch.bfloat16: Tolerances(1.6e-2, 1e-5, 1.6e-2),
    torch.float32: Tolerances(1.3e-6, 1e-5, 5e-5),
    torch.float64: Tolerances(1e-7, 1e-7, 1e-11),
    torch.complex64: Tolerances(1.3e-6, 1e-5, 0),
    torch.complex128: Tolerances(1e-7, 1e-7, 0),
}

# How much larger an error may be than the one that rounding alone was seen to cause.
_GROWTH = 1.5
# The relative error that `approximate=True` lets a rewrite add.
APPROXIMATION_ERROR = 1e-3
# Each kernel has been checked closely by itself. Rounding differences grow through a deep model, so this is wide.
WHOLE_FUNCTION_DIFFERENCE = 0.1
# A result that one rounding of the inputs moves this far may be all rounding. If so, it may move by this share of a
# typical result.
ONLY_ROUNDING, NEGLIGIBLE_SHARE = 0.5, 0.02
# Below this scale, which is the root mean square of a result, its atol shrinks.
SMALL_SCALE = 0.01
# One element in this many may fall on the other side of a jump. More than that means another rule for ties.
ELEMENTS_PER_JUMP = 4096
# How much further a sum of many terms may move than the rounding of its inputs explains.
SUM_GROWTH = 16
# How closely a gradient must agree with finite differences, and those of two step sizes with each other.
SLOPE_RTOL, SLOPE_ATOL, SLOPE_SPREAD = 5e-3, 1e-6, 5e-2


def tolerances(dtype: torch.dtype) -> Tolerances:
    """Integers must be equal. An 8-bit float must equal its reference, and may differ by a step between configs."""
    return _TOLERANCES.get(dtype, Tolerances(0.0, 0.0, torch.finfo(dtype).eps if dtype.is_floating_point else 0.0))


def scaled_atol(dtype: torch.dtype, rtol: float, atol: float, scale: float, noise: float) -> float:
    """At most `atol`, for a result of this scale whose reference has rounding errors of about `noise`."""
    # Where the right value is zero, what is left of it says nothing.
    if not (dtype.is_floating_point or dtype.is_complex) or scale <= 4 * noise:
        return atol
    info = torch.finfo(dtype)
    # float16 has coarse subnormals, and kernels may flush those of float32 and bfloat16.
    underflow = max(2 * info.eps * info.smallest_normal, min(info.smallest_normal, torch.finfo(torch.float32).tiny))
    share = min(max(atol / SMALL_SCALE, rtol), 0.25)
    return min(atol, max(share * scale, 4 * noise, underflow))


def allowed_for_rounding(error: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
    """From the reference's own error at each element. Where that is large, float64 means something else to it."""
    return 2 * torch.where(error < (size + size.mean()) / 16, error, 0.0)


def input_rounding(dtype: torch.dtype) -> float:
    """The relative change of an input that stands for a kernel's rounding errors."""
    return {1: 0, 2: 1}.get(dtype.itemsize, 2) * torch.finfo(dtype).eps


def allowed_between_configs(dtype: torch.dtype, relative: float, typical: float, noise: float) -> float:
    """The absolute difference allowed beside `relative`, for results of a typical size that move by `noise` anyway."""
    info = torch.finfo(dtype)
    subnormal_step = info.tiny * info.eps if relative else 0.0  # one that rounds the other way moves by a whole step
    return relative * typical + 4 * noise + subnormal_step


def allowed_error(dtype: torch.dtype, inductors_error: float, approximation: float) -> float:
    """How far a rewrite's result may lie from float64. Below one rounding of the arithmetic, all is noise."""
    rounding = torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps
    return max(_GROWTH * inductors_error, rounding) + approximation


def allowed_for_pass(narrowest: torch.dtype, original_error: float, approximation: float) -> float:
    """How far what a pass puts in may lie from float64. `narrowest` is the least precise type of the original.

    Fused kernels round to that type once more or less, and add up float32 sums in another order.
    """
    roundings = {torch.float32: 16, torch.float64: 16}.get(narrowest, 0.75)
    return max(2 * original_error, roundings * torch.finfo(narrowest).eps) + approximation


def allowed_drift(noise: float, rounding: float = 0.0) -> float:
    """How far a tuned function's result may move from the default's.

    `noise` is the difference between two default runs, and `rounding` what moving the inputs by one step does.
    """
    return WHOLE_FUNCTION_DIFFERENCE + 2 * noise + _GROWTH * rounding
