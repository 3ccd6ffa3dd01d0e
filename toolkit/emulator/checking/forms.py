"""The three forms of an op, each run on the trials in children of its own."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from toolkit._seam.dynamo.isolation import start_afresh
from toolkit._seam.inductor import autotuners
from toolkit._seam.triton.interpreter import binding
from toolkit.compiler.callables import CompiledFunction
from toolkit.compiler.places import Cpu, FakeGpu
from toolkit.compiler.plan import Plan
from toolkit.emulator import launching
from toolkit.emulator.checking import children, trials
from toolkit.emulator.checking.gpu_worker import GpuWorker
from toolkit.emulator.checking.trials import CheckTrial, Invocation, Values
from toolkit.emulator.errors import EmulationError, OutOfBounds
from toolkit.emulator.numerics import Numerics
from toolkit.emulator.observer import Launches
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.records.target import Target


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

    return children.each([partial(job, trial) for trial in cases], timeout_s)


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
    batch, *singles = children.each(jobs, timeout_s * 2, Cpu())
    outcomes: dict[int, Any] = {}
    if isinstance(batch, ToolkitError):
        singles, rest = singles + children.each([partial(alone, i) for i in shared], timeout_s, Cpu()), rest + shared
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
    return children.each(jobs, timeout_s, FakeGpu(target), Launches(on_launch, emulate).watch)
