"""The lowering of a program: its arrays become loop IR, for Triton or C++."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from toolkit._seam.inductor.lowering import loops, sizes, triton_ops
from toolkit._seam.inductor.lowering.loops import Box, ops
from toolkit.lowering import dtypes, ir
from toolkit.lowering.asm_call import AsmCall
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.ir import Array, Program
from toolkit.lowering.loops import doubling_steps
from toolkit.lowering.ranges import Formulas
from toolkit.lowering.scalars import CallSite, Scalars, applied
from toolkit.lowering.tensors import copied

_NEEDS_BUFFER = {"reduce": "a reduction", "scan": "a scan", "scatter": "a scatter-add (a gather's gradient is one)"}


def lower(program: Program, args: Sequence[Any], device: torch.device, triton: bool) -> list[Box] | None:
    """The program's outputs, or None if only its eager form will do."""
    if triton:
        triton_ops.install(AsmCall)
    site = CallSite(program.name, device, triton, loops.is_inlined())
    arrays, calls = ir.arrays(program.outputs), program.assembly
    needs_eager = not triton and any(call.data.expansion is None for call in calls)
    if site.inlined and program.is_random:
        raise DefinitionError(f"{program.name} draws random numbers, and has no positions for them in a score_mod.")
    if site.inlined:
        _refuse_buffers(program.name, arrays, needs_eager)
    elif needs_eager or (torch.are_deterministic_algorithms_enabled() and any(a.kind == "scatter" for a in arrays)):
        return None
    emitter = _Emitter(site, dict(zip(program.inputs, args, strict=True)))
    emitter.build(arrays)
    outputs = [loops.view_as(emitter.output(array), array.dtypes[0]) for array in program.outputs]
    if not site.inlined and any(not call.data.call.is_pure for call in calls):
        for output in outputs:
            output.realize()  # or each reader would run the assembly again
    return outputs


def _refuse_buffers(name: str, arrays: list[Array], needs_eager: bool) -> None:
    needs = [_NEEDS_BUFFER[array.kind] for array in arrays if array.kind in _NEEDS_BUFFER]
    if needs or needs_eager:
        reason = needs[0] if needs else "assembly that only the PTX evaluator can run on a CPU"
        raise DefinitionError(
            f"{name} cannot go inside a score_mod, a mask_mod or a combiner: it has {reason}, which needs a buffer "
            "of its own. Compute it outside and index the result inside."
        )


