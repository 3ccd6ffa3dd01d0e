"""`tk.check`: an op's eager, CPU and GPU forms against a reference, on many variations of one example."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from toolkit import machine
from toolkit.compiler.plan import Plan
from toolkit.emulator.checking import examples as inputs
from toolkit.emulator.checking import recipes
from toolkit.emulator.checking.comparison import Limits
from toolkit.emulator.checking.expectations import CheckedOp
from toolkit.emulator.checking.report import CheckFailed, Report
from toolkit.errors import ToolkitError
from toolkit.records.check import FORMS
from toolkit.records.target import Target, lookup

__all__ = ["CheckFailed", "Report", "check"]

MAX_ELEMENTS = 1 << 25


def check(
    op: Callable[..., Any],
    /,
    *examples: Any,
    reference: Callable[..., Any] | None = None,
    tolerance: tuple[float, float] | None = None,
    target: str | Target | Mapping[str, Any] | None = None,
    forms: Sequence[str] = FORMS,
    vary: Sequence[str] = recipes.KINDS,
    dtypes: Sequence[torch.dtype] | None = None,
    slack: bool = True,
    seed: int = 0,
    timeout_s: float = 180.0,
    options: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **more: Any,
) -> Report:
    """Compare `op` run eagerly, compiled for the CPU and compiled for a GPU with `reference` in float64.

    `examples` are the arguments of one valid call; `kwargs` and unknown keywords go to `op` too. The reference
    defaults to the op's own, or to the op run eagerly. The GPU form runs on this machine's GPU, or with none or with
    `target=`, in the emulator. `options` are Inductor's, and may hold "mode". `tolerance` is (rtol, atol), and a small
    result is also held to its own scale. `forms`, `vary` and `dtypes` narrow what is tried. `slack=False` stops
    excusing errors that the rounding of the inputs explains. `timeout_s` bounds each case.

    >>> tk.check(softcap, x, reference=lambda x: 50 * torch.tanh(x / 50)).assert_ok()
    """
    forms, vary = _chosen("forms", forms, FORMS), _chosen("vary", vary, recipes.KINDS)
    machine.require("tk.check", "torch", "triton", "compiler")
    from toolkit.compiler.callables import split
    from toolkit.compiler.compiling import default_target, plan_for_tool
    from toolkit.emulator.checking.gpu_worker import GpuWorker
    from toolkit.emulator.checking.session import CheckSession

    if not callable(op) or not (reference is None or callable(reference)):
        raise ToolkitError("The op and its reference must be callable: tk.check(op, x, reference=torch.tanh).")
    if not forms or not timeout_s > 0:
        raise ToolkitError("There must be at least one of forms=, and timeout_s must be above 0.")
    if dtypes is not None and not (isinstance(dtypes, Sequence) and all(isinstance(d, torch.dtype) for d in dtypes)):
        raise ToolkitError(f"dtypes is {dtypes!r:.60}. Pass a list such as [torch.float32, torch.bfloat16].")
    if not isinstance(kwargs, (Mapping, type(None))):
        raise ToolkitError(f"kwargs is a {type(kwargs).__name__}. Pass the op's keywords as a dict: {{'dim': 0}}.")
    # CUDA graphs change how kernels are launched, not what they compute.
    plan = split(op)[1].then(plan_for_tool(op, options, None)).then(Plan({"triton.cudagraphs": False}))
    on_gpu = target is None and "gpu" in forms and torch.cuda.is_available()
    gpu = machine.target_of() if on_gpu else default_target(op) if target is None else lookup(target)
    op = split(op)[0]  # a compiled function would be no reference for a compiled form
    limits = _limits(op, tolerance, slack)
    example = _example(inputs.Arguments(examples, {**(kwargs or {}), **more}))
    op = _on_cpu(op)
    reference = reference or getattr(op, "reference", None)
    if getattr(op, "is_random", False) is True and "rng_seed" not in example.call.kwargs:
        op = partial(op, rng_seed=seed)  # under one seed, all forms of a toolkit op draw the same numbers
    subject = CheckedOp(op, _on_cpu(split(reference)[0]) if callable(reference) else op, example, seed, slack)
    worker = GpuWorker() if on_gpu else None
    session = CheckSession(subject, limits, forms, gpu, worker, timeout_s, replace(plan, backend=None))
    with torch.inference_mode(False), torch.enable_grad():
        return session.report(recipes.recipes(example, vary, dtypes))


def _chosen(name: str, given: Any, known: Sequence[str]) -> list[str]:
    given = [given] if isinstance(given, str) or not isinstance(given, (Sequence, set)) else list(given)
    if unknown := [each for each in given if each not in known]:
        raise ToolkitError(f"{name}= has no {unknown[0]!r:.40}. Choose among {', '.join(known)}.")
    return [each for each in known if each in given]


def _limits(op: Any, tolerance: Any, slack: bool) -> Limits:
    stated = getattr(op, "tolerance", None) if tolerance is None else tolerance
    if stated is None:
        return Limits(slack=slack)
    pair = isinstance(stated, Sequence) and len(stated) == 2
    if not (pair and all(isinstance(part, (int, float)) and 0 <= part < math.inf for part in stated)):
        raise ToolkitError(f"The tolerance is {stated!r:.60}. Give (rtol, atol), such as (1e-3, 1e-5).")
    rtol, atol = map(float, stated)
    if tolerance is None:
        return Limits((rtol, atol), "declared by the op", slack=slack)
    return Limits((rtol, atol), "given", exactly_for=torch.float32, slack=slack)


def _example(call: inputs.Arguments) -> inputs.ExampleInputs:
    if not call.tensors:
        raise ToolkitError("tk.check needs an example to vary. Pass the op's arguments after it: tk.check(op, x).")
    if any(tensor.is_meta or tensor.layout != torch.strided or tensor.is_nested for tensor in call.tensors):
        raise ToolkitError("The example needs ordinary tensors with values, not meta, sparse or nested ones.")
    if (count := sum(tensor.numel() for tensor in call.tensors)) > MAX_ELEMENTS:
        raise ToolkitError(
            f"The example has {count:,} elements, and the limit is {MAX_ELEMENTS:,}. Pass a small one: "
            "tk.check makes large cases by itself."
        )
    with torch.inference_mode(False):
        copies = [inputs.copied(tensor) for tensor in call.tensors]
    return inputs.ExampleInputs(call.with_tensors(copies), any(tensor.requires_grad for tensor in call.tensors))


def _on_cpu(fn: Any) -> Any:
    return copy.deepcopy(fn).cpu() if isinstance(fn, torch.nn.Module) else fn
