"""`compile`: inspecting, emulating and tuning differ only in where they compile, and in what they observe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from toolkit import machine
from toolkit._seam.dynamo.modules import keep_layers_lines
from toolkit._seam.inductor import backend
from toolkit._seam.inductor.watching.handwritten import refuse_gluon_in_graphs
from toolkit.compiler.call import Call
from toolkit.compiler.callables import CompiledFunction, split
from toolkit.compiler.places import Where
from toolkit.compiler.plan import Plan
from toolkit.patching import Patches
from toolkit.records.target import TARGETS, Target


class Observer:
    """Records or steers a compilation through any of three hooks. See `CompiledFunction` for the last two."""

    on_wrapper: Callable[[backend.Wrapper], None] | None = None
    on_inputs: Callable[[Sequence[Any]], None] | None = None

    def watch(self, patches: Patches) -> None:
        """Called before anything is compiled."""


def compile(
    call: Call,
    plan: Plan,
    where: Where,
    observers: Sequence[Observer] = (),
    run: Callable[[Any], Any] | None = None,
) -> Any:
    """Compile the call's function with `plan` on top of its own settings, and return `run(compiled)`.

    By default that is the call's Results. From a child, what `run` returns comes back pickled.

    >>> compile(Call(fn, (x,)), Plan(), FakeGpu(target), [capture], run=lambda compiled: compiled(x).shape)
    """
    original, own = split(call.fn)

    def work(patches: Patches) -> Any:
        if not where.keeps_what_it_compiles:
            lay_over(patches, plan.options, where.allows_cuda_graphs)
        for observer in observers:
            observer.watch(patches)
        on_wrapper = next((each.on_wrapper for each in observers if each.on_wrapper), None)
        on_inputs = next((each.on_inputs for each in observers if each.on_inputs), None)
        compiled = call.fn
        if call.needs_compiling:
            compiled = CompiledFunction(original, own.then(plan), where.keeps_what_it_compiles, on_wrapper, on_inputs)
        return (run or call.run)(compiled)

    return where.run(work, replace(call, fn=original).tensors)


def lay_over(patches: Patches, options: Mapping[str, Any], cuda_graphs: bool = False) -> None:
    """A tool's options also reach the functions that the call compiles by itself."""
    refuse_gluon_in_graphs(patches)
    keep_layers_lines(patches)
    # CUDA graphs change how kernels are launched, not what they are, and they need a real GPU.
    backend.lay_over(patches, options if cuda_graphs else {**options, "triton.cudagraphs": False})


def plan_for_tool(fn: Any, options: Mapping[str, Any] | None, dynamic: bool | None) -> Plan:
    """From a tool's `options=` and `dynamic=`. The default, static sizes, gives way to a compiled function's own."""
    is_compiled = split(fn) != (fn, Plan())
    return Plan(backend.check_options(options), (dynamic or None) if is_compiled else dynamic)


def default_target(fn: Any) -> Target:
    """The GPU to emulate where none is named: the one that `fn` was tuned on, so that its winners run, else an H100."""
    tuned = split(fn)[1].tuned
    if tuned and torch.cuda.is_available() and not machine.mismatch(tuned.platform):
        return machine.target_of()
    known = (target for target in TARGETS.values() if tuned and target.name == tuned.platform.card)
    return next(known, TARGETS["h100"])
