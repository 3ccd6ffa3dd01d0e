"""The measured profile, as far as it goes with no GPU: real steps on the CPU, and traces as plain data."""

import copy
import json
from dataclasses import replace

import pytest
import torch

from tests.course import ROOT
from tests.profiler import models
from toolkit.compiler.call import Call
from toolkit.compiler.compiling import compile
from toolkit.compiler.places import OwnDevice
from toolkit.compiler.plan import Plan
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.profiler import measuring, timeline, traces
from toolkit.profiler.stepping import TrainingStep
from toolkit.profiler.tracing import Tracer
from toolkit.records.compilation import GraphBreak
from toolkit.records.kernel import Place
from toolkit.records.profile import Allocation, GpuSpan, Site, StepCall, memory_curve
from toolkit.records.target import TARGETS
from toolkit.records.work import Work

CPU = torch.device("cpu")


class CpuTracer(Tracer):
    def is_on_gpu(self, tensor, inputs_are=False):
        return True


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr("toolkit.clock._STEP_TIMING_US", 1e4)


def measure(call, tracer=None):
    tracer = tracer or CpuTracer(True, call.fn, TARGETS["h100"])
    run = lambda compiled: measuring.measure(TrainingStep(call, compiled), tracer, CPU)
    return compile(call, Plan(), OwnDevice(CPU, undo=False, allows_cuda_graphs=True), [tracer], run)


@pytest.mark.contract
@pytest.mark.parametrize("compiled", [False, True])
def test_a_measured_step_changes_nothing(compiled):
    step, x, model, optimizer = models.training_step("cpu", width=8, rows=8)
    if compiled:
        model.compile()
    model.layers[0].up.weight.grad = gradient = torch.ones(32, 8)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = measure(Call(step, (x,), needs_compiling=False), tracer := CpuTracer(True, step, TARGETS["h100"]))
    assert [graph.name for graph in tracer.graphs] == ["forward 0", "backward 0"] * compiled, "each is compiled once"
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert model.layers[0].up.weight.grad is gradient and gradient.eq(1).all() and model.layers[0].up.bias.grad is None
    assert not optimizer.state and torch.equal(generator, torch.get_rng_state())
    assert len(found.timed) == 4 and found.traced.keys() >= set(range(len(found.trace.calls)))
    assert {call.site.phase for call in found.trace.calls} == {"forward", "backward", "optimizer"}
    assert bool(found.trace.scheduled) == compiled and all(op for _, op, _ in found.trace.scheduled.values())


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks" / "data").glob("*profile.json")), ids=lambda p: p.stem)
def test_a_recorded_profile_holds_the_graphs_of_its_step_and_no_others(path):
    data = json.loads(path.read_text())["data"]
    held = [f"{graph['direction']} {graph['number']}" for graph in data["compilation"]["graphs"]]
    assert sorted(held) == sorted({call["graph"] for call in data["calls"]} - {""})


def test_an_optimizer_that_has_state_gets_it_back():
    step, x, _, optimizer = models.training_step("cpu", width=8, rows=8)
    step(x)
    before = copy.deepcopy(optimizer.state_dict())
    measure(Call(step, (x,), needs_compiling=False))
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)


def test_a_write_that_only_later_steps_make_is_announced():
    weight, calls = torch.zeros(4), []

    def step(x):
        calls.append(None)
        return weight.add_(x) if len(calls) == 4 else x + 1

    with pytest.warns(ToolkitWarning, match="keep their new values"):
        measure(Call(step, (torch.ones(4),), needs_compiling=False))


@pytest.mark.contract
def test_lifetimes_equal_the_allocators_own_records():
    def step(x):
        kept = x.repeat(4)
        freed = kept.sin().cos()[: len(x)] + x
        return torch.cat([freed, freed]).exp()

    x = torch.ones(1 << 16)
    found = measure(Call(step, (x,), needs_compiling=False))
    calls = found.trace.calls
    made = [each for each in found.trace.lifetimes.allocations(calls) if each.role != "input"]
    allocator = [found.traced[at].most_bytes for at in range(len(calls))]
    offset = allocator[0] - 4 * x.nbytes
    assert memory_curve(made, len(calls)) == pytest.approx([total - offset for total in allocator], abs=256)
    assert max(allocator) - offset == pytest.approx(12 * x.nbytes, abs=256)
    with pytest.raises(ToolkitError, match="saw no kernel"):
        measuring.timed_calls(calls, found)


# Events as Kineto writes them.


def scope(number, start, time):
    return {"ph": "X", "cat": "user_annotation", "name": f"{traces.SCOPE}{number}", "ts": start, "dur": time}


def api(name, start, correlation, cat="cuda_runtime"):
    return {"ph": "X", "cat": cat, "name": name, "ts": start, "dur": 1, "args": {"correlation": correlation}}


def on_gpu(name, start, time, correlation, cat="kernel"):
    return {"ph": "X", "cat": cat, "name": name, "ts": start, "dur": time, "args": {"correlation": correlation}}


