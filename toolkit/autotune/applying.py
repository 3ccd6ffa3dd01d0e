"""Applying a tuning: to a function as a plan, and to a hand-written kernel as its config."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import triton

from toolkit import machine
from toolkit._seam.inductor.backend import check_options
from toolkit._seam.triton import jit
from toolkit._seam.triton.jit import Decorated
from toolkit.autotune.rewrites.combine import Rewrites
from toolkit.autotune.tasks.code_shapes import CODE_SHAPES
from toolkit.compiler import callables
from toolkit.compiler.plan import Heuristics, KernelChoice, Plan, SizedChoice, TunedPlan
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.kernels.edits import Edit
from toolkit.kernels.handwritten import KernelCopy
from toolkit.machine import mismatch, target_of
from toolkit.passes.applying import planned
from toolkit.passes.definition import DEFINED, Pass
from toolkit.records.target import Target
from toolkit.records.tuning import DEFAULT, Config, Pin, PinReport, TuningRecord, Value

# A file may set switches and numbers. Other options can name programs or hold code, so they come from the caller alone.
_TEXT_OPTIONS = ("max_autotune_gemm_backends", "max_autotune_conv_backends", "max_autotune_gemm_search_space")

Matmuls = dict[tuple[int, int, int], Config]  # what max-autotune chose for each matmul's (M, N, K)


def to_function(record: TuningRecord, fn: Any, options: Mapping[str, Any] | None = None, strict: bool = False) -> Any:
    """`fn` compiled as it was when tuned, launching the winners."""
    return callables.apply(fn, Plan(check_options(options), tuned=replace(tuned_plan(record), strict=strict)))


def tuned_plan(record: TuningRecord) -> TunedPlan:
    kernels = kernel_choices(record)
    matmuls = {kernel.matmul: kernel.default for kernel in record.used if kernel.matmul and kernel.default}
    is_this_torch = record.platform.torch == machine.current_platform("").torch  # another may have other options
    plan = Plan(
        check_options(storable_options(record.options)) if is_this_torch else {},
        record.dynamic,
        passes=planned([_kept_pass(record, name) for name in record.passes]),
        heuristics=heuristics(record.code_shape, matmuls if searches_templates(record.options) else None),
        kernels=kernels,
    )
    times_us = {k.key: k.launches * k.winner.timing.median_us for k in record.used if k.winner}
    keys = frozenset(kernel.key for kernel in record.kernels)
    sized = [SizedChoice(k.key, k.source, k.sizes, kernels.get(k.key)) for k in record.used if k.sizes]
    return TunedPlan(plan, record.platform, keys, record.backward, record.name, times_us, (*sized,) * record.dynamic)


def kernel_choices(record: TuningRecord) -> dict[str, KernelChoice]:
    kernels = {}
    for kernel in record.kernels:
        if winner := kernel.winner:
            change = None if winner.variant == DEFAULT else Edit.named(winner.variant) or Rewrites.named(winner.variant)
            kernels[kernel.key] = KernelChoice(winner.config, change, kernel.winning_key)
    return kernels


def _kept_pass(record: TuningRecord, name: str) -> str | Pass:
    """A tuning holds no code, so a pass of the user's own is the one that has its name in this process."""
    checked = next((change.digest for change in record.changes if change.name == name), None)
    if checked is None:
        return name
    if name not in DEFINED:
        raise ToolkitError(f"This tuning uses your pass {name!r:.60}. Define or import it before you apply the tuning.")
    if checked and DEFINED[name].code_digest != checked:
        message = f"The pass {name:.60} has changed since it was checked and timed, and runs as it is now. Tune again."
        warnings.warn(message, ToolkitWarning, stacklevel=5)
    return DEFINED[name]


def heuristics(code_shape: str, matmuls: Matmuls | None) -> Heuristics:
    """Those of a code shape. With `matmuls`, templates are not searched."""
    if code_shape != DEFAULT and code_shape not in CODE_SHAPES:
        raise ToolkitError(
            f"This tuning uses the code shape {code_shape!r:.40}, which is unknown. Upgrade the toolkit."
        )
    return replace(Heuristics() if code_shape == DEFAULT else CODE_SHAPES[code_shape].heuristics, matmuls=matmuls)


