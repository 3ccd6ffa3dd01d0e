"""Calling one op inside the definition of another. Its definition is traced in place, so the two are one op."""

from collections.abc import Sequence
from typing import Any, NoReturn

from toolkit.lowering.definition import Definition
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.tensors import Tensor, compute, elementwise
from toolkit.lowering.values import Traced, Value, as_tuple, as_value, constant, map_results, node


def inline(definition: Definition, args: Sequence[Any]) -> Any:
    """The results of `definition` for traced arguments."""
    if definition.written:
        raise DefinitionError(f"{definition.name} writes in place, so a definition cannot call it. Share a function.")
    if definition.is_random and args[-1] is not None:
        raise DefinitionError(f"Inside a definition, {definition.name} shares that op's seed. Leave rng_seed out.")
    args = args[: len(definition.parameters)]
    for parameter, arg in zip(definition.parameters, args, strict=True):
        if isinstance(arg, Traced) and not parameter.is_tensor:
            raise DefinitionError(f"{parameter.name} of {definition.name} is a scalar, and cannot be a traced value.")

    def convert(make: Any) -> list[Any]:
        """The arguments, where `make` has converted each number or element that stands for a tensor."""
        pairs = zip(definition.parameters, args, strict=True)
        return [make(a) if p.is_tensor and a is not None and not isinstance(a, Tensor) else a for p, a in pairs]

    if definition.is_pointwise:
        return elementwise(lambda *values: _pointwise(definition, values), convert(as_value))
    result = definition.apply(convert(lambda arg: compute((), lambda: arg)))
    if definition.backward is None:
        return result

    def refuse(grad: Value, value: Value) -> NoReturn:
        raise DefinitionError(
            f"{definition.name} has a backward of its own, on whole tensors, which cannot become part of this op's. "
            "Call it outside the definition, or give this op a backward."
        )

    def marked(each: Any) -> Any:
        return elementwise(lambda value: node("custom", [value, value], value.dtype, refuse), [each])

    return map_results(marked, result)


def _pointwise(definition: Definition, args: Sequence[Any]) -> Any:
    result = definition.apply(args)
    if definition.backward is None:
        return result
    values = [as_value(each) for each in as_tuple(result)]
    traced = [k for k, arg in enumerate(args) if isinstance(arg, Value)]

    def with_rule(output: int) -> Value:
        def rule(grad: Value, *inputs: Value) -> list[Any]:
            grads = [grad if k == output else constant(0, grad.dtype, grad.expr.strength) for k in range(len(values))]
            found = definition.gradients(
                grads, [inputs[traced.index(k)] if k in traced else a for k, a in enumerate(args)]
            )
            return [found[k] for k in traced]

        value = values[output]
        return node("custom", [value, *(args[k] for k in traced)], value.dtype, rule, value.expr.strength)

    return tuple(map(with_rule, range(len(values)))) if isinstance(result, (tuple, list)) else with_rule(0)
