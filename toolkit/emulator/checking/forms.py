"""The three forms of an op, each run on the trials in a child, where one that crashes or hangs costs only itself."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from toolkit._seam.dynamo.isolation import start_afresh
from toolkit._seam.inductor import autotuners
from toolkit._seam.triton.interpreter import binding
from toolkit.compiler.callables import CompiledFunction
from toolkit.compiler.places import Cpu, FakeGpu, InChild, hide_the_gpu
from toolkit.compiler.plan import Plan
from toolkit.emulator import launching
from toolkit.emulator.checking import trials
from toolkit.emulator.checking.gpu_worker import GpuWorker
from toolkit.emulator.checking.trials import CheckTrial, Invocation, Values
from toolkit.emulator.errors import EmulationError, OutOfBounds
from toolkit.emulator.observer import Launches
from toolkit.emulator.values import Numerics
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.patching import Patches
from toolkit.processes import isolated_map, transport
from toolkit.processes.failures import ChildCrashed
from toolkit.records.target import Target

T = TypeVar("T")


def each(
    jobs: Sequence[Callable[[], T]],
    timeout_s: float,
    where: InChild | None = None,
    setup: Callable[[Patches], object] = lambda patches: None,
) -> list[T | ToolkitError]:
    """Each job's result or error. With no `where`, nothing is compiled."""

    def packed(job: Callable[[], T]) -> transport.Packed:
        return transport.pack(job())

    if where is None:
        results = isolated_map(packed, jobs, workers=1, timeout_s=timeout_s, setup=hide_the_gpu)
    else:
        results = where.map([partial(packed, job) for job in jobs], timeout_s, setup)
    return [_as_note(one, timeout_s) if isinstance(one, ToolkitError) else one.unpack() for one in results]


def _as_note(error: ToolkitError, timeout_s: float) -> ToolkitError:
    """A crash in the words of a report, which is about the op."""
    if not isinstance(error, ChildCrashed):
        return error
    how = str(error).split(";")[0].replace("The child process", "it crashed: its process")
    last = "".join(f" ({line.strip()})" for line in str(error).splitlines()[1:][-1:])
    return ChildCrashed(f"it did not end in {timeout_s:g} s" if error.timed_out else how + last)


@dataclass
class Run:
    """`skewed` has the values again, with approximate instructions at either end of what the PTX manual allows."""

    values: Values
    launches: int = 0
    approximations: tuple[str, ...] = ()
    skewed: list[Values] = field(default_factory=list)


Outcomes = list[Run | ToolkitError]


class TrialCompiler:
    """Compiles each trial afresh. Those with dynamic shapes share one function, so that it meets a second size."""

    def __init__(self, op: Callable[..., Any], plan: Plan) -> None:
        self.op, self.plan, self.dynamic = op, plan, None

    def afresh(self, function: Callable[..., Any], dynamic: bool = False, fullgraph: bool | None = None) -> Any:
        """With nothing left of earlier cases to count toward Dynamo's limit on recompiles."""
        start_afresh()
        return CompiledFunction(function, self.plan.then(Plan(dynamic=dynamic, fullgraph=fullgraph)), own_code=False)

    def __call__(self, trial: CheckTrial) -> Callable[[], Values]:
        dynamic = trial.recipe.kind == "dynamic"
        # The other cases have other kernels than a tuning or a variant knows, and other graphs than a pattern does.
        quiet = partial(warnings.catch_warnings, action="ignore", category=ToolkitWarning)
        context = contextlib.nullcontext if trial.recipe.kind == "example" else quiet
        function: Any = self.dynamic if dynamic else None
        with context():
            function = function or self.afresh(Invocation(trial, self.op).function, dynamic)
        self.dynamic = function if dynamic else None

        def run() -> Values:
            invocation = Invocation(trial, self.op)
            with context():
                return invocation.values(function(*invocation.tensors))

        return run


