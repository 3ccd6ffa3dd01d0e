"""Hand-written kernels that are launched outside any graph, with the specialisation that Triton's own JIT gives them.

Each is wrapped in a module like those that Inductor writes, so that it compiles and exports as they do.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import triton
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code as with_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import FixedGrid
from triton.runtime import autotuner, jit

from toolkit._seam.inductor import autotuners
from toolkit._seam.inductor.watching import gluon, origins
from toolkit._seam.inductor.watching.draft import KernelDraft
from toolkit._seam.patching import Patches
from toolkit._seam.triton.jit import specialise
from toolkit.codegen import kernel_records
from toolkit.errors import ToolkitError, fp64_cause
from toolkit.records.kernel import Argument, KernelRecord, Launch, Origin, outgrows_int32


class EagerKernels:
    """Records launches while `listening`. Unless `on_card`, nothing is launched or timed."""

    def __init__(self, patches: Patches, on_card: bool) -> None:
        self.records: dict[str, KernelRecord] = {}
        self.listening, self.skipped = True, False
        trials: list[list[Any]] = []

        @patches.around(jit.JITFunction, "run")
        @torch._dynamo.disable
        def run(original: Any, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if not warmup and trials:
                trials[-1].append((kernel, args, grid, kwargs))
            elif not warmup and self.listening:
                self._add(_record(kernel, args, grid, kwargs))
            self.skipped |= not on_card
            return original(kernel, *args, grid=grid, warmup=warmup, **kwargs) if on_card else None

        @patches.around(autotuner.Autotuner, "run")
        @torch._dynamo.disable
        def tune(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
            if not on_card:  # ranks are no timings, so they must not reach the disk; nor may another GPU's apply
                tuner.cache_results, tuner.cache, tuner._bench = False, {}, lambda *a, **k: [0.0]
            trials.append([])
            try:
                result = original(tuner, *args, **kwargs)
            finally:
                launches = trials.pop()
            if launches and self.listening:
                record, configs = _record(*launches[-1]), tuple(map(kernel_records.settings, tuner.configs))
                basis: Any = "only" if len(configs) == 1 else "timed" if on_card else "guessed"
                config = kernel_records.settings(tuner.best_config)
                self._add(replace(record, configs=configs, config=config, config_basis=basis))
            return result

    def _add(self, record: KernelRecord) -> None:
        if known := self.records.get(record.module):
            kept = record if outgrows_int32(record.arguments, known.arguments) else known
            record = replace(kept, launches=known.launches + record.launches)
        self.records[record.module] = record


@contextmanager
def naming_fp64_arguments(kernel: Any) -> Iterator[None]:
    """Around a launch by Inductor's wrapper: add the likely cause to a hand-written kernel's error about fp64."""
    try:
        yield
    except ToolkitError as error:
        floats = [name for name, kind in kernel.triton_meta["signature"].items() if kind == "fp64"]
        if floats and kernel.custom_kernel and re.search(r"\b(fp?|float)64\b", str(error)):
            error.args = (f"{error}\n{fp64_cause(floats)}",)
        raise


def _record(kernel: Any, args: tuple[Any, ...], grid: Any, kwargs: dict[str, Any]) -> KernelRecord:
    target = triton.runtime.driver.active.get_current_target()
    try:
        bound, given, options, signature, constants, hints = specialise(kernel, target, args, kwargs, kwargs)
    except (TypeError, KeyError) as error:
        reason = str(error).replace("dynamic_func()", "it")
        raise ToolkitError(f"The arguments do not fit {kernel.__name__}{kernel.signature}: {reason}.") from None
    if any(isinstance(kind, tuple) for kind in signature.values()):
        raise ToolkitError(
            f"{kernel.__name__} takes a tuple, which inspect cannot describe. Pass its items one by one."
        )
    names, blocks = list(bound), _grid(grid, bound)
    fixed = {names[path[0]]: getattr(value, "value", value) for path, value in constants.items()}
    tunable = {p.name for p in kernel.params if p.is_constexpr and isinstance(fixed[p.name], (int, float, str))}
    config = {name: fixed.pop(name) for name in names if name in tunable}
    config |= {"num_warps": options.num_warps, "num_stages": options.num_stages}
    config |= {key: value for key, value in given.items() if key in vars(options) and value is not None}
    config = {key: value for key, value in config.items() if (key, value) != ("num_ctas", 1)}
    helpers = [value for value in fixed.values() if isinstance(value, jit.JITFunction)]
    literals = ", ".join(f"{name!r}: {_literal(value)}" for name, value in fixed.items())
    device = DeviceProperties.create(torch.device("cuda", torch.cuda.current_device()))
    hints = {path: hint for path, hint in hints.items() if hint and signature[names[path[0]]] != "constexpr"}
    meta = {**FixedGrid.setup_grid_as_args(), "kernel_name": kernel.__name__, "assert_indirect_indexing": False}
    module = "\n".join(
        [
            inspect.cleandoc(TritonKernel.gen_common_triton_imports()),
            *(gluon.imports(kernel, list(fixed.values())) if kernel.is_gluon() else ()),
            *map(_source, helpers),
            f"@triton_heuristics.user_autotune(\n    configs=[{config!r}],\n    inductor_meta={meta!r},",
            f"    triton_meta={{'signature': {signature!r}, 'device': {device!r}, 'constants': {{{literals}}},",
            f"                 'configs': [{hints!r}]}},\n    filename=__file__,\n    custom_kernel=True,\n)",
            _source(kernel),
        ]
    )
    code = kernel.fn.__code__
    place = origins.place_of([(code.co_filename, code.co_firstlineno, f"def {kernel.__name__}(...)")])
    draft = KernelDraft([Origin(kernel.__name__, "triton_kernel", place=place)], [Launch()], call=list(blocks))
    for param in kernel.params:
        _declare(draft, param, bound[param.name], signature[param.name])
    return kernel_records.triton_record(kernel.__name__, None, draft, autotuners.load(module, kernel.__name__))


def _source(function: Any) -> str:
    text = f"@triton.jit\n{with_helpers(function)}"
    return re.sub(r"(?m)^@triton\.jit$", "@gluon.jit", text) if function.is_gluon() else text


def _grid(grid: Any, bound: dict[str, Any]) -> tuple[int, ...]:
    blocks = grid(bound) if callable(grid) else grid
    if not isinstance(blocks, (tuple, list)) or not 1 <= len(blocks) <= 3:
        raise ToolkitError(f"The grid is {blocks!r:.40}. Give one to three sizes, such as grid=(128,), or a function.")
    return (*map(int, blocks), 1, 1)[:3]


def _literal(value: Any) -> str:
    if isinstance(value, jit.JITFunction):
        return value.__name__
    return f"tl.dtype({value.name!r})" if isinstance(value, triton.language.dtype) else repr(value)


def _declare(draft: KernelDraft, param: Any, value: Any, kind: str) -> None:
    name, tensor = param.name, getattr(value, "base", value)
    exempt = param.do_not_specialize or param.do_not_specialize_on_alignment
    if kind == "constexpr":
        role, shown, why_not = "constexpr", "", ""
    elif isinstance(tensor, torch.Tensor):
        draft.tensor_bytes[name] = tensor.numel() * tensor.element_size()
        role, shown = "pointer" if kind.startswith("*") else "descriptor", ""
        offset = tensor.storage_offset()
        why_not = (
            f"{name} is a view at offset {offset}, and {offset * tensor.element_size()} bytes is not a multiple of 16"
        )
        why_not = why_not if role == "pointer" else "a TMA descriptor carries its own alignment"
    elif type(value) is int:
        role, shown, why_not = "size", str(value), f"{value} is not a multiple of 16"
        draft.sizes[name] = value
    else:
        role, shown, why_not = "scalar", str(value), "it is no integer"
    why_not = "it is in do_not_specialize" if exempt else why_not
    spans = zip(tensor.shape, tensor.stride(), strict=True) if name in draft.tensor_bytes else None
    elements = 0 if spans is None else 1 + sum((size - 1) * stride for size, stride in spans)
    draft.declared[name] = Argument(name, kind, role, shown, why_not=why_not, elements=elements)
