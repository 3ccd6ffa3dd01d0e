"""The user's function compiled under one plan, which can run with Inductor's kernels or with a tuning's."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from toolkit import memory, ranks
from toolkit._seam import profiling
from toolkit._seam.tensors import copy_all
from toolkit.autotune import applying, jobs
from toolkit.autotune.measure.gpu import Gpu
from toolkit.autotune.select.final_comparison import Labelled
from toolkit.autotune.tasks.recording import LaunchRecorder
from toolkit.compiler.call import Call
from toolkit.compiler.callables import CompiledFunction
from toolkit.compiler.compiling import Observer, compile
from toolkit.compiler.places import Where
from toolkit.compiler.plan import Plan
from toolkit.compiler.state import SavedState
from toolkit.kernels.generated import GeneratedKernel
from toolkit.patching import Patches
from toolkit.records.timing import Timing
from toolkit.records.tuning import DEFAULT, TuningRecord

Caller = Callable[..., Any]


class FunctionBuilder(Observer):
    """Compiles one call on a GPU, and runs it from the same state each time.

    Replays would hide the launches, so a build that is compiled for CUDA graphs uses them only where it is asked to.
    """

    def __init__(self, call: Call, gpu: Gpu, state: SavedState) -> None:
        self.call, self.gpu, self.state = call, gpu, state
        self.recordings: dict[Any, Any] | None = None
        self._seeds: dict[tuple[Any, ...], torch.Tensor] = {}

    def watch(self, patches: Patches) -> None:
        profiling.switch_cuda_graphs(patches, lambda: self.recordings)

    def build(
        self,
        plan: Plan,
        code_shape: str = DEFAULT,
        matmuls: applying.Matmuls | None = None,
        observers: Sequence[Observer] = (),
    ) -> "FunctionBuild":
        began, recorder = time.monotonic(), LaunchRecorder(code_shape, self.gpu.device, self.state)
        plan = replace(plan, heuristics=applying.heuristics(code_shape, matmuls))
        observers = [recorder, *observers, *[self] * bool(plan.options.get("triton.cudagraphs"))]

        def run(compiled: CompiledFunction) -> CompiledFunction:
            with self.gpu.same_numbers():
                self.call.run(compiled, self.seed)
            torch.get_device_module(self.gpu.device).synchronize()
            compiled.adopt(plan)
            return compiled

        try:
            compiled = compile(self.call, plan, Where(), observers, run)
            return FunctionBuild(self, plan, compiled, recorder, time.monotonic() - began)
        finally:
            self.state.restore()

    def seed(self, output: torch.Tensor) -> torch.Tensor:
        """Random, because ones make the gradients of a softmax or a norm vanish, and then a check sees only noise."""
        key = output.shape, output.stride(), output.dtype, output.device
        if key not in self._seeds:
            generator = torch.Generator(output.device).manual_seed(0)
            self._seeds[key] = torch.empty_like(output).normal_(generator=generator)
        return self._seeds[key]

    def time(self, entries: Sequence[tuple[Any, TuningRecord | None]]) -> list[Timing]:
        """The time on the GPU of builds, each with these winners or with Inductor's kernels."""
        return self.gpu_time([build.caller(winners) for build, winners in entries])

    def gpu_time(self, calls: Sequence[Caller]) -> list[Timing]:
        """What the function changes is put back before every call, or a position counter would run out of its cache."""
        return ranks.slowest(self.gpu.time_functions(calls, partial(self.state.restore, self._changed_by(calls[0]))))

    def wall_time(self, calls: Sequence[Caller]) -> list[Timing]:
        """Calls follow one another, so only such counters are put back between them, in one launch."""
        changed = self._changed_by(calls[0])
        counters = [each for each in changed if not any(view.is_floating_point() for view in each.views)]
        live, saved = [each.live for each in counters], [each.saved for each in counters]

        def step(call: Caller) -> None:
            call()
            copy_all(live, saved)

        steps = [partial(step, call) for call in calls]
        return ranks.slowest(self.gpu.time_steps(steps, partial(self.state.restore, changed)))

    def host_us(self, call: Caller) -> float:
        return ranks.largest(self.gpu.host_us(call, partial(self.state.restore, self._changed_by(call))))

    def peak_bytes(self, call: Caller, times: int = 1) -> int:
        """With the weights and the arguments."""

        def run() -> None:
            for _ in range(times):
                call()

        self.state.restore()
        return ranks.largest(self.state.size + self.gpu.peak_bytes(run))

    def _changed_by(self, call: Caller) -> list[Any]:
        self.state.restore()
        call()
        return self.state.changed()


