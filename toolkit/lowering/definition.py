"""From a user's function to the recipe of an op: tracing it, and wrapping a backward that the user wrote."""

import contextlib
import io
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from toolkit.lowering import dtypes, tracing
from toolkit.lowering.dispatcher_op import Recipe
from toolkit.lowering.errors import DefinitionError, Line, placed
from toolkit.lowering.fingerprint import digest, fingerprint
from toolkit.lowering.ir import Array, Program
from toolkit.lowering.signature import REQUIRED, SEED, Parameter, TensorType, types_of
from toolkit.lowering.snapshot import Snapshot
from toolkit.lowering.tensors import Tensor, compute, elementwise, same_shape
from toolkit.lowering.values import Traced, as_tuple, as_value, map_results

_MAX_GUESSES = 300
_GUESSED_SCALARS = {"SymInt": 8, "float": 1.0, "bool": False, "str": "", "ScalarType": torch.float32}


class Example(NamedTuple):
    """Argument types that a definition accepts, and what it traced to for them when it was defined."""

    types: Sequence[Any]
    default_dtype: torch.dtype
    fingerprint: str
    outputs: int
    is_random: bool


@dataclass(frozen=True, eq=False)
class Definition:
    """A function of elements or of tensors, with everything that it reads held as it was."""

    name: str
    is_pointwise: bool
    parameters: tuple[Parameter, ...]
    snapshot: Snapshot  # of (the function, its backward or None, and whatever else tells ops apart)
    line: Line | None
    written: tuple[int, ...] = ()  # the parameters whose new values are its first results
    says_random: bool = False

    @property
    def backward(self) -> Callable[..., Any] | None:
        return self.snapshot.value[1]

    def _call(self, function: Callable[..., Any], args: Sequence[Any], *leading: Any) -> Any:
        self.snapshot.resolve()
        pairs = list(zip(self.parameters, args, strict=True))
        named = {parameter.name: arg for parameter, arg in pairs if parameter.keyword_only}
        return function(*leading, *(arg for parameter, arg in pairs if not parameter.keyword_only), **named)

    def apply(self, args: Sequence[Any]) -> Any:
        """Run the function, inside a trace."""
        args = [_aliased(arg, parameter.name) for parameter, arg in zip(self.parameters, args, strict=True)]
        return map_results(_aliased, self._call(self.snapshot.value[0], args))

    def trace(self, types: Sequence[Any]) -> Program:
        """The program for arguments of these types."""
        return tracing.run(self.name, lambda: self._trace(types), self.line)

    def _trace(self, types: Sequence[Any]) -> Program:
        count = len(self.parameters)  # a seed may follow
        inputs = [
            Array("input", t.shape, (dtypes.checked(t.dtype, f"The dtype of {p.name}"),), label=p.name)
            if isinstance(t, TensorType)
            else None
            for p, t in zip((*self.parameters, SEED), types, strict=False)
        ]
        args = [t if array is None else Tensor(array) for t, array in zip(types[:count], inputs, strict=False)]
        draws = tracing.Draws(next(iter(inputs[count:]), None))
        if draws.seed is not None and (draws.seed.shape or dtypes.category(draws.seed.dtypes[0]) != 1):
            raise DefinitionError(f"{SEED.name} must be one integer, not {Tensor(draws.seed)}.")
        with tracing.drawing(draws):
            result = elementwise(lambda *each: self.apply(each), args, True) if self.is_pointwise else self.apply(args)
        outputs = tuple(map(_output, as_tuple(result)))
        if len(outputs) < max(len(self.written), 1):
            raise DefinitionError(
                f"It returns {len(outputs)} tensor(s). An op needs at least one, and one for each that it mutates."
            )
        new_values = [_new_value(args[k], Tensor(output)) for k, output in zip(self.written, outputs, strict=False)]
        outputs = (*new_values, *outputs[len(new_values) :])
        full = (k for k, array in enumerate(inputs) if array and same_shape(array.shape, outputs[0].shape))
        layout_of = next(full, None) if self.is_pointwise else None
        return Program(self.name, tuple(inputs), outputs, layout_of, draws.count > 0)

    @cached_property
    def example(self) -> Example | None:
        """Argument types that the definition accepts, found by trying. The schema and the display need some."""
        return next(filter(None, map(self._tried, itertools.islice(self.guesses(), _MAX_GUESSES))), None)

    def _tried(self, types: Sequence[Any]) -> Example | None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(DefinitionError):
            program = self.trace(types)
            return Example(
                types, torch.get_default_dtype(), fingerprint(program), len(program.outputs), program.is_random
            )
        return None

    @cached_property
    def symbol(self) -> str:
        """The op's name in the dispatcher and in graphs."""
        return f"{self.name}_{digest(self.snapshot.digest, self.example and self.example.fingerprint)[:10]}"

    def _warn_of_changes(self) -> None:
        """What is not copied, such as a file, is read again by each trace, while earlier traces keep the old value."""
        if self.example is None or self.example.default_dtype != torch.get_default_dtype():
            return
        if self._tried(self.example.types) != self.example:
            warnings.warn(
                f"{self.name}: a file, an environment variable or other outside state that it reads has changed since "
                "it was defined. Only new shapes and dtypes see the change. Define the op again.",
                stacklevel=2,
            )

    def guesses(self) -> Iterator[list[Any]]:
        floats, indices = torch.float32, torch.int64
        if self.is_pointwise:
            every = (floats, torch.int32, torch.bool, torch.float16, indices, torch.uint8)
            kinds = [TensorType((64,), dtype) for dtype in every]
        else:
            kinds = [TensorType((64, 64), floats), TensorType((64,), indices)]
            kinds += [TensorType((64,) * rank, floats) for rank in (1, 3, 4, 0)]
            kinds += [TensorType((65,), indices)]  # offsets
            kinds += [TensorType((64, 64), indices), TensorType((), indices), TensorType((64, 64), torch.uint8)]
        count = sum(parameter.is_tensor for parameter in self.parameters)
        for newest in range(len(kinds)):
            for choice in itertools.product(range(newest + 1), repeat=count):
                if newest in choice:
                    tensors = (kinds[k] for k in choice)
                    yield [next(tensors) if p.is_tensor else _guessed_scalar(p) for p in self.parameters]

    @cached_property
    def _variations(self) -> list[Example]:
        """The example, and the same with each flag flipped and each optional argument left out."""
        if self.example is None:
            return []
        types = self.example.types
        flips: list[tuple[int, bool | None]]
        flips = [(k, not types[k]) for k, p in enumerate(self.parameters) if p.type.startswith("bool")]
        flips += [(k, None) for k, p in enumerate(self.parameters) if p.type.endswith("?")]
        others = [self._tried([*types[:position], value, *types[position + 1 :]]) for position, value in flips]
        return [self.example, *filter(None, others)]

    def count_outputs(self) -> int | None:
        """How many outputs there are, or None if that cannot be told or depends on a flag."""
        counts = {each.outputs for each in self._variations}
        return counts.pop() if len(counts) == 1 else None

    @property
    def is_random(self) -> bool:
        return self.says_random or any(each.is_random for each in self._variations)

    @property
    def op_parameters(self) -> tuple[Parameter, ...]:
        """The function's parameters, and the seed if it needs one."""
        return (*self.parameters, SEED) if self.is_random else self.parameters

    def recipe(self, outputs: int | None) -> Recipe:
        """What registers this definition as an op with that many outputs."""

        def trace(types: Sequence[Any]) -> Program:
            program = self.trace(types)
            self._warn_of_changes()
            if outputs not in (None, len(program.outputs)):
                raise DefinitionError(
                    f"{self.name}: it returns {len(program.outputs)} tensor(s) here, but its schema has {outputs}. "
                    "If the number varies, annotate it with `-> tuple[torch.Tensor, ...]`."
                )
            if program.is_random and not self.is_random:
                problem = "It draws random numbers for some arguments only, so it got no seed. Give it random=True."
                raise DefinitionError(placed(self.name, self.line, problem))
            return program

        backward = self._backward if self.backward else None
        is_pointwise = self.is_pointwise and not self.is_random  # each shard would draw the same numbers
        return Recipe(self.name, self.symbol, self.op_parameters, outputs, trace, backward, is_pointwise, self.line)

    def gradients(self, grads: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        """Call the user's backward. It gives a gradient or None for each tensor parameter."""
        given = as_tuple(self._call(self.snapshot.value[1], args, tuple(grads) if len(grads) > 1 else grads[0]))
        tensors = [k for k, parameter in enumerate(self.parameters) if parameter.is_tensor]
        if len(given) == len(args):
            return list(given)
        if len(given) != len(tensors):
            raise DefinitionError(
                f"{self.name}: its backward returns {len(given)} gradient(s) for {len(tensors)} tensor parameter(s). "
                "Return one for each, with None where there is none."
            )
        return [given[tensors.index(k)] if k in tensors else None for k in range(len(args))]

    def _backward(self, args: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        if any(grad is None for grad in grads):
            program = self.trace(types_of(args))
            like = next(grad for grad in grads if grad is not None)
            zeros = [like.new_zeros(output.shape, dtype=output.dtypes[0]) for output in program.outputs]
            grads = [zero if grad is None else grad for grad, zero in zip(grads, zeros, strict=True)]
        results = zip(self.parameters, args, self.gradients(grads, args[: len(self.parameters)]), needed, strict=False)
        fitted = [self._fitted(p, arg, grad) if need and grad is not None else None for p, arg, grad, need in results]
        return fitted + [None] * (len(args) - len(fitted))

    def _fitted(self, parameter: Parameter, arg: torch.Tensor, grad: Any) -> torch.Tensor:
        """A gradient of a broadcast argument is summed back to the argument's shape."""
        sizes = zip(reversed(arg.shape), reversed(getattr(grad, "shape", ())), strict=False)
        if not torch.is_tensor(grad) or grad.ndim < arg.ndim or any(a != 1 and a != g for a, g in sizes):
            found = f"shape {tuple(grad.shape)}" if torch.is_tensor(grad) else f"type {type(grad).__name__}"
            raise DefinitionError(
                f"{self.name}: its backward gives {parameter.name}, of shape {tuple(arg.shape)}, a gradient of {found}."
            )
        return grad.sum_to_size(arg.shape).to(arg.dtype)


def _aliased(value: Any, parameter: str | None = None) -> Any:
    return value.alias(parameter) if isinstance(value, Traced) else value


def _guessed_scalar(parameter: Parameter) -> Any:
    has_default = parameter.default is not REQUIRED and parameter.default is not None
    return parameter.default if has_default else _GUESSED_SCALARS[parameter.type.rstrip("?")]


def _new_value(old: Tensor, new: Tensor) -> Array:
    """What is written to an argument, in the argument's dtype."""
    if not same_shape(old.shape, new.shape) or dtypes.category(new.dtype) > dtypes.category(old.dtype):
        raise DefinitionError(
            f"{old.array.label} is a {old}, and cannot hold its new value, a {new}. "
            "Return the new values first, in the order of mutates=."
        )
    return new.array if new.dtype == old.dtype else compute(old.shape, lambda *at: new[at], old.dtype).array


def _output(result: Any) -> Array:
    if not isinstance(result, Tensor):
        result = compute((), lambda: as_value(result))
    if result.outer:
        raise DefinitionError("It returns something that depends on an index. Use an index only in its own function.")
    return result.array if result.array.kind == "map" else compute(result.shape, lambda *index: result[index]).array
