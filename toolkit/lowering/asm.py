"""Inline assembly in the language: `ops.asm`, and what stands in for it where there is no GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from toolkit.errors import ToolkitError
from toolkit.lowering import dtypes, ir, operands, tracing
from toolkit.lowering.asm_call import AsmCall
from toolkit.lowering.dtypes import Strength
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.ir import Expr
from toolkit.lowering.operands import AsmSpec
from toolkit.lowering.tensors import elementwise
from toolkit.lowering.values import Value, as_tuple, as_value, common_dtype, convert, node, number_of, settled


@dataclass(frozen=True, eq=False)
class BoundAsm:
    """Assembly with its operands' dtypes. `expansion` is the reference in the IR, as (slots, results), if it fits."""

    call: AsmCall
    reference: Callable[..., Any] | None
    expansion: tuple[tuple[Expr, ...], tuple[Expr, ...]] | None

    def run(self, op: str, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The eager form: the assembly itself on a GPU, and elsewhere its reference or the PTX evaluator."""
        call = self.call
        tensors = torch.broadcast_tensors(*(t.to(dtype) for t, dtype in zip(tensors, call.inputs, strict=True)))
        if tensors[0].is_cuda:
            return call.launch(tensors)
        try:
            if self.reference is not None:
                return self._by_reference(self.reference, tensors)
            from toolkit.emulator.ptx import evaluate

            return evaluate(call.text, call.constraints, tensors, call.outputs, call.pack)
        except ToolkitError as error:
            advice = "" if self.reference else "\n  On CPU tensors such assembly needs reference=."
            raise DefinitionError(f"{op}: {error}{advice}") from None

    def _by_reference(self, reference: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = as_tuple(reference(*tensors))
        if not all(isinstance(result, torch.Tensor) and result.shape == tensors[0].shape for result in results):
            raise DefinitionError(
                "The reference must work element by element, and return tensors of its inputs' shape."
            )
        _check_reference([result.dtype for result in results], self.call.outputs)
        return [result.to(dtype) for result, dtype in zip(results, self.call.outputs, strict=True)]


def _check_reference(given: Sequence[torch.dtype], declared: Sequence[torch.dtype]) -> None:
    if len(given) != len(declared) or any(
        a.is_floating_point and not b.is_floating_point for a, b in zip(given, declared, strict=False)
    ):
        gives, holds = (", ".join(map(dtypes.name, each)) for each in (given, declared))
        raise DefinitionError(
            f"The reference gives {gives}, but the assembly gives {holds}. Convert the inputs, or set dtype=."
        )


def _expand(reference: Callable[..., Any], call: AsmCall) -> Any:
    slots = tuple(Expr("slot", (), dtype) for dtype in call.inputs)
    with tracing.under(()):
        try:
            results = [as_value(result) for result in as_tuple(reference(*map(Value, slots)))]
        except Exception:
            return None  # it is written in parts of torch that the language lacks, so it runs on tensors alone
        if any(expr.op in ("load", "axis", "asm") for expr in ir.walk(result.expr for result in results)):
            return None
        _check_reference([result.dtype for result in results], call.outputs)
        return slots, tuple(convert(result, dtype).expr for result, dtype in zip(results, call.outputs, strict=True))


def _operand(value: Value, others: Sequence[Value]) -> Value:
    """A Python number takes the dtype of the first tensor operand that can hold it."""
    if value.expr.strength != Strength.NUMBER:
        return value
    for other in others:
        if other.expr.strength > Strength.NUMBER and dtypes.category(other.dtype) >= dtypes.category(value.dtype):
            return convert(value, other.dtype)
    return convert(value, torch.int32) if type(number_of(value)) is int else settled(value)


def apply(spec: AsmSpec, reference: Callable[..., Any] | None, inputs: Sequence[Any]) -> Any:
    """Trace the assembly on one element of each input."""
    values = [as_value(each) for each in inputs]
    values = [_operand(value, values) for value in values]
    if not values:
        raise DefinitionError("Inline assembly needs at least one input, which gives the result its shape.")
    try:
        common = common_dtype(values)
    except DefinitionError:
        common = values[0].dtype
    call, results = operands.bind(spec, [value.dtype for value in values], common)
    bound = BoundAsm(call, reference, None if reference is None else _expand(reference, call))
    held = [convert(value, dtype) for value, dtype in zip(values, call.inputs, strict=True)]
    whole = node("asm", held, call.outputs[0], bound)
    items = [convert(node("item", [whole], call.outputs[k], k), dtype) for k, dtype in enumerate(results)]
    return tuple(items) if len(items) > 1 else items[0]


def asm(
    asm: str,
    *inputs: Any,
    constraints: str | None = None,
    dtype: Any = None,
    pack: int = 1,
    is_pure: bool = True,
    reference: Callable[..., Any] | None = None,
) -> Any:
    """Inline assembly on `inputs`, inside a definition. The options are those of `tk.inline_asm`.

    >>> ops.asm("ex2.approx.f32 $0, $1;", x * 1.442695, reference=torch.exp2)
    """
    spec = AsmSpec.parse(asm, constraints, dtype, pack, is_pure)
    return elementwise(lambda *values: apply(spec, reference, values), inputs)
