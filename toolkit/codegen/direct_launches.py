"""The records of hand-written kernels that are launched outside any graph.

Each is wrapped in a module like those that Inductor writes, so that it compiles and exports as they do.
"""

import dataclasses
import inspect
import re
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import triton

from toolkit._seam.inductor import autotuners
from toolkit._seam.inductor.watching import handwritten
from toolkit._seam.triton import jit
from toolkit.codegen.kernel_records import settings, triton_record
from toolkit.errors import ToolkitError
from toolkit.patching import Patches
from toolkit.records.drafts import KernelDraft
from toolkit.records.kernel import Argument, KernelRecord, Launch, Origin, outgrows_int32
from toolkit.user_code import place_of


class LaunchesOutsideGraphs:
    """Records launches while `listening`. `skipped` says that one did not run, for want of a GPU."""

    def __init__(self, patches: Patches, runs_kernels: bool) -> None:
        self.records: dict[str, KernelRecord] = {}
        self.runs_kernels, self.listening, self.skipped = runs_kernels, True, False
        handwritten.watch_launches(patches, runs_kernels, self._add)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.listening = self.listening, False
        try:
            yield
        finally:
            self.listening = before

    def _add(
        self, kernel: Any, args: Any, grid: Any, kwargs: Any, configs: Sequence[Any] = (), best: Any = None
    ) -> None:
        self.skipped = not self.runs_kernels
        if not self.listening:
            return
        record = _record(kernel, args, grid, kwargs)
        if configs:
            basis: Any = "only" if len(configs) == 1 else "timed" if self.runs_kernels else "guessed"
            record = replace(record, configs=tuple(map(settings, configs)), config=settings(best), config_basis=basis)
        if known := self.records.get(record.module):
            kept = record if outgrows_int32(record.arguments, known.arguments) else known
            record = replace(kept, launches=known.launches + record.launches)
        self.records[record.module] = record


def _record(kernel: Any, args: tuple[Any, ...], grid: Any, kwargs: dict[str, Any]) -> KernelRecord:
    name, function = kernel.__name__, jit.python_function(kernel)
    try:
        launch = handwritten.bind(kernel, args, kwargs)
    except (TypeError, KeyError) as error:
        reason = str(error).replace("dynamic_func()", "it")
        raise ToolkitError(f"The arguments do not fit {name}{inspect.signature(function)}: {reason}.") from None
    if any(isinstance(kind, tuple) for kind in launch.signature.values()):
        raise ToolkitError(f"{name} takes a tuple, which inspect cannot describe. Pass its items one by one.")
    place = place_of([(function.__code__.co_filename, function.__code__.co_firstlineno, f"def {name}(...)")])
    draft = KernelDraft([Origin(name, "triton_kernel", place=place)], [Launch()], call=[*_grid(grid, launch.arguments)])
    constexprs, exempt = handwritten.marked_parameters(kernel)
    for parameter, value in launch.arguments.items():
        _declare(draft, parameter, value, launch.signature[parameter], parameter in exempt)
    return triton_record(name, None, draft, autotuners.load(_module(kernel, launch, constexprs), name))


def _module(kernel: Any, launch: jit.Specialisation, constexprs: list[str]) -> str:
    """The constexprs that are plain values go into the config, so that `Kernel.compile` can change them."""
    names = list(launch.arguments)
    fixed = {names[path[0]]: getattr(value, "value", value) for path, value in launch.constants.items()}
    config = {name: fixed.pop(name) for name in constexprs if isinstance(fixed[name], (int, float, str))}
    config |= {key: launch.options[key] for key in ("num_warps", "num_stages")}
    config |= {key: value for key, value in launch.given.items() if key in launch.options and value is not None}
    config = {key: value for key, value in config.items() if (key, value) != ("num_ctas", 1)}
    hints = {at: hint for at, hint in launch.hints.items() if hint and launch.signature[names[at[0]]] != "constexpr"}
    imports, meta, device = handwritten.module_parts(kernel.__name__)
    constants, literals = list(fixed.values()), ", ".join(f"{name!r}: {_literal(v)}" for name, v in fixed.items())
    return "\n".join(
        [
            imports,
            *(_gluon_imports(kernel, constants) if jit.is_gluon(kernel) else ()),
            *map(handwritten.source_with_helpers, filter(jit.is_kernel, constants)),
            f"@triton_heuristics.user_autotune(\n    configs=[{config!r}],\n    inductor_meta={meta!r},",
            f"    triton_meta={{'signature': {launch.signature!r}, 'device': {device}, 'constants': {{{literals}}},",
            f"                 'configs': [{hints!r}]}},\n    filename=__file__,\n    custom_kernel=True,\n)",
            handwritten.source_with_helpers(kernel),
        ]
    )


def _literal(value: Any) -> str:
    if jit.is_kernel(value):
        return value.__name__
    return f"tl.dtype({value.name!r})" if isinstance(value, triton.language.dtype) else repr(value)


def _grid(grid: Any, bound: dict[str, Any]) -> tuple[int, ...]:
    blocks = grid(bound) if callable(grid) else grid
    if not isinstance(blocks, (tuple, list)) or not 1 <= len(blocks) <= 3:
        raise ToolkitError(f"The grid is {blocks!r:.40}. Give one to three sizes, such as grid=(128,), or a function.")
    return (*map(int, blocks), 1, 1)[:3]


def _declare(draft: KernelDraft, name: str, value: Any, kind: str, exempt: bool) -> None:
    tensor = getattr(value, "base", value)  # a TMA descriptor's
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


def _gluon_imports(kernel: Any, constants: list[Any]) -> list[str]:
    """The imports that Inductor's copy of a Gluon kernel lacks: Gluon's modules, and the classes of its layouts."""
    lines, functions = ["from triton.experimental import gluon"], [kernel]
    named = [("", value) for value in constants]
    for function in functions:  # grows as helpers are found
        _, source, scope = jit.definition(function)
        names = set(re.findall(r"(?<![\w.])\w+", source)) & scope.keys()
        named += [(name, scope[name]) for name in sorted(names)]
        helpers = {id(value): value for _, value in named if jit.python_function(value)}
        functions += [helper for helper in helpers.values() if not any(helper is known for known in functions)]
    for name, value in named:
        if isinstance(value, types.ModuleType) and value.__name__.startswith("triton."):
            lines.append(f"import {value.__name__} as {name}")
        elif name and handwritten.is_aggregate(value):
            raise ToolkitError(
                f"The Gluon kernel {kernel.__name__} uses the aggregate class {name}, which tk.inspect cannot copy. "
                "Pass its fields to the helpers one by one."
            )
        for kind in _layout_classes(value.value if isinstance(value, triton.language.constexpr) else value):
            lines.append(f"from {kind.__module__} import {kind.__name__}")
    return list(dict.fromkeys(lines))


def _layout_classes(value: Any) -> Iterator[type]:
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("triton."):
        yield type(value)
        for field in dataclasses.fields(value):
            yield from _layout_classes(getattr(value, field.name))
