"""How far apart two results lie. Large tensors are compared in pieces."""

import math
from collections.abc import Sequence

import torch

from toolkit.memory import pieces


def widen(values: torch.Tensor) -> torch.Tensor:
    """Values in a type that all arithmetic supports."""
    return values.float() if values.is_floating_point() and values.itemsize < 4 else values


def typical_size(values: torch.Tensor) -> float:
    """The median magnitude of a sample of the finite, non-zero values. A few huge ones do not move it."""
    sample = widen(values[:: max(1, values.numel() // 65536) | 1].contiguous()).abs()
    sample = sample[sample.isfinite() & (sample > 0)]
    return float(sample.median()) if sample.numel() else 0.0


def root_mean_square(values: torch.Tensor) -> float:
    """Of the finite values."""
    sizes = (piece.abs() if piece.is_complex() else piece for piece in pieces(values.detach()))
    norms = (float(torch.linalg.vector_norm(each.double().nan_to_num(0, 0, 0))) for each in sizes)
    return math.hypot(*norms) / math.sqrt(values.numel() or 1)


def relative_difference(
    got: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
    finite_only: bool = False,
    device: torch.device | None = None,
) -> float:
    """The largest ‖got - expected‖ / ‖expected‖ over pairs of tensors.

    It is infinite if shapes differ, or, unless `finite_only`, if NaNs and infinities do. The pieces are compared on
    `device`, or else where `got` is.
    """
    if [t.shape for t in got] != [t.shape for t in expected]:
        return math.inf
    worst = 0.0
    for ours, theirs in zip(got, expected, strict=True):
        squares = torch.zeros(2, dtype=torch.float64, device=device or ours.device)
        wide = torch.complex128 if ours.is_complex() or theirs.is_complex() else torch.float64
        for a, b in zip(pieces(ours.detach()), pieces(theirs.detach()), strict=True):
            a, b = (each.to(squares.device, non_blocking=squares.is_cuda).to(wide) for each in (a, b))
            change = a - b
            counted = change.isfinite() if finite_only else (a != b) & ~(a.isnan() & b.isnan())
            squares[0] += torch.linalg.vector_norm(torch.where(counted, change, 0)) ** 2
            squares[1] += torch.linalg.vector_norm(torch.where(b.isfinite(), b, 0)) ** 2
        error, size = squares.tolist()
        if error != 0:
            worst = max(worst, math.sqrt(error / size) if size and math.isfinite(error) else math.inf)
    return worst
