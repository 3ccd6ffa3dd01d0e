"""Reading `torch.profiler`'s trace, as Chrome's JSON events: what the GPU ran for each scope of the host."""

import bisect
import difflib
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

from toolkit.records.profile import GpuSpan

SCOPE = "toolkit scope "
Event = Mapping[str, Any]
# The names of copies and fills say which kind of memory they touch, and that changes inside a CUDA graph.
_NAMES = {"gpu_memcpy": "Memcpy", "gpu_memset": "Memset"}
_SYNCS = ("DeviceSynchronize", "StreamSynchronize", "EventSynchronize")


@dataclass
class ScopeEvents:
    """What the host launched inside one scope. With `syncs`, it then waited for the GPU.

    `unlinked` are kernels whose launch the profiler did not record, and that followed one from this scope.
    `most_bytes` is the most that the allocator had handed out at any time in it.
    """

    spans: list[GpuSpan] = field(default_factory=list)
    unlinked: list[GpuSpan] = field(default_factory=list)
    syncs: bool = False
    most_bytes: int = 0


def by_scope(events: Iterable[Event], device: tuple[int, int]) -> dict[int, ScopeEvents]:
    """By the number in each scope's name. What lies between two scopes goes with the earlier one.

    `device` is a type and an index, as the allocator's events have them.
    """
    ordered = sorted((event for event in events if event.get("ph") in ("X", "i")), key=lambda event: event["ts"])
    scopes = [e for e in ordered if e.get("cat") == "user_annotation" and e["name"].startswith(SCOPE)]
    starts, numbers = [e["ts"] for e in scopes], [int(e["name"].removeprefix(SCOPE)) for e in scopes]
    found = {number: ScopeEvents() for number in numbers}
    launched_in: dict[int, ScopeEvents] = {}
    totals: list[tuple[float, int]] = []
    for event in ordered:
        args, at = event.get("args", {}), bisect.bisect(starts, event["ts"]) - 1
        if event["name"] == "[memory]" and (args["Device Type"], args["Device Id"]) == device:
            totals += [(float("-inf"), args["Total Allocated"] - args["Bytes"])] * (not totals)
            totals.append((event["ts"], args["Total Allocated"]))
        elif event.get("cat") in ("cuda_runtime", "cuda_driver") and at >= 0:
            launched_in[args["correlation"]] = found[numbers[at]]
            found[numbers[at]].syncs |= event["name"].endswith(_SYNCS)
    launches = sorted(launched_in)
    for event in ordered:  # the GPU's clock may put a kernel before its own launch
        if event.get("cat") in ("kernel", *_NAMES) and launches:
            span, launch = (
                GpuSpan(_NAMES.get(event["cat"]) or event["name"], event["ts"], event["dur"]),
                event["args"]["correlation"],
            )
            scope = launched_in[launches[max(0, bisect.bisect(launches, launch) - 1)]]
            (scope.spans if launch in launched_in else scope.unlinked).append(span)
    times = [time for time, _ in totals]
    for number, scope_event in zip(numbers, scopes if totals else (), strict=False):
        first, last = (bisect.bisect(times, scope_event["ts"] + part) for part in (0, scope_event["dur"]))
        found[number].most_bytes = max(found[number].most_bytes, *(total for _, total in totals[first - 1 : last]))
    return found


def typical_step(steps: Sequence[Sequence[GpuSpan]], step_us: float) -> list[GpuSpan]:
    """The spans of the median step, from 0 to `step_us`. The first of `steps` only says where the second starts.

    The profiler slows the host, so the gaps are scaled to add up to the wait of a step that was timed without it.
    """
    laid_out = [_from(max(span.end_us for span in earlier), later) for earlier, later in pairwise(steps)]
    busy = [sum(span.time_us for span in spans) for spans in laid_out]
    spans = laid_out[busy.index(statistics.median_low(busy))]
    gaps, end = [], 0.0
    for span in spans:
        gaps.append(max(0.0, span.start_us - end))
        end = max(end, span.end_us)
    wait = max(0.0, step_us - (end - sum(gaps)))
    scaled = [gap * wait / sum(gaps) for gap in gaps] if any(gaps) else [wait, *gaps[1:]]
    shifts = accumulate(new - old for new, old in zip(scaled, gaps, strict=True))
    return [replace(span, start_us=span.start_us + shift) for span, shift in zip(spans, shifts, strict=True)]


def _from(start_us: float, spans: Sequence[GpuSpan]) -> list[GpuSpan]:
    start_us = min(start_us, *(span.start_us for span in spans))
    return sorted((replace(span, start_us=span.start_us - start_us) for span in spans), key=lambda span: span.start_us)


def owners(traced: Mapping[int, ScopeEvents], timed: Sequence[GpuSpan]) -> list[int | None]:
    """For each span of an untraced step, the scope that launched its counterpart in a traced one.

    Both launch the same kernels in the same order, under CUDA graphs too, but for a few such as copies of inputs.
    """
    known = sorted(((span.start_us, span.name, at) for at, scope in traced.items() for span in scope.spans))
    names, wanted = [name for _, name, _ in known], [span.name for span in timed]
    found: list[int | None] = [None] * len(timed)
    for before, after, size in difflib.SequenceMatcher(None, names, wanted, autojunk=False).get_matching_blocks():
        found[after : after + size] = [at for _, _, at in known[before : before + size]]
    return found
