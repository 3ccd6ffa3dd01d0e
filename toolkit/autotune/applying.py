"""A tuning as a plan, and a function compiled with that plan."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from toolkit import machine
from toolkit._seam.inductor.backend import check_options
from toolkit.autotune.rewrites.combine import Rewrites
from toolkit.autotune.tasks.code_shapes import CODE_SHAPES
from toolkit.compiler import callables
from toolkit.compiler.plan import Heuristics, KernelChoice, Plan, TunedPlan
from toolkit.errors import ToolkitError
from toolkit.records.tuning import DEFAULT, Config, TuningRecord, Value

# A file may set switches and numbers. Other options can name programs or hold code, so they come from the caller alone.
_TEXT_OPTIONS = ("max_autotune_gemm_backends", "max_autotune_conv_backends", "max_autotune_gemm_search_space")

Matmuls = dict[tuple[int, int, int], Config]  # what max-autotune chose for each matmul's (M, N, K)


def apply(record: TuningRecord, fn: Any, options: Mapping[str, Any] | None = None) -> Any:
    """`fn` compiled as it was when tuned, launching the winners."""
    return callables.apply(fn, Plan(check_options(options), tuned=tuned_plan(record)))


def tuned_plan(record: TuningRecord) -> TunedPlan:
    kernels = {}
    for kernel in record.kernels:
        if winner := kernel.winner:
            change = None if winner.variant == DEFAULT else Rewrites.named(winner.variant)
            kernels[kernel.key] = KernelChoice(winner.config, change, kernel.winning_key)
    matmuls = {kernel.matmul: kernel.default for kernel in record.used if kernel.matmul and kernel.default}
    is_this_torch = record.platform.torch == machine.current_platform("").torch  # another may have other options
    plan = Plan(
        check_options(storable_options(record.options)) if is_this_torch else {},
        record.dynamic,
        heuristics=heuristics(record.code_shape, matmuls if searches_templates(record.options) else None),
        kernels=kernels,
    )
    return TunedPlan(plan, record.platform, frozenset(kernel.key for kernel in record.kernels), record.backward)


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
