"""`tk.profile`."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from toolkit import machine
from toolkit.compiler.call import Call
from toolkit.errors import ToolkitError
from toolkit.processes.failures import CompileFailed
from toolkit.profiler.result import Profile
from toolkit.records.target import Target, lookup
from toolkit.views.plain import size

if TYPE_CHECKING:  # it needs Triton, which reading a saved profile must not
    from toolkit.compiler.plan import Plan


class OutOfGpuMemory(ToolkitError):
    """The step does not fit on this GPU. `.profile` is the estimated one, unless the estimate failed too."""

    profile: Profile | None = None


def profile(
    fn: Callable[..., Any],
    /,
    *args: Any,
    target: str | Target | Mapping[str, Any] | None = None,
    backward: bool = False,
    compile: bool = True,
    dynamic: bool | None = None,
    options: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **more: Any,
) -> Profile:
    """Where the time and memory of a call go, and what would win them back.

    With CUDA tensors the profile is measured. With `target` it is estimated for that GPU, from CPU, meta or CUDA
    tensors. `fn` is a module, a function or a whole step, compiled already or not; with `compile=False` it runs as it
    is, and only what it compiles by itself is compiled. `options` are Inductor's, and may hold "mode". `kwargs` and
    other keywords go to `fn`. It is called several times; tensors, optimizers and generators are then put back.

    >>> p = tk.profile(model, ids, backward=True)
    >>> p.findings[0], p.table(by="module"), p.memory()
    """
    machine.require("tk.profile", "torch", "triton", "compiler")
    from toolkit.compiler.compiling import plan_for_tool
    from toolkit.profiler import assembly

    if not callable(fn):
        raise ToolkitError(f"profile needs a function or a module, not a {type(fn).__name__}.")
    if not (isinstance(backward, bool) and isinstance(compile, bool) and isinstance(dynamic, (bool, type(None)))):
        raise ToolkitError("backward and compile are True or False, and dynamic is True, False or None.")
    call = replace(Call.of(fn, args, kwargs, more, backward).detached(), needs_compiling=compile)
    call.check_arguments("tk.profile")
    plan = plan_for_tool(fn, options, dynamic)
    devices = {tensor.device for tensor in call.tensors}
    if foreign := {device.type for device in devices} - {"cpu", "cuda", "meta"}:
        raise ToolkitError(f"profile takes CPU, CUDA and meta tensors, not {min(foreign)}. Move them to one.")
    if target is not None:
        return Profile(assembly.estimated(call, plan, lookup(target)))
    estimate = 'With target="h100" the profile is estimated for that GPU.'
    machine.require("With no target=, tk.profile", "gpu", otherwise=estimate)
    gpus = {device for device in devices if device.type == "cuda"}
    if len(gpus) > 1 or (devices and not gpus):
        raise ToolkitError(f"tk.profile measures one GPU, and these tensors are on {len(gpus) or 'none'}. {estimate}")
    gpu = gpus.pop() if gpus else torch.device("cuda", torch.cuda.current_device())
    try:
        with torch.cuda.device(gpu):
            return Profile(assembly.measured(call, plan, gpu))
    except CompileFailed as error:
        if "OutOfMemoryError" not in error.details:
            raise
    # Out here, no traceback holds the step's tensors any more.
    gc.collect()
    torch.cuda.empty_cache()
    raise out_of_memory(call, plan, machine.target_of(gpu), torch.cuda.mem_get_info(gpu)[0])


def out_of_memory(call: Call, plan: "Plan", target: Target, free_bytes: int) -> OutOfGpuMemory:
    """The error for a step that did not fit, with its estimated profile."""
    from toolkit.profiler import assembly

    words = f"This step ran out of memory on the {target}, which has {size(free_bytes)} free beside your tensors."
    try:
        estimate = Profile(assembly.estimated(call, plan, target))
    except ToolkitError as error:
        return OutOfGpuMemory(f"{words} Try a smaller batch. It could not be estimated either: {error}")
    failure = OutOfGpuMemory(f"{words} The error's .profile is this estimate:\n\n{estimate!r}")
    failure.profile = estimate
    return failure
