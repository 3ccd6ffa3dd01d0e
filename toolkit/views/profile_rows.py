"""A profile's calls and tensors, summed into the rows that its tables, plots and explorer show."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from toolkit.errors import ToolkitError
from toolkit.records.profile import ProfileRecord, Role, StepCall

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
TIME_COLUMNS = ("name", "time_ms", "floor_ms", "lost_ms", "flops", "bytes", "launches", "kind", "module", "line")
MEMORY_COLUMNS = ("bytes", "shape", "dtype", "role", "module", "line")
NO_MODULE, NO_LINE = "(no module)", "(no line)"


def call_name(call: StepCall) -> str:
    """A generated kernel's name, or an op with its first inputs: 'mm bf16[64, 512], bf16[512, 8]'."""
    if call.kernel is not None or not call.work.operands:
        return call.name
    shown = [operand for operand in call.work.inputs or call.work.operands if operand.shape][:3]
    return f"{call.name.removeprefix('aten.')} {', '.join(map(str, shown))}".rstrip()


KEYS: dict[str, Callable[[StepCall], str]] = {
    "kernel": call_name,
    "module": lambda call: call.site.layer or NO_MODULE,
    "line": lambda call: str(call.site.place or NO_LINE),
    "kind": lambda call: call.work.kind,
    "phase": lambda call: call.site.phase,
}


@dataclass(frozen=True)
class TimeRow:
    """Calls that share a name, or the waits that share a cause. `kind`, `module` and `line` are where most time is."""

    name: str
    time_ms: float
    floor_ms: float = 0.0
    lost_ms: float = 0.0
    flops: int = 0
    bytes: int = 0
    launches: int = 0
    kind: str = "wait"
    module: str = ""
    line: str = ""
    calls: tuple[StepCall, ...] = field(default=(), repr=False)

    def cells(self) -> list[Any]:
        return [getattr(self, column) for column in TIME_COLUMNS]


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def modules_of(calls: Iterable[StepCall], most: int = 1) -> str:
    """Those with most time, and how many more there are."""
    layers = _by_time(calls, lambda call: call.site.layer)
    return ", ".join(layers[:most]) + f" and {len(layers) - most} more" * (len(layers) > most)


def _by_time(calls: Iterable[StepCall], key: Callable[[StepCall], str]) -> list[str]:
    times = {name: sum(call.time_us for call in group) for name, group in grouped(calls, key).items()}
    return sorted(filter(None, times), key=lambda name: -times[name])


def summed(p: ProfileRecord, name: str, calls: Sequence[StepCall]) -> TimeRow:
    return TimeRow(
        name,
        sum(call.time_us for call in calls) / 1e3,
        sum(p.rates.floor_us(call.work) for call in calls) / 1e3,
        sum(map(p.lost_us, calls)) / 1e3,
        sum(call.work.flops for call in calls),
        sum(call.work.bytes for call in calls),
        sum(len(call.spans) for call in calls),
        _by_time(calls, KEYS["kind"])[0],
        modules_of(calls),
        next(iter(_by_time(calls, lambda call: str(call.site.place or ""))), ""),
        tuple(calls),
    )


def grouped_rows(p: ProfileRecord, calls: Iterable[StepCall], by: str) -> list[TimeRow]:
    """Kernels of two graphs may have one name, and stay apart."""
    groups = grouped((c for c in calls if c.spans), lambda c: (KEYS[by](c), c.kernel if by == "kernel" else None))
    return sorted((summed(p, name, calls) for (name, _), calls in groups.items()), key=lambda row: -row.lost_ms)


def time_rows(p: ProfileRecord, by: str) -> list[TimeRow]:
    """Most lost time first. The waits are rows of their own, whatever the others are summed by."""
    if not isinstance(by, str) or by not in KEYS:
        raise ToolkitError(f"by is {by!r:.40}, but must be one of {', '.join(KEYS)}.")
    rows, waits = grouped_rows(p, p.calls, by), defaultdict(list)
    for wait in p.waits:
        apart = wait.cause != "launches" and by in ("kernel", "line")
        waits[wait.cause, *((wait.site.layer, str(wait.site.place or "")) if apart else ("", ""))].append(wait.time_us)
    for (cause, module, line), times in waits.items():
        rows.append(TimeRow(f"wait: {cause}", sum(times) / 1e3, lost_ms=sum(times) / 1e3, module=module, line=line))
    return sorted(rows, key=lambda row: -row.lost_ms)


def memory_rows(p: ProfileRecord) -> list[list[Any]]:
    return [[a.bytes, a.shape, a.dtype, a.role, a.site.module, str(a.site.place or "")] for a in p.at_peak()]


def bytes_by_role(p: ProfileRecord) -> dict[Role, int]:
    """At the peak, largest first."""
    roles: Counter[Role] = Counter()
    for each in p.at_peak():
        roles[each.role] += each.bytes
    return dict(roles.most_common())
