"""The lowering of a program: its arrays become loop IR, for Triton or C++."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from toolkit._seam.inductor.lowering import loops, sizes, triton_ops
from toolkit._seam.inductor.lowering.loops import Box, ops
from toolkit._seam.inductor.lowering.packed_matmul import packed_matmul
from toolkit.lowering import dtypes, ir
from toolkit.lowering.asm_call import AsmCall
from toolkit.lowering.contractions import FEW_ROWS, Matmul, as_matmul, at_most
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.ir import Array, Expr, Program
from toolkit.lowering.loops import doubling_steps
from toolkit.lowering.ranges import Formulas
from toolkit.lowering.scalars import CallSite, Scalars, applied
from toolkit.lowering.tensors import copied

_NEEDS_BUFFER = {"reduce": "a reduction", "scan": "a scan", "sort": "a sort"}
_NEEDS_BUFFER |= {"scatter": "a scatter-add (a gather's gradient is one)"}


def lower(program: Program, args: Sequence[Any], device: torch.device, triton: bool) -> list[Box] | None:
    """The program's outputs, or None if only its eager form will do."""
    if triton:
        triton_ops.install(AsmCall)
    site = CallSite(program.name, device, triton, loops.is_inlined())
    arrays, calls = ir.arrays(program.outputs), program.assembly
    needs_eager = not triton and any(call.data.expansion is None for call in calls)
    is_unordered = torch.are_deterministic_algorithms_enabled() and any(array.kind == "scatter" for array in arrays)
    # C++ has no type for a pointer to these.
    has_codes = not triton and any(array.kind == "input" and array.dtypes[0] in dtypes.CODES for array in arrays)
    if site.inlined and program.is_random:
        raise DefinitionError(f"{program.name} draws random numbers, and has no positions for them in a score_mod.")
    if site.inlined:
        _refuse_buffers(program.name, arrays, needs_eager)
    elif needs_eager or has_codes or is_unordered:
        return None
    emitter = _Emitter(site, dict(zip(program.inputs, args, strict=True)))
    emitter.build(arrays, program.outputs)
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
        self.products: dict[Array, Box] = {}  # each matmul in its own dtype, which may be narrow
        self.only_stored_as: dict[Array, torch.dtype] = {}  # what nothing reads but an output of that dtype
        self.returned: set[Array] = set()
        self.in_registers: dict[Array, Callable[..., Any]] = {}  # what reads a scan, while its epilogue runs

    def build(self, arrays: list[Array], outputs: Sequence[Array]) -> None:
        readers: Counter[Array] = Counter()
        for array in arrays:
            for load in ir.loads(array):
                is_broadcast = not at_most(set(array.axes) - load.free, FEW_ROWS) and as_matmul(array) is None
                readers[load.data.array] += 2 if is_broadcast else 1
        for output in outputs:
            array = output
            while (read := copied(array, may_round=True)) and readers[array := read.data.array] == 1:
                if array in outputs:
                    break
                self.only_stored_as[array] = output.dtypes[0]
        for array in arrays:
            self.boxes[array] = self.array(array)
            if array.kind in ("input", "map") and not self.site.inlined:
                self.boxes[array][0].mark_reuse(readers[array])

    def scalars(self, array: Array) -> Any:
        """What evaluates the array's expressions at an index. Inductor calls it many times, and late."""
        loaders = {load: self.loader(load.data.array, load.data.part) for load in ir.loads(array)}
        return functools.partial(Scalars, self.site, Formulas(array), loaders)

    def loader(self, array: Array, part: int) -> Any:
        load = self.boxes[array][part].make_loader()
        return lambda index: self.in_registers[array](part, index) if array in self.in_registers else load(index)

    def array(self, array: Array) -> list[Box]:
        if array.kind == "input":
            return [loops.view_as(self.args[array], dtypes.stored(array.dtypes[0]))]
        if (matmul := as_matmul(array)) is not None:
            return [self.matmul(array, matmul)]
        at, dtype = self.scalars(array), dtypes.wide(array.dtypes[0])
        elements = [lambda index, expr=expr: at(index).value(expr) for expr in array.exprs]
        if array.kind in ("map", "reshape"):
            return [
                loops.view(loops.pointwise(self.device, dtype, ir.lengths(array.axes), elements[0]), (), array.shape)
            ]
        if array.kind == "sort":
            return loops.sort(loops.pointwise(self.device, dtype, array.shape, elements[0]), array.data)
        if array.kind == "reduce":
            return [self.reduce(array, elements[0])]
        return self.scan(array, elements) if array.kind == "scan" else [self.scatter(array, at)]

    def matmul(self, array: Array, matmul: Matmul) -> Box:
        left, right = [
            loops.view(self.operand(read, read.dtype), order, shape) for read, order, shape in matmul.operands()
        ]
        shape, order = matmul.result(array)
        narrow = matmul.left.dtype
        dtype = narrow if self.only_stored_as.get(array) == narrow else array.dtypes[0]
        if dtype != narrow and self.device.type != "cuda":  # only a GPU's library gives a wider result
            left, right = (self.converted(each, each.get_size(), dtype) for each in (left, right))
        fused = packed_matmul(left, right, dtype) if self.site.triton and not matmul.batch else None
        product = loops.matmul(left, right, dtype) if fused is None else fused
        product = loops.view(loops.view(product, (), shape), order, array.shape)
        if order == sorted(order):
            self.products[array] = product
        return self.converted(product, array.shape, dtypes.wide(array.dtypes[0]))

    def operand(self, read: Expr, dtype: torch.dtype) -> Box:
        """The array that a load reads, as a view of memory if it only rearranges what is there."""
        array = read.data.array
        if (source := copied(array)) is None:
            return self.converted(self.products.get(array, self.boxes[array][read.data.part]), array.shape, dtype)
        return loops.view(
            self.operand(source, dtype), [source.args[1:].index(axis) for axis in array.axes], array.shape
        )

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
        # Nothing fuses with a scatter or a library's matmul, and little across a reshape. A copy would cost a kernel.
        source, is_reshaped = chain[-1], any(each.kind == "reshape" for each in chain)
        if not (source.kind == "scatter" or source in self.products or (source.kind == "map" and is_reshaped)):
            source = array
        box = self.converted(self.products.get(source, self.boxes[source][0]), source.shape, dtype)
        if source in self.returned:  # the schema promises that no two outputs share memory
            box = loops.pointwise(self.device, dtype, source.shape, box.make_loader())
        self.returned.add(source)
        for scan in reversed([each for each in self.boxes if each.kind == "scan" and self.site.triton]):
            if (fused := self.as_epilogue(scan, box)) is not None:
                return loops.view(fused, (), array.shape)
        return loops.view(box, (), array.shape)

    def as_epilogue(self, scan: Array, box: Box) -> Box | None:
        """`box`, computed in the loop of a scan that it reads transposed or reversed. Inductor would not fuse those."""
        load, seen = box.make_loader(), set()

        def note(part: int, index: Sequence[Any]) -> Any:
            seen.add(tuple(map(sympy.sympify, index)))
            return ops.constant(0, dtypes.wide(scan.dtypes[part]))

        def epilogue(index: Sequence[Any], results: Sequence[Any]) -> Any:
            with self.reading(scan, lambda part, at: results[part]):
                return load(index)

        with self.reading(scan, note):
            own = loops.dry_run(box)
        if len(seen) != 1 or list(read := seen.pop()) == own:
            return None
        sizes = {i: size for i, size in zip(own, box.get_size(), strict=True) if i != 0}
        places: dict[Any, int] = {}  # for each index of `box`, the scan's dimension that it or its mirror image is
        for dim, (at, size) in enumerate(zip(read, map(sympy.sympify, scan.shape), strict=True)):
            places |= {i: dim for i in sizes if sizes[i] == size and at in (i, size - 1 - i)}
        if not len(places) == len(sizes) == sum(sympy.sympify(size) != 1 for size in scan.shape):
            return None

        def there(index: Sequence[Any]) -> list[Any]:
            return [read[places[i]].xreplace({i: index[places[i]]}) if i in places else i for i in own]

        def back(index: Sequence[Any]) -> list[Any]:
            return [at.xreplace({i: index[own.index(i)] for i in places}) for at in read]

        return loops.scan_with_epilogue(self.boxes[scan][0], box, there, back, epilogue)

    @contextlib.contextmanager
    def reading(self, scan: Array, read: Callable[..., Any]) -> Iterator[None]:
        self.in_registers[scan] = read
        try:
            yield
        finally:
            del self.in_registers[scan]

    def converted(self, box: Box, shape: ir.Shape, dtype: torch.dtype) -> Box:
        load, source = box.make_loader(), box.get_dtype()
        if source == dtype:
            return box
        if dtype in dtypes.HALVES and self.site.triton and loops.loads_halves_as_float32():
            return loops.pointwise(self.device, dtype, shape, load)  # the store narrows it
        return loops.pointwise(self.device, dtype, shape, lambda i: ops.to_dtype(load(i), dtype, src_dtype=source))
