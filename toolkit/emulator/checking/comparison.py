"""A form's values against the reference's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from toolkit.emulator.checking import scales
from toolkit.emulator.checking.examples import dtype_name
from toolkit.emulator.checking.trials import CheckTrial, Expectation, Values
from toolkit.numerics import closeness
from toolkit.records.check import ErrorCurve, Tolerance, Verdict

_BINS = 200


@dataclass(frozen=True)
class Limits:
    """`stated` is the op's own tolerance, or the caller's. The caller's binds exactly at the example's dtype."""

    stated: tuple[float, float] | None = None
    source: str = ""
    exactly_for: torch.dtype | None = None
    slack: bool = True

    def of(self, dtype: torch.dtype) -> Tolerance:
        default = closeness.tolerances(dtype)[:2]
        if self.stated is None or not (dtype.is_floating_point or dtype == self.exactly_for):
            return Tolerance(*default, f"the default for {str(dtype).removeprefix('torch.')}")
        rtol, atol = self.stated if dtype == self.exactly_for else map(max, self.stated, default)
        return Tolerance(rtol, atol, self.source)


class Errors(NamedTuple):
    ulp: Tensor
    wrong: Tensor
    outside: Tensor  # of the tolerance, whether or not rounding explains it
    tolerance_ulp: Tensor
    atol: float


def _wide(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.to(torch.complex128).resolve_conj()) if tensor.is_complex() else tensor.double()


def _distance(a: Tensor, b: Tensor) -> Tensor:
    same = (a == b) | (a.isnan() & b.isnan())
    return torch.where(same, 0.0, (a - b).abs().nan_to_num(torch.inf, torch.inf))


def errors(actual: Tensor, expected: Expectation, limits: Limits) -> Errors:
    """Element by element. An integer's ULP is 1."""
    tolerance, dtype = limits.of(actual.dtype), actual.dtype
    got, exact, native = _wide(actual), _wide(expected.exact), _wide(expected.native)
    scale = max(scales.scale_of(expected.exact), expected.least_scale)
    atol = closeness.scaled_atol(expected.dtype, tolerance.rtol, tolerance.atol, scale, expected.noise)
    allowed = atol + tolerance.rtol * exact.abs().nan_to_num(0, 0)
    if not (dtype.is_floating_point or dtype.is_complex):
        equal = (actual == expected.exact.to(dtype)) | (actual == expected.native.to(dtype))
        gap = torch.where(equal, 0.0, _distance(got, exact).clamp(min=1))  # float64 cannot tell all int64 apart
        return Errors(gap, gap > allowed, gap > allowed, allowed, atol)
    info = torch.finfo(dtype)
    # Where terms cancel to nearly zero any error is countless ULP, so values under atol count as that large.
    size = exact.nan_to_num(0, 0, 0).abs()
    least = max(min(tolerance.atol, float(size.mean())), info.smallest_normal)
    ulp = info.eps * size.clamp(least, info.max).log2().floor().exp2()
    gap = _distance(got, exact)
    # No result of this dtype can be closer than the rounded reference, nor finite where it overflows.
    best = _distance(got, _wide(expected.exact.to(dtype))) == 0
    wrong = outside = ~best & (gap > allowed)
    if limits.slack:
        excess = closeness.allowed_for_rounding(_distance(native, exact), size)
        slope, jump = expected.slack or (0.0, 0.0)
        best |= _distance(got, native) <= allowed
        wrong = ~best & (gap > allowed + excess + slope)
        if wrong.sum() * closeness.ELEMENTS_PER_JUMP <= wrong.numel():
            wrong &= gap > allowed + excess + slope + jump
    return Errors(torch.where(best & gap.isinf(), 0.0, gap / ulp), wrong, outside, allowed / ulp, atol)


class Judgement(NamedTuple):
    verdict: Verdict
    worst: Mapping[int, int] = {}  # the size of an axis -> where along it the worst element lies


