"""Tuning a function: first its graph, then every kernel that the winning graph compiles to."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from toolkit import ranks
from toolkit._seam.triton import driver
from toolkit.autotune import applying
from toolkit.autotune.builds import FunctionBuild, FunctionBuilder
from toolkit.autotune.graph.steps import StepTuner
from toolkit.autotune.graph.subgraph_trials import untried
from toolkit.autotune.graph.survey import Survey
from toolkit.autotune.result import Tuning
from toolkit.autotune.select import final_comparison
from toolkit.autotune.session import TuningSession, describe_arguments
from toolkit.autotune.settings import Settings
from toolkit.autotune.space import Axes, read_axes
from toolkit.autotune.tasks import batches, code_shapes, generated
from toolkit.autotune.tasks.recording import LaunchedKernel, LaunchRecorder
from toolkit.autotune.tasks.task import Task
from toolkit.compiler import callables
from toolkit.compiler.call import Call, tensors_with_state
from toolkit.compiler.compiling import compile
from toolkit.compiler.places import FakeGpu
from toolkit.compiler.plan import Plan
from toolkit.compiler.state import SavedState
from toolkit.errors import ToolkitError
from toolkit.records.roofline import rates_of
from toolkit.records.tuning import DEFAULT, ChangeTrial, TuningRecord


def tune_function(call: Call, settings: Settings) -> Tuning:
    if settings.grid is not None or settings.reference is not None:
        raise ToolkitError("grid= and reference= are for a @triton.jit kernel, and this is not one. Leave them out.")
    if not isinstance(settings.space, (Mapping, type(None))):
        raise ToolkitError('For a function, space= is a dict of values to try, such as {"XBLOCK": [256, 1024]}.')
    axes = read_axes(settings.space or {})
    original, own = callables.split(call.fn)
    own = replace(own, tuned=None).then(Plan(settings.options, settings.dynamic))
    plan = replace(own, dynamic=bool(own.dynamic), kernels={})
    call = replace(call.detached() if call.backward else call, fn=original)
    call.check_arguments("tk.tune")
    about = {
        "name": callables.name_of(original),
        "subject": "function",
        "arguments": describe_arguments(tensors_with_state(call.args, call.kwargs)),
        "options": applying.storable_options(plan.options),
        "dynamic": plan.dynamic,
        "backward": call.backward,
    }
    with TuningSession.open(settings, call.tensors) as session:
        if session.gpu is None:
            launched, changes = _launched_on_target(call, plan, settings)
            _check_work(launched, changes)
            session.search([tasks] if (tasks := generated.make_tasks(launched, settings, axes, own.kernels)) else [])
            return Tuning(session.record(tasks, changes=changes, **about), None, session.programs)
        session.expect_generated_kernels()
        state = SavedState()
        state.keep(call.tensors)
        builder = FunctionBuilder(call, session.gpu, state)
        try:
            with session.gpu.same_numbers(), driver.allocator_restored():
                record, winner = _tune_on_gpu(session, builder, plan, axes, own, about)
        finally:
            state.restore()
    tuned = own.then(Plan(tuned=applying.tuned_plan(record)))
    if winner.plan.options.get("triton.cudagraphs"):  # a build uses them only for the tuner
        return Tuning(record, lambda: callables.apply(original, tuned), session.programs)
    compiled = winner.compiled
    compiled.adopt(tuned)
    return Tuning(record, lambda: callables.presented(compiled), session.programs)


def _tune_on_gpu(
    session: TuningSession, builder: FunctionBuilder, plan: Plan, axes: Axes, own: Plan, about: dict[str, Any]
) -> tuple[TuningRecord, FunctionBuild]:
    settings = session.settings
    steps = StepTuner(builder, plan, settings, session.target)
    base = steps.search()
    if steps.was_interrupted:
        session.ended, settings = "interrupt", replace(settings, variants=False)
    builds, notes = _build_code_shapes(builder, base, settings, axes)
    everyone = list(dict.fromkeys([base, *builds]))
    owners = {key: build for build in reversed(everyone) for key in build.known}
    launched = [owners[key].known[key] for key in dict.fromkeys(key for build in everyone for key in build.known)]
    for one in launched:
        one.launches = max(build.launches[one.kernel.key] for build in everyone)
    _check_work(launched, steps.changes)
    for build in everyone if steps.is_model else ():
        own_kernels = [one for one in launched if owners[one.kernel.key] is build]
        batches.set_stakes(own_kernels, build.launch_times(), rates_of(session.target).bytes_per_us)
    tasks = generated.make_tasks(launched, settings, axes, own.kernels)
    if ranks.is_first():
        with ranks.leading() as announce:
            _search_kernels(session, builder, steps, tasks, owners, lambda build: announce(everyone.index(build)))
    else:  # a step's collectives need every rank
        session.search([])
        for place in ranks.following():
            everyone[place].arguments_of((), 0)
    record = ranks.agreed(steps.with_changes(session.record(tasks, notes=notes, **about)))
    record, winner = final_comparison.compare(record, base, builds, builder.time, on_host=steps.is_model)
    assert isinstance(winner, FunctionBuild)
    return ranks.agreed(steps.finish(record, winner)), winner


def _check_work(launched: Sequence[LaunchedKernel], changes: Sequence[ChangeTrial]) -> None:
    if not launched and not any(change.matches for change in changes):
        raise ToolkitError(generated.NO_KERNELS)


def _search_kernels(
    session: TuningSession,
    builder: FunctionBuilder,
    steps: StepTuner,
    tasks: list[Task],
    owners: Mapping[str, FunctionBuild],
    before_run: Callable[[FunctionBuild], Any],
) -> None:
    """A model's kernels go in batches, and the step runs once more for the arguments of each."""
    room, gpu = steps.room_bytes, builder.gpu
    # While the step runs, copies may take what its peak leaves. Once it has ended, a worker takes the rest.
    spare = math.inf if room is None else room - steps.peak_bytes - (gpu.allocated_bytes() - builder.state.size)

    free = math.inf if room is None else room - gpu.allocated_bytes()
    sizes = {key: build.known[key].size for key, build in owners.items()}
    most = max(free - spare, free * batches.COPIES / (batches.COPIES + 1)) / batches.COPIES if room else math.inf

    def prepare(batch: list[Task]) -> int | None:
        # A job that is too large for a batch needs all the room in its worker, so its copies wait on the host.
        found, left = dict[str, Any](), spare if sizes[batch[0].about.key] <= most else 0
        for build in dict.fromkeys(owners[task.about.key] for task in batch):
            before_run(build)
            before = gpu.allocated_bytes()
            found |= build.arguments_of({t.about.key for t in batch if owners[t.about.key] is build}, left)
            left -= gpu.allocated_bytes() - before
        for task in batch:
            assert task.job is not None
            task.job = replace(task.job, buffers=found.get(task.about.key, ()))
            task.abandoned = task.about.key not in found  # a later call takes another path
        if room is None:
            return None
        torch.cuda.empty_cache()
        return room - gpu.allocated_bytes()

    if room is None or not tasks:
        return session.search([tasks] * bool(tasks), prepare)
    session.search(batches.batched(tasks, sizes, most, session.settings.budget_s * session.slots), prepare)