class FunctionBuild:
    """See `final_comparison.Build`. `known` has its kernels that can be tuned, and `compile_s` what it took."""

    def __init__(
        self,
        builder: FunctionBuilder,
        plan: Plan,
        compiled: CompiledFunction,
        recorder: LaunchRecorder,
        compile_s: float,
    ) -> None:
        self.plan, self.compiled, self.compile_s, self._builder = plan, compiled, compile_s, builder
        self.code_shape, self.launches, self.notes = recorder.code_shape, recorder.launches, recorder.notes
        self.known = recorder.known
        self._defaults = [wrapper.kernels for wrapper in compiled.switch.wrappers]
        self._winners: list[dict[str, Any]] | None = None

    def compiles_again(self) -> bool:
        """Whether the next call takes other graphs, as after the first has filled a cache of the model's."""
        self._builder.state.restore()
        with self._builder.gpu.same_numbers():
            self.caller(None)()
        self._builder.state.restore()
        return ranks.largest(len(self.compiled.switch.wrappers) > len(self._defaults))

    def run(self, winners: TuningRecord | None, nudged: bool = False, reseeded: bool = False) -> Labelled:
        """With `reseeded`, random ops draw other numbers."""
        return self.results_of(self.caller(winners), nudged, reseeded)

    def results_of(self, call: Caller, nudged: bool = False, reseeded: bool = False) -> Labelled:
        state = self._builder.state
        state.restore()
        if nudged:
            state.nudge(self._builder.gpu.device)
        with self._builder.gpu.same_numbers():
            if reseeded:
                torch.rand(1, device=self._builder.gpu.device)
            return call(state).labelled()

    def caller(self, winners: TuningRecord | None, recordings: dict[Any, Any] | None = None) -> Caller:
        """Calls the function with the winners, or with Inductor's defaults. Both can share one build, in turns.

        With `recordings`, it runs under CUDA graphs, which that dict then holds.
        """
        if winners is not None and self._winners is None:
            self.compiled.switch.follow(Plan(kernels=applying.kernel_choices(winners)))
            self._winners = [wrapper.launched for wrapper in self.compiled.switch.wrappers]
        return partial(self._call, self._defaults if winners is None else self._winners or [], recordings)

    def _call(self, kernels: list[dict[str, Any]], recordings: Any, state: SavedState | None = None) -> Any:
        for wrapper, chosen in zip(self.compiled.switch.wrappers, kernels, strict=False):
            wrapper.launch(chosen)
        if recordings is not None:
            torch.compiler.cudagraph_mark_step_begin()
        self._builder.recordings = recordings
        try:
            return self._builder.call.run(self.compiled, self._builder.seed, state)
        finally:
            self._builder.recordings = None

    def _watched(self, launch: Callable[[GeneratedKernel, Callable[[], Any], Sequence[Any]], Any]) -> Caller:
        """A call in which each of Inductor's launches becomes `launch(kernel, the launch, its arguments)`."""

        def run(kernel: GeneratedKernel, autotuner: Any, *args: Any, **kwargs: Any) -> None:
            launch(kernel, partial(autotuner.run, *args, **kwargs), args)

        kernels = [
            {name: SimpleNamespace(run=partial(run, GeneratedKernel.of(each), each)) for name, each in defaults.items()}
            for defaults in self._defaults
        ]
        self._builder.state.restore()
        return partial(self._call, kernels, None)

    def launch_times(self) -> list[tuple[GeneratedKernel, float]]:
        """Each launch of one step, with its time in µs."""
        gpu, watches = self._builder.gpu, []
        self._watched(lambda kernel, launch, _: watches.append((kernel, gpu.stopwatch(launch))))()
        return [(kernel, read()) for kernel, read in watches]

    def activation_bytes(self) -> int:
        """What the forward pass leaves allocated."""
        call, gpu = self._builder.call, self._builder.gpu
        self._builder.state.restore()
        before = gpu.allocated_bytes()
        _outputs = self.compiled(*call.args, **call.kwargs)
        return ranks.largest(gpu.allocated_bytes() - before)

    def arguments_of(self, keys: Collection[str], room: float) -> dict[str, tuple[jobs.Buffer, ...]]:
        """The memory of these kernels' arguments, as each one's first launch finds it. Past `room`, on the host."""
        state, found = self._builder.state, dict[str, tuple[jobs.Buffer, ...]]()

        def copy(live: torch.Tensor) -> jobs.Buffer:
            nonlocal room
            saved = state.saved(live)
            if saved is not None and saved.device == live.device and memory.same_bytes(live, saved):
                return jobs.Buffer(saved, live)
            fits = len(live) <= room
            room -= len(live) * fits
            return jobs.Buffer(memory.stash(live, on_host=not fits), None if saved is None else live)

        def launch(kernel: GeneratedKernel, run: Callable[[], Any], args: Sequence[Any]) -> None:
            if kernel.key in keys and kernel.key not in found:
                found[kernel.key] = jobs.describe((("", arg) for arg in args), copy)[1]
            run()

        self._watched(launch)()
        state.restore()
        return found
