"""One registered torch op, whose eager, fake, lowered, differentiated and batched forms all read one trace."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from toolkit._seam.dynamo import frames
from toolkit._seam.inductor.lowering import cache_keys, dispatch, loops, sizes
from toolkit.lowering import batching, derivative, eager, emit, ptxas, tracing
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.fingerprint import fingerprint
from toolkit.lowering.ir import Array, Program, Shape
from toolkit.lowering.signature import Parameter, schema

# backward(args, the outputs' gradients, which arguments need one) -> a gradient or None for each argument
Backward = Callable[[Sequence[Any], Sequence[Any], Sequence[bool]], Sequence[Any]]


class TensorType(NamedTuple):
    """All that a trace knows of a tensor argument."""

    shape: Shape
    dtype: torch.dtype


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


class Kernel:
    """An op in the dispatcher. The ops for its gradients and its batched forms are made when first needed."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.last_types: Sequence[Any] | None = None
        self._traced = functools.lru_cache(64)(lambda key: self.recipe.trace(key[0]))
        signature = schema(recipe.parameters, recipe.outputs)
        self.overload = dispatch.define(recipe.symbol, signature, self._eager, self._fake, self._vmap)
        dispatch.define_derivatives(self.overload, self._backward, self._jvp)
        loops.register(self.overload, self._lower)
        if torch.distributed.is_available():
            from torch.distributed.tensor import DTensor

            dispatch.define_for_subclass(self.overload, DTensor, self._distributed)

    def renew(self, recipe: Recipe) -> None:
        """Take a new definition with the same symbol. For some arguments it may read a file that has changed."""
        self.recipe = recipe
        for symbol, kernel in _KERNELS.items():
            if symbol.startswith(recipe.symbol):
                kernel._traced.cache_clear()

    def _complete(self, args: Sequence[Any]) -> list[Any]:
        """The dispatcher drops trailing arguments that equal their defaults."""
        return [*args, *(parameter.default for parameter in self.recipe.parameters[len(args) :])]

    def _pack(self, outputs: Sequence[Any]) -> Any:
        return list(outputs) if self.recipe.outputs is None else tuple(outputs) if len(outputs) > 1 else outputs[0]

    def __call__(self, *args: Any) -> Sequence[torch.Tensor]:
        result = self.overload(*args)
        return result if isinstance(result, (tuple, list)) else (result,)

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

    def _check_assembly(self, program: Program, device: torch.device | None) -> None:
        for expr in program.assembly:
            ptxas.check(self.recipe.name, expr.data.call, device)

    def program_for(self, args: Sequence[Any]) -> Program:
        """The program for these real or fake arguments."""
        types = [TensorType(tuple(a.shape), a.dtype) if isinstance(a, torch.Tensor) else a for a in args]
        return self._program(types, {arg.device for arg in args if isinstance(arg, torch.Tensor)})[0]

    def _prepare(self, args: Sequence[Any]) -> tuple[Program, list[torch.Tensor]]:
        """The program for these tensors, and its outputs, not yet filled."""
        program, tensors = self.program_for(args), [arg for arg in args if isinstance(arg, torch.Tensor)]
        if program.layout_of is not None:
            return program, [torch.empty_like(args[program.layout_of], dtype=out.dtypes[0]) for out in program.outputs]
        return program, [tensors[0].new_empty(out.shape, dtype=out.dtypes[0]) for out in program.outputs]

    def _eager(self, *args: Any) -> Any:
        program, outputs = self._prepare(complete := self._complete(args))
        self._check_assembly(program, outputs[0].device)
        for output, result in zip(outputs, eager.run(program, complete, outputs[0].device), strict=True):
            output.copy_(result)
        return self._pack(outputs)

    def _distributed(self, *args: Any) -> Any:
        from toolkit.lowering import sharding

        frames.note_use(self.recipe.name, self.recipe.symbol)
        complete = self._complete(args)
        return self._pack(sharding.run(self.program_for(complete), self.recipe.is_pointwise, self, complete))

    def _fake(self, *args: Any) -> Any:
        cache_keys.extend(_fingerprints)
        frames.note_use(self.recipe.name, self.recipe.symbol)
        program, outputs = self._prepare(self._complete(args))
        self._check_assembly(program, None)  # the GPU has its say in the lowering, where an error is no graph break
        return self._pack(outputs)

    def _lower(self, *args: Any) -> Any:
        complete = self._complete(args)
        described = [loops.describe(arg) for arg in complete]
        types = [TensorType(*d[:2]) if d else sizes.from_sympy(arg) for arg, d in zip(complete, described, strict=True)]
        program, device = self._program(types, {each[2] for each in described if each})
        self._check_assembly(program, device)
        outputs = emit.lower(program, complete, device, loops.writes_triton(device))
        return loops.call_eagerly(self.overload, complete) if outputs is None else self._pack(outputs)

    def _backward(self, args: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]) -> Sequence[Any]:
        complete = self._complete(args)
        if all(grad is None for grad in grads):
            return [None] * len(args)
        if self.recipe.backward is not None:
            return self.recipe.backward(complete, grads, needed)[: len(args)]
        return [self.gradient(k, len(grads))(*grads, *complete)[0] if need else None for k, need in enumerate(needed)]

    def _jvp(self, args: Sequence[Any], tangents: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        """A gradient is linear in the outputs' gradients, so its own gradient for those is the forward derivative."""
        if self.recipe.backward is not None:
            raise DefinitionError(
                f"{self.recipe.name} has a backward of its own, which says nothing of forward-mode derivatives. "
                "Use reverse mode, or leave the backward to be derived."
            )
        complete, results = self._complete(args), []
        like = next(arg for arg in args if isinstance(arg, torch.Tensor))
        for j, (shape, dtype) in enumerate(outputs):
            grads: list[Any] = [None] * len(outputs)
            grads[j] = torch.zeros((), dtype=dtype, device=like.device).expand(shape)
            terms = [
                self.gradient(k, len(outputs)).gradient(j, 1)(tangent, *grads, *complete)[0]
                for k, tangent in enumerate(tangents)
                if tangent is not None and dtype.is_floating_point
            ]
            results.append(functools.reduce(torch.add, terms) if terms else None)
        return results

    def gradient(self, position: int, outputs: int) -> "Kernel":
        """The op from the outputs' gradients and this op's arguments to the gradient of one of them."""
        parent, wanted = self.recipe, self.recipe.parameters[position].name
        name = f"the gradient of {parent.name} for {wanted}"

        def trace(types: Sequence[Any]) -> Program:
            forward = self.recipe.trace(types[outputs:])
            grads = [t and Array("input", t.shape, (t.dtype,), label="a gradient") for t in types[:outputs]]
            source = forward.inputs[position]
            assert source is not None, "only a tensor that was passed has a gradient"
            result = tracing.run(name, lambda: derivative.gradient(forward, grads, source))
            return Program(name, (*grads, *forward.inputs), (result,), outputs + position)

        taken = {parameter.name for parameter in parent.parameters}
        names = [f"grad{k}" for k in range(len(taken) + outputs) if f"grad{k}" not in taken][:outputs]
        parameters = (*(Parameter(each, "Tensor?") for each in names), *parent.parameters)
        suffix = f"grad{position}" if parent.outputs else f"grad{position}of{outputs}"
        return kernel_for(Recipe(name, f"{parent.symbol}_{suffix}", parameters, 1, trace, None, parent.is_pointwise))

    def _vmap(self, info: Any, dims: Sequence[int | None], *args: Any) -> Any:
        moved = self._complete(
            [arg if dim is None else arg.movedim(dim, 0) for arg, dim in zip(args, dims, strict=True)]
        )
        flags = [dim is not None for dim in dims] + [False] * (len(moved) - len(args))
        outputs = self._batched(flags)(*moved)
        return self._pack(outputs), self._pack([0] * len(outputs))

    def _batched(self, flags: list[bool]) -> "Kernel":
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
        return kernel_for(
            Recipe(parent.name, symbol, parent.parameters, parent.outputs, trace, parent.backward and backward)
        )


_KERNELS: dict[str, Kernel] = {}


def kernel_for(recipe: Recipe) -> Kernel:
    """The op of this identity. Running a cell again with nothing changed gives the same op."""
    if recipe.symbol not in _KERNELS:
        _KERNELS[recipe.symbol] = Kernel(recipe)
    return _KERNELS[recipe.symbol]


def _fingerprints(graph: cache_keys.Keyed) -> list[str] | None:
    """What a graph's calls of our ops trace to, for its cache keys. None if that is not all that they compile to."""
    found = []
    for node in graph.calls:
        namespace, _, name = dispatch.qualified_name(node.target).partition(".")
        if namespace != dispatch.NAMESPACE or (kernel := _KERNELS.get(name.removesuffix(".default"))) is None:
            continue
        key = "example_value" if graph.is_dynamos else "val"
        if any(key not in each.meta for each in node.all_input_nodes):
            return None
        if graph.is_dynamos and kernel.recipe.backward is not None:
            return None  # the backward is yet to be traced. Inductor's cache keys the graph that it becomes.
        try:
            found.append(fingerprint(kernel.program_for(_example_arguments(node, key, kernel.recipe.parameters))))
        except DefinitionError:
            return None  # the lowering reports it
    return found


def _example_arguments(node: torch.fx.Node, key: str, parameters: Sequence[Parameter]) -> list[Any]:
    """A call's arguments as the dispatcher would pass them to the fake."""
    args = []
    for position, parameter in enumerate(parameters):
        arg: Any = (
            node.args[position] if position < len(node.args) else node.kwargs.get(parameter.name, parameter.default)
        )
        arg = arg.meta[key] if isinstance(arg, torch.fx.Node) else arg
        args.append(float(arg) if parameter.type.startswith("float") and arg is not None else arg)
    return args
