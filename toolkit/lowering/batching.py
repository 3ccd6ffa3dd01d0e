"""The vmap rule of a program: whatever depends on a batched input gains a leading axis."""

from collections.abc import Sequence
from dataclasses import replace

from toolkit.lowering import ir
from toolkit.lowering.ir import Array, Expr, Program, Size


def batched(program: Program, is_batched: Sequence[bool], size: Size) -> Program:
    """`program` over inputs whose first dimension, where `is_batched`, is a batch of `size`. So is each output's."""
    batch = ir.axis(size)
    pairs = zip(program.inputs, is_batched, strict=True)
    new = {array: replace(array, shape=(size, *array.shape)) for array, flag in pairs if flag and array is not None}

    def rebatch(array: Array) -> Array:
        replaced: dict[Expr, Expr] = {}
        reached = ir.walk(array.exprs)
        for read in ir.walk([*reached, *{condition for expr in reached for condition in expr.scope}]):
            if read.op == "load" and read.data.array in new:
                (mask, *indices), scope = ir.rewrite(read.args, replaced), ir.rewrite(read.scope, replaced)
                data = read.data._replace(array=new[read.data.array], safe=(True, *read.data.safe))
                replaced[read] = Expr("load", (mask, batch, *indices), read.dtype, data, read.strength, scope)
        exprs = ir.rewrite(array.exprs, replaced)
        if array.kind == "scatter":
            exprs = (*exprs[:2], batch, *exprs[2:])
        return replace(array, shape=(size, *array.shape), axes=(batch, *array.axes), exprs=exprs)

    for array in ir.arrays(program.outputs):
        if any(read.data.array in new for read in ir.loads(array)):
            new[array] = rebatch(array)
    inputs = tuple(array and new.get(array, array) for array in program.inputs)
    return Program(program.name, inputs, tuple(new.get(array) or rebatch(array) for array in program.outputs))