def storable_options(options: Mapping[str, Any]) -> dict[str, Value]:
    return {
        name: value for name, value in options.items() if type(value) in (bool, int, float) or name in _TEXT_OPTIONS
    }


def searches_templates(options: Mapping[str, Any]) -> bool:
    """Whether Inductor times templates under these options."""
    return bool(options.get("max_autotune") or options.get("max_autotune_gemm"))


def check_names(decorated: Decorated, arguments: Iterable[str], configs: list[Config], target: Target) -> None:
    name, parameters = decorated.function.__name__, decorated.function.signature.parameters
    options = jit.option_names(target)
    needed = {key for key, parameter in parameters.items() if parameter.default is parameter.empty}
    needed -= {*arguments, *(key for key, _ in decorated.heuristics)}
    for config in configs:
        if missing := needed - config.keys():
            raise ToolkitError(f"{name} gets no value for {min(missing)}. Pass it as an argument, or put it in space=.")
        for key, value in config.items():
            if key in arguments:
                raise ToolkitError(f"{key} is both an argument and part of the space. Leave it out of one.")
            if key not in parameters and key not in options:
                raise ToolkitError(
                    f"{key!r:.40} is no parameter of {name}, no option of tk.tune, and no option of Triton "
                    f"{triton.__version__} for {target}. Leave it out."
                )
            if key not in parameters and isinstance(value, str):  # such options name files and tools
                raise ToolkitError(f"The option {key} takes text, which a tuning does not store. Leave it out.")


class PinnedKernel:
    """A kernel under one config: `pinned[grid](*args)`, or `pinned(*args)` where the grid is known."""

    def __init__(
        self, kernel: Any, config: Config, pin: Pin, grid: Any = None, keywords: Mapping[str, Any] = {}
    ) -> None:
        self._kernel, self._keywords, self._grid, self._pin = kernel, {**keywords, **config}, grid, pin

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return partial(self._kernel.run, grid=grid, warmup=False, **self._keywords)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._grid is None:
            raise ToolkitError("A saved tuning holds no grid. Launch it as kernel[grid](*args).")
        return self[self._grid](*args, **kwargs)

    def pinned(self) -> PinReport:
        """Whether the winner is what launches."""
        return PinReport((self._pin,))


def to_kernel(
    record: TuningRecord, kernel: Any, grid: Any = None, keywords: Mapping[str, Any] = {}, strict: bool = False
) -> PinnedKernel:
    """`kernel` under the winning config. If the tuning is of other code or another GPU, under its default."""
    if not jit.is_kernel(kernel) or len(record.kernels) != 1:
        raise ToolkitError(f"This is a tuning of the Triton kernel {record.name:.60}. Apply it to that kernel.")
    decorated, (tuned,) = jit.undecorate(kernel), record.kernels
    copy = KernelCopy.of(decorated.function)
    problem = mismatch(record.platform) or ("" if copy.digest == tuned.key else "the kernel or a helper has changed")
    if problem and strict:
        raise ToolkitError(f"This tuning does not apply: {problem}. Tune again, or leave strict out.")
    if not problem and tuned.winner is None:
        reasons = "; ".join(dict.fromkeys(trial.reason for trial in tuned.trials if trial.reason))
        raise ToolkitError(f"No config of {record.name:.60} passed: {reasons:.300}. See .trials, and fix the kernel.")
    config = tuned.winner.config if tuned.winner and not problem else tuned.default or {}
    if problem:
        message = f"This tuning is not applied, and the kernel's default is used: {problem}. Tune again."
        warnings.warn(message, ToolkitWarning, stacklevel=3)
    pin = Pin(record.name, DEFAULT, None if problem else config, problem)
    if problem and decorated.configs:
        return PinnedKernel(kernel, {}, pin, grid, keywords)
    if torch.cuda.is_available():
        supplied = [name for name in decorated.function.signature.parameters if name not in config]
        check_names(decorated, supplied, [config], target_of())
    fresh = copy.build()
    return PinnedKernel(
        triton.heuristics(dict(decorated.heuristics))(fresh) if decorated.heuristics else fresh,
        config,
        pin,
        grid,
        keywords,
    )
