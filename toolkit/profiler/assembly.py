"""From a call to its profile. The two ways differ in where the step runs, and in where its times come from."""

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from toolkit import machine
from toolkit.compiler.call import Call
from toolkit.compiler.callables import name_of, split
from toolkit.compiler.compiling import compile
from toolkit.compiler.places import FakeGpu, OwnDevice
from toolkit.compiler.plan import Plan
from toolkit.errors import ToolkitError
from toolkit.profiler import findings, measuring, timeline
from toolkit.profiler.attribution import attributed
from toolkit.profiler.dry_run import DryTracer
from toolkit.profiler.stepping import TrainingStep, steady_trace
from toolkit.profiler.tracing import StepTrace, Tracer
from toolkit.records.compilation import CompilationRecord
from toolkit.records.profile import Allocation, ProfileRecord, StepCall
from toolkit.records.roofline import LAUNCH_US, rates_of
from toolkit.records.target import Target
from toolkit.views.profile_rows import grouped

_NOTABLE_SHARE = 0.02  # of the time on the GPU


def estimated(call: Call, plan: Plan, target: Target) -> ProfileRecord:
    tracer = DryTracer(call.fn, target)
    cuda_graphs = bool(split(call.fn)[1].then(plan).options.get("triton.cudagraphs"))

    def run(compiled: Any) -> ProfileRecord:
        trace = steady_trace(TrainingStep(call, compiled), tracer)
        compilation, calls = _compilation_and_calls(call, plan, tracer, trace)
        guesses = list(compilation.guesses)
        rates = rates_of(target, guesses.append)
        calls, step_us = timeline.simulated(calls, rates, cuda_graphs)
        guesses += _unknowns(calls)
        allocations = *trace.lifetimes.allocations(calls), *_library_workspaces(calls, target)
        facts = {"basis": "estimated", "date": "", "rates": rates, "step_us": step_us, "cuda_graphs": cuda_graphs}
        return _record(tracer, compilation, calls, allocations, guesses=tuple(dict.fromkeys(guesses)), **facts)

    return compile(call, plan, FakeGpu(target), [tracer], run)


def measured(call: Call, plan: Plan, gpu: torch.device) -> ProfileRecord:
    tracer = Tracer(True, call.fn, machine.target_of(gpu))

    def run(compiled: Any) -> ProfileRecord:
        found = measuring.measure(TrainingStep(call, compiled), tracer, gpu)
        rates, guesses = measuring.measured_rates(gpu)
        compilation, traced = _compilation_and_calls(call, plan, tracer, found.trace)
        tensors = list(found.trace.lifetimes.allocations(traced))
        calls = measuring.timed_calls(traced, found)
        return _record(
            tracer,
            compilation,
            calls,
            (*tensors, *measuring.workspaces(traced, tensors, found)),
            basis="measured",
            date=datetime.date.today().isoformat(),
            rates=rates,
            step_us=found.step_us,
            cuda_graphs=tracer.uses_cuda_graphs,
            other_bytes=found.other_bytes,
            guesses=guesses,
        )

    return compile(call, plan, OwnDevice(gpu, undo=False, allows_cuda_graphs=True), [tracer], run)


def _compilation_and_calls(
    call: Call, plan: Plan, tracer: Tracer, trace: StepTrace
) -> tuple[CompilationRecord, list[StepCall]]:
    if not trace.calls:
        raise ToolkitError("This call does no work on the GPU. Pass a function that computes on its tensors.")
    settings = {"backward": call.backward, "dynamic": plan.dynamic, **plan.options}
    compilation = tracer.compilation(name_of(call.fn), tracer.target, settings)
    return compilation, attributed(trace, tracer, compilation)


def _record(
    tracer: Tracer, compilation: CompilationRecord, calls: Sequence[StepCall], allocations: Any, **facts: Any
) -> ProfileRecord:
    waits = tuple(timeline.waits_between(calls, tracer.ended_by))
    record = ProfileRecord(compilation=compilation, calls=tuple(calls), waits=waits, allocations=allocations, **facts)
    return replace(record, findings=findings.of_profile(record, tracer.recompilations, tracer.attention))


def _unknowns(calls: Sequence[StepCall]) -> Iterator[str]:
    least_us = _NOTABLE_SHARE * sum(call.time_us for call in calls)
    if sum(call.time_us for call in calls if not call.graph and call.site.place) > least_us:
        yield "eager code takes the paths that it takes on the CPU, and autocast for CUDA does not reach it"
    for name, unknown in grouped((call for call in calls if call.work.kind == "other"), lambda call: call.name).items():
        if sum(call.time_us - LAUNCH_US for call in unknown) > least_us:
            yield f"the time of {name} is from its bytes alone, as its arithmetic is not known"


def _library_workspaces(calls: Sequence[StepCall], target: Target) -> Iterator[Allocation]:
    """cuBLAS keeps one for good, and the backward pass of fused attention sums the query's gradient in float32."""
    if any(call.work.kind == "matmul" for call in calls):
        yield Allocation(32 << 20 if target.capability >= (9, 0) else 8 << 20, 0, len(calls), "workspace")
    for at, call in enumerate(calls):
        if call.work.kind == "attention" and "backward" in call.name and (query := call.work.operand("query")):
            yield Allocation(4 * query.elements, at, at + 1, "workspace", call.site)
