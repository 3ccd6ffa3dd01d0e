"""Whether rounding explains an error: by the result's dtype, by eager's own error, or by rounding at random.

The last is Monte Carlo arithmetic. The float64 reference runs again with each inexact result moved by about one
rounding, and an element that moves as far as the kernel's did is excused. That covers cancellation, near ties and
jumps with no rule for any op.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from toolkit.memory import pieces
from toolkit.numerics.distances import typical_size

# How much larger an error may be than that of eager or of random rounding: in one element, and in the norm.
_ELEMENT_GROWTH, _NORM_GROWTH = 4, 3
_MOST_SAMPLES, _MOST_SUSPECTS = 16, 1 << 16
_CPU_PIECE = 1 << 20
_FEWEST_FOR_A_NORM = 16
# A kernel's float32 functions and sums are off by a few ULP.
_FLOAT32_ULP = 16


@dataclass(frozen=True)
class Distance:
    """Sums of squares, so that several tensors can count as one. For integers they are counts of elements."""

    error: float = 0.0
    size: float = 0.0
    is_count: bool = False

    @property
    def relative(self) -> float:
        """‖got - exact‖ over the larger of the two norms, or the share of integers that differ."""
        share = self.error / self.size if self.size else math.inf if self.error else 0.0
        return share if self.is_count else math.sqrt(share)

    def __add__(self, other: "Distance") -> "Distance":
        return Distance(self.error + other.error, self.size + other.size)


def distance(got: Tensor, exact: Tensor) -> Distance:
    """A NaN or an infinity counts as right where `exact` rounds to the same, and otherwise as infinitely wrong."""
    if not got.is_floating_point():
        return Distance(float((got != exact).sum()), got.numel(), is_count=True)
    sums = torch.zeros(3, dtype=torch.float64, device=got.device)
    for ours, theirs in _pairs(got, exact):
        a, b = ours.double(), theirs.double()
        norms = torch.stack([torch.linalg.vector_norm(t) for t in (a - b, a, b)])
        if not norms.isfinite().all():
            finite = a.isfinite() & b.isfinite()
            norms = torch.stack([torch.linalg.vector_norm(t.where(finite, 0)) for t in (a - b, a, b)])
            norms[0] += 0 if (finite | same(a, b.to(got.dtype).double())).all() else math.inf
        sums += norms**2
    error, *sizes = sums.tolist()
    return Distance(error, max(sizes))


def same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def unit(dtype: torch.dtype) -> float:
    """The relative error of one operation in this dtype."""
    return torch.finfo(dtype).eps * (0.5 if dtype.itemsize < 4 else _FLOAT32_ULP)


def _pieces(values: Tensor) -> tuple[Tensor, ...]:
    """A CPU is several times faster on pieces that its allocator can reuse."""
    if not values.is_cpu:
        return pieces(values)
    longest = max(range(values.ndim), key=values.size, default=0)
    return values.chunk(-(-values.numel() // _CPU_PIECE), longest) if values.numel() > _CPU_PIECE else (values,)


def _pairs(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching pieces, cut as the first tensor is."""
    if all(tensor.is_contiguous() for tensor in tensors):
        tensors = tuple(tensor.view(-1) for tensor in tensors)
    return zip(*map(_pieces, tensors), strict=True)


def jittered(values: Tensor, dtype: torch.dtype, sample: int, rounds: bool = False) -> Tensor:
    """Each value moved by up to one rounding in `dtype`. Equal values move alike, so ties stay ties.

    With `rounds` the result is then rounded to `dtype`, and what that holds exactly stays as it is.
    """
    result = torch.empty_like(
        values, dtype=torch.promote_types(values.dtype, torch.float32) if rounds else values.dtype
    )
    for out, piece in _pairs(result, values):
        wide = piece.double()
        bits = (wide.view(torch.int64) + sample * 0x2545F4914F6CDD1D % 2**63).mul_(0x5851F42D4C957F2D)
        bits.bitwise_xor_(bits >> 31).mul_(0x14057B7EF767814F)
        moved = bits.double().mul_(unit(dtype) / 2**63).add_(1).mul_(wide)
        out.copy_(wide.where(wide.to(dtype).double() == wide, moved.to(dtype).double()) if rounds else moved)
    return result


def is_explained(got: Tensor, exact: Tensor, eager: Tensor, at_random: Callable[[int], Tensor]) -> bool:
    """Whether `got` is `exact` but for rounding. `at_random(n)` is the nth reference with random rounding."""
    flat, wide, theirs = (t.reshape(-1) for t in (got, exact, eager))
    where, excess = _suspects(flat, wide, theirs)
    error = allowed = 0.0
    if got.is_floating_point() and got.numel() >= _FEWEST_FOR_A_NORM:
        error = distance(got, exact).relative
        error = error if math.isfinite(error) else 0.0  # the elements speak for that
        if error > (allowed := _NORM_GROWTH * unit(got.dtype) / 2):
            allowed = max(allowed, _NORM_GROWTH * distance(eager, exact).relative)
    for sample in range(1, _MOST_SAMPLES + 1):
        if not len(where) and error <= allowed:
            return True
        other = at_random(sample).reshape(-1)
        if got.is_floating_point():
            step = max(1, len(wide) // 65536) | 1
            usual = typical_size(other[::step].double() - wide[::step].double())
            now, before = other[where].double(), wide[where].double()
            moved = (now - before).abs().nan_to_num(math.inf, math.inf).masked_fill(same(now, before), 0)
            remains = excess > _ELEMENT_GROWTH * (moved + usual)
            if error > allowed:
                allowed = max(allowed, _NORM_GROWTH * distance(other, wide).relative)
        else:
            remains = other[where] == wide[where]
        where, excess = where[remains], excess[remains]
    return not len(where) and error <= allowed


def _suspects(got: Tensor, exact: Tensor, eager: Tensor) -> tuple[Tensor, Tensor]:
    """The places that neither the dtype nor eager's error explains, and by how much. Of very many, a sample."""
    places, excesses, start = [], [], 0
    for ours, wide, theirs in _pairs(got, exact, eager):
        if got.is_floating_point():
            ours, wide = ours.double(), wide.double()
            excess = (ours - wide).abs_().sub_(wide.abs(), alpha=2 * unit(got.dtype)).sub_(_underflow(got.dtype))
            found = (~(excess <= 0)).nonzero().flatten()
            a, b, c = ours[found], wide[found], theirs[found].double()
            excess = (excess[found] - 2 * (c - b).abs().nan_to_num(0, 0)).nan_to_num(math.inf, math.inf)
            remains = (excess > 0) & ~(same(a, b.to(got.dtype).double()) | same(a, c))
            found, excess = found[remains], excess[remains]
        else:
            found = ((ours != wide) & (wide == theirs)).nonzero().flatten()
            excess = torch.ones_like(found)
        step = max(1, len(found) // _MOST_SUSPECTS)
        places.append(found[::step] + start)
        excesses.append(excess[::step])
        start += len(ours)
    return torch.cat(places), torch.cat(excesses)


def _underflow(dtype: torch.dtype) -> float:
    """float16 has coarse subnormals, and kernels may flush those of float32 and bfloat16."""
    info = torch.finfo(dtype)
    return max(info.tiny * info.eps, min(info.tiny, torch.finfo(torch.float32).tiny))


def allowed_between_graphs(dtype: torch.dtype, norm: float, noise: float) -> float:
    """How far two graphs for a model in `dtype` may lie apart in float64, where float32's rounding moves by `noise`."""
    return unit(dtype) * norm + _ELEMENT_GROWTH * noise
