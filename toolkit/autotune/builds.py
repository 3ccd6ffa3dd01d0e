"""The user's function compiled in one code shape, which can run with Inductor's kernels or with a tuning's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from toolkit.autotune import applying
from toolkit.autotune.measure.gpu import Gpu
from toolkit.autotune.select.final_comparison import Labelled
from toolkit.autotune.tasks.recording import LaunchedKernel, LaunchRecorder
from toolkit.compiler.call import Call
from toolkit.compiler.callables import CompiledFunction
from toolkit.compiler.compiling import compile
from toolkit.compiler.places import Where
from toolkit.compiler.plan import Plan
from toolkit.compiler.state import SavedState
from toolkit.records.timing import Timing
from toolkit.records.tuning import TuningRecord


class FunctionBuilder:
    """Compiles one call on a GPU, and runs it from the same state each time. `known` gathers every build's kernels."""

    def __init__(self, call: Call, plan: Plan, gpu: Gpu, state: SavedState) -> None:
        self.call, self.gpu, self.state = call, gpu, state
        self.plan = plan.then(Plan({"triton.cudagraphs": False}))  # replays would hide the launches
        self.known: dict[str, LaunchedKernel] = {}
        self._seeds: dict[tuple[Any, ...], torch.Tensor] = {}

    def build(self, code_shape: str, matmuls: applying.Matmuls | None = None) -> "FunctionBuild":
        recorder = LaunchRecorder(self.known, code_shape, self.gpu.device, self.state)
        plan = replace(self.plan, heuristics=applying.heuristics(code_shape, matmuls))

        def run(compiled: CompiledFunction) -> CompiledFunction:
            self.call.run(compiled, self.seed)
            torch.cuda.synchronize()
            compiled.adopt(plan)
            return compiled

        try:
            return FunctionBuild(self, compile(self.call, plan, Where(), [recorder], run), recorder)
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
        """What the function changes is put back before every call, or a position counter would run out of its cache."""
        entries[0][0].run(None)
        restore = partial(self.state.restore, self.state.changed())
        return self.gpu.time_functions([build.caller(winners) for build, winners in entries], restore)


class FunctionBuild:
    """See `final_comparison.Build`."""

    def __init__(self, builder: FunctionBuilder, compiled: CompiledFunction, recorder: LaunchRecorder) -> None:
        self.compiled, self._builder = compiled, builder
        self.code_shape, self.launches, self.notes = recorder.code_shape, recorder.launches, recorder.notes
        self._defaults = [wrapper.kernels for wrapper in compiled.switch.wrappers]
        self._winners: list[dict[str, Any]] | None = None

    def run(self, winners: TuningRecord | None, nudged: bool = False) -> Labelled:
        state, call = self._builder.state, self.caller(winners)
        state.restore()
        if nudged:
            state.nudge(self._builder.gpu.device)
        with torch.random.fork_rng([torch.cuda.current_device()]):
            return call(state).labelled()

    def caller(self, winners: TuningRecord | None) -> Callable[..., Any]:
        """Calls the function with the winners, or with Inductor's defaults. Both can share one build, in turns."""
        switch, builder = self.compiled.switch, self._builder
        if winners is not None and self._winners is None:
            switch.follow(Plan(kernels=applying.tuned_plan(winners).plan.kernels))
            self._winners = [wrapper.launched for wrapper in switch.wrappers]
        chosen = self._defaults if winners is None else self._winners or []

        def call(state: SavedState | None = None) -> Any:
            for wrapper, kernels in zip(switch.wrappers, chosen, strict=False):
                wrapper.launch(kernels)
            return builder.call.run(self.compiled, builder.seed, state)

        return call
