"""What the rules share: making a finding of some calls, and what is at stake in it."""

from collections.abc import Callable, Iterable, Sequence

from toolkit.records.kernel import Finding
from toolkit.records.profile import Allocation, ProfileRecord, StepCall, memory_curve
from toolkit.views.plain import cell
from toolkit.views.profile_rows import modules_of


def time_us(calls: Iterable[StepCall]) -> float:
    return sum(call.time_us for call in calls)


def taking(calls: Sequence[StepCall]) -> str:
    """'4.2 ms in layers.*.mlp'."""
    modules = modules_of(calls, most=2)
    return f"{cell(time_us(calls) / 1e3)} ms{f' in {modules}' * bool(modules)}"


def about(code: str, calls: Sequence[StepCall], stake_us: float, cause: str, advice: str) -> Finding:
    """It points at the slowest of the calls."""
    worst = max(calls, key=lambda call: call.time_us)
    kernel = None if worst.kernel is None else worst.name
    stake_ms = max(0.0, stake_us) / 1e3
    return Finding(code, cause, advice, kernel, worst.graph or None, place=worst.site.place, at_stake_ms=stake_ms)


def peak_without_gb(p: ProfileRecord, is_gone: Callable[[Allocation], bool]) -> float:
    """How much lower the peak would be without some tensors. It may then lie elsewhere in the step."""
    rest = memory_curve((each for each in p.allocations if not is_gone(each)), len(p.calls))
    return (p.peak_bytes - max(rest)) / 1e9