def allocated(start, change, total, device=0):
    args = {"Device Type": 1, "Device Id": device, "Bytes": change, "Total Allocated": total}
    return {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", "ts": start, "args": args}


TRACED = [
    scope(0, 0, 10),
    api("cudaMemsetAsync", 1, 1),
    api("cudaLaunchKernel", 2, 2),
    allocated(3, 50, 150),
    allocated(4, -50, 100),
    allocated(5, 999, 999, device=1),
    scope(1, 20, 5),
    api("cuLaunchKernel", 21, 3, "cuda_driver"),
    scope(2, 30, 200),
    api("cudaMemcpyAsync", 31, 4),
    api("cudaStreamSynchronize", 32, 5),
    scope(3, 240, 5),
    api("cudaLaunchKernel", 241, 6),
    on_gpu("Memset (Device)", 0.5, 1, 1, "gpu_memset"),
    on_gpu("gemm", 25, 100, 2),
    on_gpu("triton_poi_0", 125, 50, 3),
    on_gpu("Memcpy DtoH (Device -> Pinned)", 175, 2, 4, "gpu_memcpy"),
    on_gpu("gemm", 250, 100, 6),
    {**scope(0, 0.5, 125), "cat": "gpu_user_annotation"},
]
CALLS = [StepCall(name, Work("other"), Site(name)) for name in ("first", "kernel", "item", "last")]


def replayed(number, scale=1):
    """A step whose first three kernels are one CUDA graph, after a copy of its input."""
    at, ids = 1000 * number, 10 * number
    return [
        scope(number, at, 900),
        *(api(name, at + n, ids + n) for n, name in enumerate(("copy", "cudaGraphLaunch", "memcpy", "launch"), 1)),
        on_gpu("copy_input", at + 10, 3, ids + 1),
        on_gpu("Memset (Unknown)", at + 13, 1, ids + 2, "gpu_memset"),
        on_gpu("gemm", at + 14, 90 * scale, ids + 2),
        on_gpu("triton_poi_0", at + 14 + 90 * scale, 40, ids + 2),
        on_gpu("Memcpy DtoH (Device -> Pinned)", at + 54 + 90 * scale, 2, ids + 3, "gpu_memcpy"),
        on_gpu("gemm", at + 446, 110, ids + 4),
    ]


def measurement(step_us=546):
    timed = traces.by_scope([*replayed(0), *replayed(1, 3), *replayed(2), *replayed(3, 0.5)], (1, 0))
    return measuring.Measurement(step_us, timed, traces.by_scope(reversed(TRACED), (1, 0)), None, other_bytes=30)


def test_kernels_of_a_cuda_graph_go_to_the_calls_that_launched_them_when_traced():
    calls = measuring.timed_calls(CALLS, measurement())
    times = {call.name: call.time_us for call in calls}
    assert times == {"first": 91, "kernel": 40, "item": 2, "last": 110, "copy_input": 3}
    assert [call.name for call in calls if call.syncs] == ["item"]


@pytest.mark.parametrize("step_us", [546, 246, 240])
def test_waits_add_up_to_those_of_the_step_that_was_timed_alone(step_us):
    waits = list(timeline.waits_between(measuring.timed_calls(CALLS, measurement(step_us)), {}))
    # Under the profiler the GPU waited for 454 µs before the step, and for 300 after the sync.
    idle = max(0, step_us - 246)
    expected = {"launches": idle * 454 / 754, "sync": idle * 300 / 754} if idle else {}
    assert {wait.cause: wait.time_us for wait in waits} == pytest.approx(expected)
    assert [wait.site.module for wait in waits if wait.cause == "sync"] == ["item"] * bool(idle)


def test_a_kernel_whose_launch_was_not_recorded_keeps_its_time_and_gets_no_owner():
    found = traces.by_scope([*TRACED, on_gpu("mystery", 400, 7, 9)], (1, 0))
    assert [span.name for span in found[3].spans] == ["gemm"] and found[3].unlinked == [GpuSpan("mystery", 400, 7)]


def test_what_the_allocator_holds_beyond_the_tensors_is_workspace():
    tensors = [Allocation(60, 0, 4, "weight")]
    found = list(measuring.workspaces(CALLS, tensors, measurement()))
    assert [(each.bytes, each.start, each.end) for each in found] == [(10, 0, 4), (50, 0, 1)]
    assert max(memory_curve([*tensors, *found], 4)) == 150 - 30


def test_a_wait_between_two_graphs_is_at_the_break_in_both_passes():
    graphs = "forward 0", "forward 1", "backward 1", "backward 0"
    calls = [
        replace(CALLS[0], graph=graph, site=Site(phase=graph.split()[0]), spans=(GpuSpan("k", 10 * n + 1, 5),))
        for n, graph in enumerate(graphs)
    ]
    waits = list(timeline.waits_between(calls, {0: GraphBreak("print", place=Place("model.py", 7, "print(x)"))}))
    assert [wait.cause for wait in waits] == ["launches", "graph break", "launches", "graph break"]
    assert waits[1].site.place == waits[3].site.place == Place("model.py", 7, "print(x)")
