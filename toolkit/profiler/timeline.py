"""Laying a step's calls out in time, from a roofline or from a trace, and saying why the GPU waits between them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from toolkit.records.compilation import GraphBreak
from toolkit.records.profile import GpuSpan, Site, StepCall, Wait, WaitCause
from toolkit.records.roofline import Rates

# What the host takes to launch a Triton kernel, to call an ATen op, and to enter a compiled graph.
HOST_KERNEL_US, HOST_OP_US, HOST_GRAPH_US = 10.0, 20.0, 100.0


def simulated(calls: Sequence[StepCall], rates: Rates, cuda_graphs: bool) -> tuple[list[StepCall], float]:
    """The calls with their estimated spans, and the time of a step among others, as the host runs ahead of the GPU."""
    host = gpu = begin = 0.0
    for _ in range(3):
        begin, placed, graph = gpu, [], ""
        for call in calls:
            host += HOST_GRAPH_US * (call.graph not in (graph, ""))
            graph = call.graph
            host += 0 if cuda_graphs and graph else HOST_OP_US if call.kernel is None else HOST_KERNEL_US
            span = GpuSpan(call.name, max(host, gpu) - begin, rates.estimate_us(call.work))
            gpu = begin + span.end_us
            host = gpu if call.syncs else host
            placed.append(replace(call, spans=(span,)))
    return placed, gpu - begin


def waits_between(calls: Sequence[StepCall], breaks: Mapping[int, GraphBreak]) -> Iterator[Wait]:
    """Each gap before a span. `breaks` has what ended each graph, by the graph's number."""
    spans = sorted(((span, at) for at, call in enumerate(calls) for span in call.spans), key=lambda s: s[0].start_us)
    traced = [call for call in calls if call.traced]  # they come first
    # A span that was not traced stands in line with the next one that was.
    places, following = [0] * len(spans), len(traced) - 1
    for number, (_, at) in reversed(list(enumerate(spans))):
        places[number] = following = at if calls[at].traced else following
    busy_until, last = 0.0, places[-1] - len(traced)  # in the step before this one
    for (span, _), at in zip(spans, places, strict=True):
        if (gap := span.start_us - busy_until) > 1e-6:
            passed = [traced[place] for place in range(last, at)]
            yield Wait(*_cause(passed, traced[at], breaks if last >= 0 else {}), start_us=busy_until, time_us=gap)
        busy_until, last = max(busy_until, span.end_us), at


def _cause(passed: Sequence[StepCall], following: StepCall, breaks: Mapping[int, GraphBreak]) -> tuple[WaitCause, Site]:
    """`passed` are the calls from the one that the GPU ran last up to the one that it waits for."""
    if sync := next((call for call in passed if call.syncs), None):
        return "sync", sync.site
    if passed and passed[0].graph != following.graph and passed[0].site.phase == following.site.phase:
        # A backward pass meets a break from the other side.
        ended = following if following.site.phase == "backward" else passed[0]
        if ended.graph and (found := breaks.get(int(ended.graph.split()[1]))):
            return "graph break", replace(ended.site, place=found.place)
    return "launches", following.site