class _Emitter:
    def __init__(self, site: CallSite, args: dict[Array | None, Any]) -> None:
        self.site, self.args, self.device = site, args, site.device
        self.boxes: dict[Array, list[Box]] = {}
        self.returned: set[Array] = set()

    def build(self, arrays: list[Array]) -> None:
        readers: Counter[Array] = Counter()
        for array in arrays:
            for load in ir.loads(array):
                readers[load.data.array] += 1 if load.free >= set(array.axes) else 2  # 2: it is broadcast
        for array in arrays:
            self.boxes[array] = self.array(array)
            if array.kind in ("input", "map") and not self.site.inlined:
                self.boxes[array][0].mark_reuse(readers[array])

    def scalars(self, array: Array) -> Any:
        """What evaluates the array's expressions at an index. Inductor calls it many times, and late."""
        loaders = {load: self.boxes[load.data.array][load.data.part].make_loader() for load in ir.loads(array)}
        return functools.partial(Scalars, self.site, Formulas(array), loaders)

    def array(self, array: Array) -> list[Box]:
        if array.kind == "input":
            return [loops.view_as(self.args[array], dtypes.stored(array.dtypes[0]))]
        at, dtype = self.scalars(array), dtypes.wide(array.dtypes[0])
        elements = [lambda index, expr=expr: at(index).value(expr) for expr in array.exprs]
        if array.kind in ("map", "reshape"):
            return [loops.view(loops.pointwise(self.device, dtype, ir.lengths(array.axes), elements[0]), (), array.shape)]
        if array.kind == "reduce":
            return [self.reduce(array, elements[0])]
        return self.scan(array, elements) if array.kind == "scan" else [self.scatter(array, at)]

    def reduce(self, array: Array, element: Any) -> Box:
        lengths = [sympy.sympify(size) for size in ir.lengths(array.axes[len(array.shape) :])]
        # Inductor may reorder loops to suit the strides, and argmax would count in that order. One loop has one order.
        over = [sympy.prod(lengths)] if array.data.startswith("arg") else lengths

        def inner_fn(index: Sequence[sympy.Expr], at: Sequence[sympy.Expr]) -> Any:
            if len(at) != len(lengths):
                at = [sizes.ModularIndexing(at[0], sympy.prod(lengths[d + 1 :]), n) for d, n in enumerate(lengths)]
            return element([*index, *at])

        types = dtypes.wide(array.exprs[0].dtype), dtypes.wide(array.dtypes[0])
        return loops.reduction(self.device, array.data, types, array.shape, over, inner_fn)

    def scan(self, array: Array, elements: list[Any]) -> list[Box]:
        combiner, site = array.data, replace(self.site, inlined=True)

        def combine(earlier: Sequence[Any], later: Sequence[Any]) -> tuple[Any, ...]:
            slots = zip((*combiner.earlier, *combiner.later), (*earlier, *later), strict=True)
            return applied(site, combiner.results, dict(slots))

        # Triton's scan is a separate function, which sees neither the kernel's sizes nor lines that we write into it.
        inside = ir.walk(combiner.results)
        if not any(e.op == "asm" or (e.op == "const" and not isinstance(e.data, (int, float))) for e in inside):
            types = [dtypes.wide(dtype) for dtype in array.dtypes]
            if (boxes := loops.scan(self.device, types, array.shape, elements, combine)) is not None:
                return boxes
        for step in doubling_steps(array):
            for part in step:
                self.boxes[part] = self.array(part)
                self.boxes[part][0].realize()
        return [self.boxes[part][0] for part in step]

    def scatter(self, array: Array, at: Any) -> Box:
        dtype = dtypes.wide(array.dtypes[0])
        total_dtype = dtype if dtype.itemsize >= 4 else torch.int32  # a GPU has no narrower atomics
        total = loops.pointwise(self.device, total_dtype, array.shape, lambda index: ops.constant(0, total_dtype))
        source = ir.lengths(array.axes)
        if not any(isinstance(size, int) and size == 0 for size in (*array.shape, *source)):
            loops.scatter_add(
                total, source, lambda i: at(i).destination(array), lambda i: at(i).addend(array, total_dtype)
            )
        return self.converted(total, array.shape, dtype)

    def output(self, array: Array) -> Box:
        chain, dtype = [array], dtypes.stored(array.dtypes[0])
        while (load := copied(chain[-1])) is not None and load.args[1:] == chain[-1].axes:
            chain.append(load.data.array)
        # Nothing fuses with a scatter, and little across a reshape, so a copy of either would cost a kernel.
        if any(each.kind in ("scatter", "reshape") for each in chain) and chain[-1].kind in ("map", "scatter"):
            source = chain[-1]
        else:
            source = array
        box = loops.view(self.converted(self.boxes[source][0], source.shape, dtype), (), array.shape)
        if source in self.returned:  # the schema promises that no two outputs share memory
            return loops.pointwise(self.device, dtype, array.shape, box.make_loader())
        self.returned.add(source)
        return box

    def converted(self, box: Box, shape: ir.Shape, dtype: torch.dtype) -> Box:
        load, source = box.make_loader(), box.get_dtype()
        if source == dtype:
            return box
        if dtype in dtypes.HALVES and self.site.triton and loops.loads_halves_as_float32():
            return loops.pointwise(self.device, dtype, shape, load)  # the store narrows it
        return loops.pointwise(self.device, dtype, shape, lambda i: ops.to_dtype(load(i), dtype, src_dtype=source))