def _build_code_shapes(
    builder: FunctionBuilder, base: FunctionBuild, settings: Settings, axes: Axes
) -> tuple[list[FunctionBuild], list[str]]:
    """The builds of the winning graph whose kernels are to be tuned, and notes on what was left out."""
    builds, notes, matmuls, cost_s = [base], list(base.notes), None, base.compile_s
    if applying.searches_templates(base.plan.options):
        # Max-autotune also decides fusions by timing. What is tuned has to be what `apply` gets without that search.
        sized = ((generated.matmul_sizes(one.kernel), one) for one in base.known.values())
        matmuls = ranks.agreed({sizes: generated.inductors_configs(one)[0] for sizes, one in sized if sizes})
        settled = builder.build(base.plan, DEFAULT, matmuls)
        builds, cost_s = [settled] if ranks.largest(settled.launches != base.launches) else builds, settled.compile_s
    if settings.variants and not axes:
        # Each code shape is a compilation of the whole function. They may take as long again as the search.
        spent_s = 0.0
        kernels = [one.kernel for build in (base, *builds) for one in build.known.values()]
        for name in ranks.agreed(list(code_shapes.promising(kernels))):
            if ranks.largest(spent_s + cost_s / 2) > settings.budget_s:
                break
            try:
                build = builder.build(base.plan, name, matmuls)
                cost_s = build.compile_s
                builds += [build] if ranks.agreed(all(build.launches != other.launches for other in builds)) else []
            except Exception as error:
                notes.append(f"The code shape {name} did not compile: {str(error).strip().splitlines()[0]:.200}")
            spent_s += cost_s
    return builds, notes


def _launched_on_target(
    call: Call, plan: Plan, settings: Settings
) -> tuple[list[LaunchedKernel], tuple[ChangeTrial, ...]]:
    """The kernels that the target would get, and where each pass would match."""
    assert settings.target is not None
    recorder, survey = LaunchRecorder(DEFAULT), Survey(settings.passes)

    def run(compiled: Any) -> tuple[list[LaunchedKernel], tuple[ChangeTrial, ...]]:
        call.run(compiled)
        launched = [replace(one, launches=recorder.launches[key]) for key, one in recorder.known.items()]
        return launched, tuple(map(untried, survey.candidates.values()))

    return compile(call, plan, FakeGpu(settings.target), [recorder, survey], run)
