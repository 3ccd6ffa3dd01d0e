"""`tk.tune`."""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from toolkit import machine
from toolkit.autotune.space import Constraint
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.records import target as targets


def tune(
    fn: Any,
    /,
    *args: Any,
    budget_s: float = 20,
    strategy: Any = None,
    trials: int | None = None,
    seed: int = 0,
    space: Any = None,
    constraints: Constraint | Sequence[Constraint] = (),
    sweep: Mapping[Any, Sequence[Any]] | None = None,
    grid: Any = None,
    reference: Callable[..., Any] | None = None,
    backward: bool = False,
    dynamic: bool | None = None,
    options: Mapping[str, Any] | None = None,
    passes: bool | Sequence[Any] = True,
    cuda_graphs: bool = False,
    memory_gb: float | None = None,
    graph_budget_s: float = 150,
    variants: bool = True,
    approximate: bool | float = False,
    tolerance: float | None = None,
    timeout_s: float = 5,
    store: str | os.PathLike[str] | bool = True,
    executor: Any = None,
    target: Any = None,
    progress: bool = True,
    kwargs: Mapping[str, Any] | None = None,
    **more: Any,
) -> Any:
    """Find the fastest correct form of a function or module, or the fastest launch of one `@triton.jit` kernel.

    >>> t = tk.tune(model, ids, backward=True, cuda_graphs=True)
    >>> t = tk.tune(kernel, x, out, n, grid=grid, space={"BLOCK": [256, 512], "num_warps": [2, 4]})

    The graph comes first: `passes` (all built-in ones and Inductor's settings, or a list, or False) are tried for up to
    `graph_budget_s`. `cuda_graphs` allows CUDA graphs, and `memory_gb` limits the step's peak.

    Then the kernels: `strategy` ("model", "exhaustive", "random", "coordinate", "optuna" or a class) tries up to
    `trials` configs a kernel for up to `budget_s`. `space` and `constraints` say which; `sweep` tunes several sets of
    arguments.

    For a kernel: `grid` as for a launch, and `reference`, which does the same to the arguments in PyTorch.
    For a function: `backward`, `dynamic` and Inductor's `options`; `variants` also searches rewrites of the code,
    and `approximate` hardware approximations, within that relative error.

    The check: `tolerance` between two configs' outputs, and `timeout_s` for one launch.
    The place: trials persist in `store`, and run on `executor`. With `target`, they are compiled and not run.

    `kwargs` and other keywords go to `fn`. Returns a Tuning, or a Sweep. The arguments are as they were afterwards.
    """
    machine.require("tk.tune", "torch", "triton")
    from toolkit._seam.inductor.backend import check_options
    from toolkit.autotune import strategies
    from toolkit.autotune import sweep as sweeping
    from toolkit.autotune.settings import Settings
    from toolkit.compiler.call import Call

    if not callable(fn) and not hasattr(fn, "run"):
        raise ToolkitError(f"tk.tune takes a function, a module or a @triton.jit kernel, not a {type(fn).__name__}.")
    if sweep is not None and args:
        raise ToolkitError("sweep= holds the arguments for each shape. Pass no others beside it.")
    # A function that has a parameter of one of these names was given it as a keyword before `tune` had one too.
    step = {"passes": passes, "cuda_graphs": cuda_graphs, "memory_gb": memory_gb, "graph_budget_s": graph_budget_s}
    for key in _parameters(fn) & step.keys() - {*(kwargs if isinstance(kwargs, Mapping) else ())}:
        if step[key] is not (default := (tune.__kwdefaults__ or {})[key]):
            more[key], step[key] = step[key], default
    step |= {"passes": _passes(step["passes"]), "searches_options": step["passes"] is True}
    name, factory = strategies.lookup(strategy or ("model" if target is None else "exhaustive"))
    settings = Settings(
        budget_s=budget_s,
        strategy=name,
        factory=factory,
        trials=trials,
        seed=seed,
        space=space,
        constraints=constraints if isinstance(constraints, (list, tuple)) else [constraints],  # type: ignore[list-item]
        grid=grid,
        reference=reference,
        dynamic=dynamic,
        options=check_options(options),
        variants=variants,
        approximate=approximate,
        tolerance=tolerance,
        timeout_s=timeout_s,
        store=store,
        executor=_executor(executor),
        target=None if target is None else targets.lookup(target),
        progress=progress,
        **step,  # type: ignore[arg-type]
    )
    tune_one = partial(_tune_one, Call.of(fn, (), kwargs, more, backward))
    return tune_one(args, settings) if sweep is None else sweeping.run(sweep, settings, tune_one)


def _parameters(fn: Any) -> set[str]:
    try:
        return set(inspect.signature(getattr(fn, "forward", None) or getattr(fn, "fn", fn)).parameters)
    except (TypeError, ValueError):
        return set()


def _passes(given: Any) -> list[Any]:
    """The passes that `passes=` means."""
    from toolkit.passes import ALTERNATIVES, BUILT_IN
    from toolkit.passes.applying import planned

    built_in = BUILT_IN | ALTERNATIVES
    if isinstance(given, bool):
        return list(built_in.values()) * given
    if not isinstance(given, (list, tuple)):
        raise ToolkitError(f"passes={given!r:.40} makes no sense. Pass True, False or a list of passes and names.")
    found = list(dict.fromkeys(each.definition for each in planned(given)))
    for each in found:
        if built_in.get(each.name, each) is not each or sum(other.name == each.name for other in found) > 1:
            raise ToolkitError(
                f"Two passes are named {each.name:.60}, and a tuning knows one by its name. Rename yours."
            )
    return found


def _executor(given: Any) -> Any:
    """The executor that `executor=` means."""
    from toolkit.autotune.cluster import RayExecutor
    from toolkit.autotune.executors import LocalExecutor

    if given is None or given in ("local", "ray"):
        return RayExecutor() if given == "ray" else LocalExecutor()
    if not callable(getattr(given, "start", None)):
        raise ToolkitError(f'executor={given!r:.40} is unknown. Pass "local", "ray", a LocalExecutor or a RayExecutor.')
    return given


def _tune_one(call: Any, args: Sequence[Any], settings: Any) -> Any:
    from toolkit import ranks
    from toolkit._seam.triton.jit import is_kernel
    from toolkit.autotune import functions, handwritten
    from toolkit.compiler import installing

    tune_call = handwritten.tune_kernel if is_kernel(call.fn) else functions.tune_function
    may_have_collectives = not (is_kernel(call.fn) or settings.target) and getattr(settings.executor, "together", True)
    with installing.paused(), ranks.together(may_have_collectives):
        tuning = tune_call(replace(call, args=tuple(args)), settings)
    record = tuning.record
    if is_kernel(call.fn) and record.basis == "measured" and record.ended != "interrupt" and tuning.best is None:
        warnings.warn(f"No config of {record.name} passed. .trials has the reasons.", ToolkitWarning, stacklevel=3)
    for note in record.notes:
        warnings.warn(note, ToolkitWarning, stacklevel=3)
    return tuning
