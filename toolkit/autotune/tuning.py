"""`tk.tune`."""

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
    """Find the fastest correct launch of every kernel of a function or module, or of one `@triton.jit` kernel.

    >>> t = tk.tune(fn, x, budget_s=20)
    >>> t = tk.tune(kernel, x, out, n, grid=grid, space={"BLOCK": [256, 512], "num_warps": [2, 4]})

    The search: `strategy` ("model", "exhaustive", "random", "coordinate", "optuna" or a class) tries up to `trials`
    configs a kernel for up to `budget_s`. `space` and `constraints` say which; `sweep` tunes several sets of arguments.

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
    )
    tune_one = partial(_tune_one, Call.of(fn, (), kwargs, more, backward))
    return tune_one(args, settings) if sweep is None else sweeping.run(sweep, settings, tune_one)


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
    from toolkit._seam.triton.jit import is_kernel
    from toolkit.autotune import functions, handwritten

    tune_call = handwritten.tune_kernel if is_kernel(call.fn) else functions.tune_function
    tuning = tune_call(replace(call, args=tuple(args)), settings)
    record = tuning.record
    if is_kernel(call.fn) and record.basis == "measured" and record.ended != "interrupt" and tuning.best is None:
        warnings.warn(f"No config of {record.name} passed. .trials has the reasons.", ToolkitWarning, stacklevel=3)
    for note in record.notes:
        warnings.warn(note, ToolkitWarning, stacklevel=3)
    return tuning