def judge(trial: CheckTrial, values: Values, limits: Limits) -> Judgement:
    """The first thing that is wrong, or the largest error."""

    def title(label: str) -> str:
        kind, number = label.split()
        if kind == "output":
            return "the output" if "output 1" not in {**values, **trial.expected} else label
        return f"the gradient of tensor {number}" if kind == "gradient" else f"tensor {number}, changed in place,"

    def failed(note: str) -> Judgement:
        return Judgement(Verdict("failed", None, note))

    counts = [sum(label.startswith("output") for label in each) for each in (values, trial.expected)]
    if counts[0] != counts[1]:
        return failed(f"it has {counts[0]} outputs, and the reference {counts[1]}")
    largest, excused, first = 0.0, 0, None
    for label in {**trial.expected, **values}:
        before = trial.call.tensors[int(label.split()[1])] if label.startswith("argument") else None
        if before is not None and trial.fused:
            continue
        actual = values.get(label, before)
        unchanged = None if before is None else Expectation(before, before, before.dtype)
        expected = trial.expected.get(label, unchanged)
        assert actual is not None and expected is not None
        if actual.shape != expected.native.shape:
            return failed(f"{title(label)} has the shape {list(actual.shape)}, not {list(expected.native.shape)}")
        if actual.dtype != expected.dtype:
            return failed(f"{title(label)} has the dtype {dtype_name(actual.dtype)}, not {dtype_name(expected.dtype)}")
        if not actual.numel():
            continue
        found = errors(actual, expected, limits)
        largest = max(largest, float(found.ulp.max()))
        excused += int((found.outside & ~found.wrong).sum())
        if first is None and found.wrong.any():
            worst = torch.unravel_index(torch.where(found.wrong, found.ulp, -1).argmax(), found.ulp.shape)
            index = tuple(int(i) for i in worst)[: actual.ndim]
            got, wanted = (_number(tensor[index].item()) for tensor in (actual, expected.exact))
            share = f"{int(found.wrong.sum())} of {found.wrong.numel()} are wrong"
            if found.atol < limits.of(actual.dtype).atol:
                share += f"; for a result this small, atol is {found.atol:.2g}"
            place = f" at {list(index)}" * bool(index)
            note = f"{title(label)}{place} is {got}, not {wanted} ({share})"
            first = note, dict(zip(actual.shape, index, strict=True))
    if first is None:
        return Judgement(Verdict("ok", largest, excused=excused))
    return Judgement(Verdict("failed", largest, first[0], excused), first[1])


def _number(value: object) -> str:
    return f"{value:.7g}" if isinstance(value, (float, complex)) else str(value)


def curve(trial: CheckTrial, values: Values, skewed: list[Values], limits: Limits) -> ErrorCurve | None:
    """The first float output's error against the input of the same shape, or else against the reference's value."""
    label = next((label for label, value in values.items() if value.is_floating_point() and value.numel()), None)
    if label not in trial.expected or label is None or values[label].shape != trial.expected[label].exact.shape:
        return None
    actual, expected = values[label], trial.expected[label]
    like = [tensor for tensor in trial.call.tensors if tensor.shape == actual.shape and tensor.is_floating_point()]
    x = (like[0] if like else expected.exact).double().flatten()
    finite = x.isfinite() & expected.exact.double().flatten().isfinite()
    if not finite.any():
        return None
    low, width = x[finite].min(), (x[finite].max() - x[finite].min()).clamp(min=1e-300)
    _, bins = ((x[finite] - low) / width * _BINS).long().clamp(0, _BINS - 1).unique(return_inverse=True)

    def binned(series: Tensor, how: str) -> tuple[float, ...]:
        empty = torch.zeros(int(bins.max()) + 1, dtype=torch.float64)
        return tuple(empty.scatter_reduce(0, bins, series.flatten()[finite], how, include_self=False).tolist())

    found = errors(actual, expected, limits)
    extremes = [errors(each[label], expected, limits).ulp for each in skewed]
    allowed = binned(torch.stack(extremes).amax(0), "amax") if extremes else None
    against = "input" if like else "reference value"
    return ErrorCurve(
        against, binned(x, "mean"), binned(found.ulp, "amax"), binned(found.tolerance_ulp, "amax"), allowed
    )