def eager(op: Callable[..., Any], cases: Sequence[CheckTrial], timeout_s: float) -> Outcomes:
    def job(trial: CheckTrial) -> Run:
        return Run(trials.evaluate(trial, op))

    return each([partial(job, trial) for trial in cases], timeout_s)


def cpu(op: Callable[..., Any], plan: Plan, cases: Sequence[CheckTrial], timeout_s: float) -> Outcomes:
    """The C++ compiler takes seconds a call, so static cases share one graph. If that fails, each gets its own."""
    compiler = TrialCompiler(op, replace(plan, kernels={}, tuned=None))  # those are for a GPU

    def together(group: Sequence[CheckTrial]) -> list[Run]:
        invocations = [Invocation(trial, op) for trial in group]
        functions = [invocation.function for invocation in invocations]

        def all_cases(inputs: list[Any]) -> list[Any]:
            return [function(*inputs[i]) for i, function in enumerate(functions)]

        results = compiler.afresh(all_cases, fullgraph=True)([invocation.tensors for invocation in invocations])
        return [Run(values) for values in trials.values_of(invocations, results)]

    def alone(i: int) -> list[Run]:
        return [Run(compiler(cases[i])())]

    shared = [i for i, trial in enumerate(cases) if trial.recipe.kind != "dynamic"]
    rest = [i for i in range(len(cases)) if i not in shared]
    jobs = [partial(together, [cases[i] for i in shared]), *(partial(alone, i) for i in rest)]
    batch, *singles = each(jobs, timeout_s * 2, Cpu())
    outcomes: dict[int, Any] = {}
    if isinstance(batch, ToolkitError):
        singles, rest = singles + each([partial(alone, i) for i in shared], timeout_s, Cpu()), rest + shared
    else:
        outcomes |= zip(shared, batch, strict=True)
    outcomes |= {i: got if isinstance(got, ToolkitError) else got[0] for i, got in zip(rest, singles, strict=True)}
    return [outcomes[i] for i in range(len(cases))]


def gpu(
    op: Callable[..., Any],
    plan: Plan,
    cases: Sequence[CheckTrial],
    timeout_s: float,
    target: Target,
    worker: GpuWorker | None,
) -> Outcomes:
    """Every launch is emulated, since a GPU does not notice a stray access. With a GPU, its results count."""
    compiler, numerics, launches, assemble = TrialCompiler(op, plan), Numerics(), 0, False

    def emulate(launch: binding.BoundLaunch) -> None:
        nonlocal launches
        launches += 1
        launching.execute(launch, "tensor", numerics)

    def on_launch(kernel: Any, args: tuple[Any, ...]) -> None:
        config = kernel.configs[0]
        if "sort_with_index" in autotuners.module_source(kernel):  # a program for each row takes minutes to emulate
            config = max(kernel.configs, key=lambda each: each.kwargs["XBLOCK"])
        if worker is None or numerics.skew:
            if assemble:  # the emulator alone would pass PTX that the target lacks, or a kernel too large for it
                autotuners.compile_config(kernel, config)
            return emulate(binding.of_generated(kernel, config, args))
        with worker.launch_after(kernel, config, args):
            try:
                emulate(binding.of_generated(kernel, config, args))
            except EmulationError as error:
                if isinstance(error, OutOfBounds):
                    raise

    def job(trial: CheckTrial) -> Run:
        nonlocal numerics, launches, assemble
        numerics, launches = Numerics(), 0
        assemble = trial.recipe.kind in ("example", "dtypes") or trial.recipe.name == "gradient"
        run = compiler(trial)
        found = Run(run(), launches, tuple(name for names in numerics.approximations.values() for name in names))
        assemble = False
        for skew in (-1, 1) if found.approximations and (trial.recipe.grows or trial.recipe.kind == "example") else ():
            numerics = Numerics(skew)
            try:
                found.skewed.append(run())
            except EmulationError:
                break  # an estimate that cannot be made is left out
        return found

    jobs = [partial(job, trial) for trial in cases]
    return each(jobs, timeout_s, FakeGpu(target), Launches(on_launch, emulate).watch)
