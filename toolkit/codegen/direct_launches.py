"""The records of hand-written kernels that are launched outside any graph.

Each is wrapped in a module like those that Inductor writes, so that it compiles and exports as they do.
"""

import dataclasses
import re
import types
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton

from toolkit._seam.inductor import autotuners
from toolkit._seam.inductor.watching import eager_launches, gluon
from toolkit._seam.patching import Patches
from toolkit._seam.triton import jit
from toolkit.codegen.kernel_records import settings, triton_record
from toolkit.errors import ToolkitError
from toolkit.records.drafts import DirectLaunch, KernelDraft
from toolkit.records.kernel import Argument, KernelRecord, Launch, Origin, outgrows_int32
from toolkit.user_code import place_of


class LaunchesOutsideGraphs:
    """Records launches while `listening`. `skipped` says that one did not run, for want of a GPU."""

    def __init__(self, patches: Patches, runs_kernels: bool) -> None:
        self.records: dict[str, KernelRecord] = {}
        self.runs_kernels, self.listening, self.skipped = runs_kernels, True, False
        eager_launches.watch_launches(patches, runs_kernels, self._add)

    def _add(
        self, kernel: Any, args: Any, grid: Any, kwargs: Any, configs: Sequence[Any] = (), best: Any = None
    ) -> None:
        self.skipped = not self.runs_kernels
        if not self.listening:
            return
        record = _record(kernel, eager_launches.describe(kernel, args, kwargs), grid)
        if configs:
            basis: Any = "only" if len(configs) == 1 else "timed" if self.runs_kernels else "guessed"
            record = replace(record, configs=tuple(map(settings, configs)), config=settings(best), config_basis=basis)
        if known := self.records.get(record.module):
            kept = record if outgrows_int32(record.arguments, known.arguments) else known
            record = replace(kept, launches=known.launches + record.launches)
        self.records[record.module] = record


def _record(kernel: Any, launch: DirectLaunch, grid: Any) -> KernelRecord:
    name, code = kernel.__name__, jit.python_function(kernel).__code__
    if any(isinstance(kind, tuple) for kind in launch.signature.values()):
        raise ToolkitError(f"{name} takes a tuple, which inspect cannot describe. Pass its items one by one.")
    place = place_of([(code.co_filename, code.co_firstlineno, f"def {name}(...)")])
    draft = KernelDraft([Origin(name, "triton_kernel", place=place)], [Launch()], call=[*_grid(grid, launch.arguments)])
    for parameter, value in launch.arguments.items():
        _declare(draft, parameter, value, launch.signature[parameter], parameter in launch.not_specialised)
    return triton_record(name, None, draft, autotuners.load(_module(kernel, launch), name))


def _module(kernel: Any, launch: DirectLaunch) -> str:
    imports, meta, device = eager_launches.module_parts(kernel.__name__)
    constants = list(launch.constants.values())
    literals = ", ".join(f"{name!r}: {_literal(value)}" for name, value in launch.constants.items())
    return "\n".join(
        [
            imports,
            *(_gluon_imports(kernel, constants) if jit.is_gluon(kernel) else ()),
            *map(eager_launches.source_with_helpers, filter(jit.is_kernel, constants)),
            f"@triton_heuristics.user_autotune(\n    configs=[{launch.config!r}],\n    inductor_meta={meta!r},",
            f"    triton_meta={{'signature': {launch.signature!r}, 'device': {device}, 'constants': {{{literals}}},",
            f"                 'configs': [{launch.hints!r}]}},\n    filename=__file__,\n    custom_kernel=True,\n)",
            eager_launches.source_with_helpers(kernel),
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
        elif name and gluon.is_aggregate(value):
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
