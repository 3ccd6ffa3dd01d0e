"""One registered torch op, whose eager, fake, lowered, differentiated and batched forms all come from one trace."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from toolkit._seam.dynamo import frames
from toolkit._seam.inductor.lowering import cache_keys, dispatch, loops, schemas, sizes
from toolkit._seam.inductor.lowering.short_errors import LoweringError, TraceError
from toolkit.lowering import batching, derivative, dtypes, eager, emit, nodes, ptxas, tracing
from toolkit.lowering.errors import DefinitionError, Line, raising_as
from toolkit.lowering.fingerprint import fingerprint
from toolkit.lowering.ir import Array, Program
from toolkit.lowering.signature import Parameter, TensorType, schema, types_of
from toolkit.lowering.values import as_tuple

LIBRARY = torch.library.Library("toolkit", "FRAGMENT")  # kept for good: a compiled graph may name any of its ops
IMPURE_SUFFIX = "_impure"  # of the op that draws a seed for another, or writes its results in place
# backward(args, the outputs' gradients, which arguments need one) -> a gradient or None for each argument
Backward = Callable[[Sequence[Any], Sequence[Any], Sequence[bool]], Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Recipe:
    """What makes an op. `symbol` is its name in the dispatcher, and ends in a digest of its definition."""

    name: str
    symbol: str
    parameters: tuple[Parameter, ...]
    outputs: int | None  # None: a list of any length
    trace: Callable[[Sequence[Any]], Program]
    backward: Backward | None = None
    is_pointwise: bool = False  # it is a pointwise op, or a gradient of one
    line: Line | None = None  # where the user defined it
    has_copies: bool = False  # the second half of its outputs repeats the first, for its backward alone


class DispatcherOp:
    """An op in the dispatcher. The ops for its gradients and its batched forms are made when first needed."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.last_types: Sequence[Any] | None = None
        self._traced = functools.lru_cache(64)(lambda key: self.recipe.trace(key[0]))
        name, untraced = recipe.symbol, torch.compiler.disable
        fake, jvp = (raising_as(TraceError, each, frames.dynamo_is_tracing) for each in (self._fake, self._jvp))
        LIBRARY.define(name + schema(recipe.parameters, recipe.outputs), tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.toolkit, name).default
        LIBRARY.impl(name, untraced(self._eager), "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, fake, lib=LIBRARY)
        torch.library.register_vmap(self.overload, untraced(self._vmap), lib=LIBRARY)
        self._record = dispatch.autograd_kernel(self.overload, self._save, self._backward, jvp)
        LIBRARY.impl(name, untraced(self._autograd), "Autograd", with_keyset=True)
        loops.register(self.overload, raising_as(LoweringError, self._lower))
        if torch.distributed.is_available():
            from torch.distributed.tensor import DTensor

            torch.library.register_torch_dispatch(self.overload, DTensor, self._distributed, lib=LIBRARY)

    def renew(self, recipe: Recipe) -> None:
        """Take a new definition with the same symbol. For some arguments it may read a file that has changed."""
        self.recipe = recipe
        for symbol, op in _OPS.items():
            if symbol.startswith(recipe.symbol):
                op._traced.cache_clear()

    def complete(self, args: Sequence[Any]) -> list[Any]:
        """The dispatcher drops trailing arguments that equal their defaults."""
        return [*args, *(parameter.default for parameter in self.recipe.parameters[len(args) :])]

    def _pack(self, outputs: Sequence[Any]) -> Any:
        return list(outputs) if self.recipe.outputs is None else tuple(outputs) if len(outputs) > 1 else outputs[0]

    def __call__(self, *args: Any) -> Sequence[torch.Tensor]:
        return as_tuple(self.overload(*args))

    def _program(self, types: Sequence[Any], devices: set[torch.device]) -> tuple[Program, torch.device]:
        if len(devices) != 1:
            places = " and ".join(sorted(map(str, devices)))
            problem = f"its tensors are on {places}. Move them to one device." if devices else "it needs a tensor."
            raise DefinitionError(f"{self.recipe.name}: {problem}")
        [device] = devices
        numbers = [n for each in types for n in (each.shape if isinstance(each, TensorType) else (each,))]
        if any(isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool)) for number in numbers):
            program = self.recipe.trace(types)
        else:
            # The text is in the key because 0.0 == -0.0 and 1 == True.
            program = self._traced((tuple(types), repr(numbers), torch.get_default_dtype()))
            self.last_types = types
        return program, device

    def program_for(self, args: Sequence[Any]) -> Program:
        """The program for these real or fake arguments."""
        return self._program(types_of(args), {arg.device for arg in args if isinstance(arg, torch.Tensor)})[0]

    def _prepare(self, args: Sequence[Any]) -> tuple[Program, list[torch.Tensor]]:
        """The program for these tensors, and its outputs, not yet filled."""
        program, tensors = self.program_for(args), [arg for arg in args if isinstance(arg, torch.Tensor)]
        if program.layout_of is not None:
            return program, [torch.empty_like(args[program.layout_of], dtype=out.dtypes[0]) for out in program.outputs]
        return program, [tensors[0].new_empty(out.shape, dtype=out.dtypes[0]) for out in program.outputs]

    def _eager(self, *args: Any) -> Any:
        program, outputs = self._prepare(complete := self.complete(args))
        ptxas.check(program, outputs[0].device)
        for output, result in zip(outputs, eager.run(program, complete, outputs[0].device), strict=True):
            output.view(dtypes.stored(output.dtype)).copy_(result)
        return self._pack(outputs)

    def _distributed(self, subclass: type, overload: Any, types: Any, args: Any, kwargs: Any) -> Any:
        from toolkit.lowering import sharding

        frames.note_use(self.recipe.name, self.recipe.symbol)
        complete = self.complete(args)
        return self._pack(sharding.run(self.program_for(complete), self.recipe.is_pointwise, self, complete))

    def _fake(self, *args: Any) -> Any:
        cache_keys.extend(_fingerprints)
        frames.note_use(self.recipe.name, self.recipe.symbol)
        program, outputs = self._prepare(self.complete(args))
        ptxas.check(program, None)  # the lowering checks it for the GPU, as an error there is no graph break
        return self._pack(outputs)

    def _lower(self, *args: Any) -> Any:
        if (node := loops.current_node()) is not None:
            nodes.quote_text(node)
            nodes.add_outermost_frame(node, self.recipe.name, self.recipe.line)
        complete = self.complete(args)
        described = [loops.describe(arg) for arg in complete]
        types = [TensorType(*d[:2]) if d else sizes.from_sympy(arg) for arg, d in zip(complete, described, strict=True)]
        program, device = self._program(types, {each[2] for each in described if each})
        ptxas.check(program, device)
        if (outputs := emit.lower(program, complete, device, loops.writes_triton(device))) is not None:
            return self._pack(outputs)
        if loops.writes_cpp_wrapper() and nodes.has_special_text(complete):
            raise DefinitionError(
                f"{self.overload} runs its eager form here, and Inductor's C++ wrapper would paste its text argument "
                "into code unescaped. Use only letters, digits and spaces in the text, or compile without cpp_wrapper."
            )
        return loops.call_eagerly(self.overload, complete)

    def _autograd(self, keys: Any, *args: Any) -> Any:
        """A recurrence's gradient needs its result, which the caller may change. A copy costs less than a pass."""
        recipe = self.recipe
        is_recorded = torch.is_grad_enabled() and any(isinstance(a, torch.Tensor) and a.requires_grad for a in args)
        may_scan = is_recorded and not (recipe.is_pointwise or recipe.backward or recipe.has_copies)
        if may_scan and derivative.scanned_outputs(program := self.program_for(self.complete(args))):
            return self._pack(self.with_copies()(*args)[: len(program.outputs)])
        return self._pack(self._record(keys, *args))

    def with_copies(self) -> "DispatcherOp":
        """This op with each output twice."""
        parent = self.recipe

        def trace(types: Sequence[Any]) -> Program:
            program = self.recipe.trace(types)
            return replace(program, outputs=program.outputs * 2)

        symbol, outputs = f"{parent.symbol}_saving", parent.outputs and 2 * parent.outputs
        return op_for(replace(parent, symbol=symbol, outputs=outputs, trace=trace, has_copies=True))

    def _save(self, ctx: Any, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        tensors = [arg if isinstance(arg, torch.Tensor) else None for arg in args]
        scanned = derivative.scanned_outputs(self.program_for(self.complete(args))) if self.recipe.has_copies else {}
        kept = [output if k in scanned and 2 * k >= len(outputs) else None for k, output in enumerate(outputs)]
        ctx.save_for_backward(*tensors, *kept)
        ctx.save_for_forward(*tensors)
        ctx.scalars = [None if isinstance(arg, torch.Tensor) else arg for arg in args]
        ctx.output_types = types_of(outputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(output for output in outputs if output.dtype in dtypes.CODES))

    def _arguments(self, ctx: Any, saved: Sequence[Any]) -> list[Any]:
        return self.complete([s if t is None else t for t, s in zip(saved, ctx.scalars, strict=False)])

    def _backward(self, ctx: Any, grads: Sequence[Any], needed: Sequence[bool]) -> Sequence[Any]:
        saved = ctx.saved_tensors  # under a checkpoint they can be unpacked only once
        complete = self._arguments(ctx, saved)
        if all(grad is None for grad in grads):
            return [None] * len(needed)
        if self.recipe.backward is not None:
            return self.recipe.backward(complete, grads, needed)[: len(needed)]
        if self.recipe.is_pointwise or not derivative.shares_work(self.program_for(complete)):
            return [self.gradient(k, len(grads))(*grads, *complete)[0] if n else None for k, n in enumerate(needed)]
        wanted = "".join(str(int(need)) for need in needed)
        found = iter(self.gradients(len(grads))(*grads, *complete, wanted, *saved[-len(grads) :]))
        return [next(found) if need else None for need in needed]

    def _jvp(self, ctx: Any, tangents: Sequence[Any]) -> Sequence[Any]:
        """A gradient is linear in the outputs' gradients, so its own gradient for those is the forward derivative."""
        if self.recipe.backward is not None:
            raise DefinitionError(
                f"{self.recipe.name} has a backward of its own, which says nothing of forward-mode derivatives. "
                "Use reverse mode, or leave the backward to be derived."
            )
        complete, outputs, results = self._arguments(ctx, ctx.saved_tensors), ctx.output_types, []
        like = next(arg for arg in complete if isinstance(arg, torch.Tensor))
        for j, (shape, dtype) in enumerate(outputs):
            grads: list[Any] = [None] * len(outputs)
            grads[j] = torch.zeros((), dtype=dtype, device=like.device).expand(shape)
            terms = [
                self.gradient(k, len(outputs)).gradient(j, 1)(tangent, *grads, *complete)[0]
                for k, tangent in enumerate(tangents)
                if tangent is not None and dtypes.stored(dtype).is_floating_point
            ]
            results.append(functools.reduce(torch.add, terms) if terms else None)
        return results

    def gradient(self, position: int, outputs: int) -> "DispatcherOp":
        """The op from the outputs' gradients and this op's arguments to the gradient of one of them."""
        parent = self.recipe
        name = f"the gradient of {parent.name} for {parent.parameters[position].name}"

        def trace(types: Sequence[Any]) -> Program:
            return replace(self._derived(name, types, outputs, [position]), layout_of=outputs + position)

        parameters = (*self._more("grad", outputs), *parent.parameters)
        symbol = f"{parent.symbol}_grad{position}" + ("" if parent.outputs else f"of{outputs}")
        return op_for(Recipe(name, symbol, parameters, 1, trace, None, parent.is_pointwise, parent.line))

    def gradients(self, outputs: int) -> "DispatcherOp":
        """As `gradient`, for each argument that has a 1 in a further one. This op's outputs may follow that."""
        parent, name = self.recipe, f"the gradients of {self.recipe.name}"

        def trace(types: Sequence[Any]) -> Program:
            return self._derived(name, types, outputs, [k for k, flag in enumerate(types[-outputs - 1]) if flag == "1"])

        more = (*self._more("wanted", 1, "str"), *self._more("result", outputs))
        parameters = (*self._more("grad", outputs), *parent.parameters, *more)
        symbol = f"{parent.symbol}_grads" + ("" if parent.outputs else f"of{outputs}")
        return op_for(Recipe(name, symbol, parameters, None, trace, None, False, parent.line))

    def _more(self, stem: str, count: int, kind: str = "Tensor?") -> list[Parameter]:
        """Parameters with names that this op's do not have."""
        taken = {parameter.name for parameter in self.recipe.parameters}
        return [Parameter(f"{stem}{k}", kind) for k in range(len(taken) + count) if f"{stem}{k}" not in taken][:count]

    def _derived(self, name: str, types: Sequence[Any], outputs: int, positions: Sequence[int]) -> Program:
        def as_input(t: Any, label: str) -> Array | None:
            return Array("input", t.shape, (t.dtype,), label=label) if isinstance(t, TensorType) else None

        end = outputs + len(self.recipe.parameters)
        forward = self.recipe.trace(types[outputs:end])
        grads, rest = (
            [as_input(t, "a gradient") for t in types[:outputs]],
            [as_input(t, "a result") for t in types[end:]],
        )
        wanted = [source for k in positions if (source := forward.inputs[k]) is not None]
        found = tracing.run(name, lambda: derivative.gradients(forward, grads, wanted, rest[1:]))
        return Program(name, (*grads, *forward.inputs, *rest), found)

    def _vmap(self, info: Any, dims: Sequence[int | None], *args: Any) -> Any:
        moved = self.complete([a if dim is None else a.movedim(dim, 0) for a, dim in zip(args, dims, strict=True)])
        flags = [dim is not None for dim in dims] + [False] * (len(moved) - len(args))
        outputs = self._batched(flags)(*moved)
        return self._pack(outputs), self._pack([0] * len(outputs))

    def _batched(self, flags: list[bool]) -> "DispatcherOp":
        parent, dims = self.recipe, tuple(0 if flag else None for flag in flags)

        def trace(types: Sequence[Any]) -> Program:
            single = [TensorType(t.shape[1:], t.dtype) if flag else t for t, flag in zip(types, flags, strict=True)]
            return batching.batched(self.recipe.trace(single), flags, types[flags.index(True)].shape[0])

        def backward(args: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
            kept: list[int] = []

            def one(args: Sequence[Any], grads: Sequence[Any]) -> list[torch.Tensor]:
                results = parent.backward(args, grads, needed)  # type: ignore[misc]
                kept.extend(k for k, result in enumerate(results) if result is not None)
                return [results[k] for k in kept]

            grad_dims = tuple(None if grad is None else 0 for grad in grads)
            results = torch.vmap(one, (dims, grad_dims))(tuple(args), tuple(grads))
            found = dict(zip(kept, results, strict=True))
            return [found.get(k) if flag or k not in found else found[k].sum(0) for k, flag in enumerate(flags)]

        symbol = f"{parent.symbol}_vmap{''.join(str(int(flag)) for flag in flags)}"
        own = backward if parent.backward else None
        return op_for(replace(parent, symbol=symbol, trace=trace, backward=own, is_pointwise=False))


_OPS: dict[str, DispatcherOp] = {}


def op_for(recipe: Recipe) -> DispatcherOp:
    """The op with this symbol. Running a cell again with nothing changed gives the same op."""
    if recipe.symbol not in _OPS:
        _OPS[recipe.symbol] = DispatcherOp(recipe)
    return _OPS[recipe.symbol]


def _fingerprints(graph: cache_keys.KeyedGraph) -> list[str] | None:
    """What a graph's calls of our ops trace to, for its cache keys. None if that is not all that they compile to."""
    found = []
    for node in graph.calls:
        namespace, _, name = schemas.op_name(node.target).partition(".")
        if namespace != "toolkit" or (op := _OPS.get(name.removesuffix(IMPURE_SUFFIX))) is None:
            continue
        key = "example_value" if graph.is_from_dynamo else "val"
        if any(key not in each.meta for each in node.all_input_nodes):
            return None
        if graph.is_from_dynamo and op.recipe.backward is not None:
            return None  # the backward is yet to be traced. Inductor's cache keys the graph that it becomes.
        try:
            found.append(fingerprint(op.program_for(_example_arguments(node, key, op.recipe.parameters))))
        except DefinitionError:
            return None  # the lowering reports it
    return found


def _example_arguments(node: torch.fx.Node, key: str, parameters: Sequence[Parameter]) -> list[Any]:
    """A call's arguments as the dispatcher would pass them to the fake."""
    given: Any = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta[key])
    args = [*given[0], *(given[1].get(p.name, p.default) for p in parameters[len(node.args) :])]
    pairs = zip(parameters, args, strict=True)
    return [float(arg) if p.type.startswith("float") and arg is not None else arg for p, arg in pairs]
