"""Tuning every kernel that a function compiles to."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from toolkit._seam.triton import driver
from toolkit.autotune import applying
from toolkit.autotune.builds import FunctionBuild, FunctionBuilder
from toolkit.autotune.result import Tuning
from toolkit.autotune.select import final_comparison
from toolkit.autotune.session import TuningSession, describe_arguments
from toolkit.autotune.settings import Settings
from toolkit.autotune.space import Axes, read_axes
from toolkit.autotune.tasks import code_shapes, generated
from toolkit.autotune.tasks.recording import LaunchedKernel, LaunchRecorder
from toolkit.compiler import callables
from toolkit.compiler.call import Call, tensors_with_state
from toolkit.compiler.compiling import compile
from toolkit.compiler.places import FakeGpu
from toolkit.compiler.plan import Plan
from toolkit.compiler.state import SavedState
from toolkit.errors import ToolkitError
from toolkit.records.target import Target
from toolkit.records.tuning import DEFAULT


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
            tasks = generated.make_tasks(_launched_on(session.target, call, plan), settings, axes, own.kernels)
            session.search(tasks)
            return Tuning(session.record(tasks, **about), None, session.programs)
        session.expect_generated_kernels()
        state = SavedState()
        state.keep(call.tensors)
        builder = FunctionBuilder(call, plan, session.gpu, state)
        try:
            with torch.random.fork_rng([torch.cuda.current_device()]), driver.allocator_restored():
                rival, builds, notes = _build_code_shapes(builder, settings, axes)
                launched = [one for one in builder.known.values() if one.launches]
                tasks = generated.make_tasks(launched, settings, axes, own.kernels)
                session.search(tasks)
                record = session.record(tasks, notes=notes, **about)
                del tasks, launched
                builder.known.clear()  # the copies of every kernel's arguments
                record, winner = final_comparison.compare(record, rival, builds, builder.time)
        finally:
            state.restore()
    tuned = own.then(Plan(tuned=applying.tuned_plan(record)))
    if plan.options.get("triton.cudagraphs"):  # the builds run without them
        return Tuning(record, lambda: callables.apply(original, tuned), session.programs)
    assert isinstance(winner, FunctionBuild)
    compiled = winner.compiled
    compiled.adopt(tuned)
    return Tuning(record, lambda: callables.presented(compiled), session.programs)


def _build_code_shapes(
    builder: FunctionBuilder, settings: Settings, axes: Axes
) -> tuple[FunctionBuild, list[FunctionBuild], list[str]]:
    """The default compilation, the builds whose kernels are to be tuned, and notes on what was left out."""
    began = time.monotonic()
    rival = builder.build(DEFAULT)
    builds, notes, matmuls = [rival], list(rival.notes), None
    if applying.searches_templates(builder.plan.options):
        # Max-autotune also decides fusions by timing. What is tuned has to be what `apply` gets without that search.
        sized = ((generated.matmul_sizes(one.kernel), one) for one in builder.known.values())
        matmuls = {sizes: generated.inductors_configs(one)[0] for sizes, one in sized if sizes}
        began = time.monotonic()
        settled = builder.build(DEFAULT, matmuls)
        builds = builds if settled.launches == rival.launches else [settled]
    if settings.variants and not axes:
        # Each code shape is a compilation of the whole function. They may take as long again as the search.
        cost_s, spent_s = time.monotonic() - began, 0.0
        for name in code_shapes.promising([one.kernel for one in builder.known.values()]):
            if spent_s + cost_s / 2 > settings.budget_s:
                break
            began = time.monotonic()
            try:
                build = builder.build(name, matmuls)
            except Exception as error:
                notes.append(f"The code shape {name} did not compile: {str(error).strip().splitlines()[0]:.200}")
                continue
            finally:
                spent_s += (cost_s := time.monotonic() - began)
            builds += [build] if all(build.launches != other.launches for other in builds) else []
    for key, one in builder.known.items():
        one.launches = max(build.launches[key] for build in (rival, *builds))
    return rival, builds, notes


def _launched_on(target: Target, call: Call, plan: Plan) -> list[LaunchedKernel]:
    """The kernels that the target would get."""
    recorder = LaunchRecorder({}, DEFAULT)

    def run(compiled: Any) -> list[LaunchedKernel]:
        call.run(compiled)
        return [replace(one, launches=recorder.launches[key]) for key, one in recorder.known.items()]

    return compile(call, plan, FakeGpu(target), [recorder], run)
