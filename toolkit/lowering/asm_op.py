"""`tk.inline_asm`: an op that is one piece of inline assembly."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from toolkit.lowering import asm as assembly
from toolkit.lowering.definition import Definition
from toolkit.lowering.errors import DefinitionError, current_line, placed
from toolkit.lowering.op import Op, Tolerance, checked_callable, identifier
from toolkit.lowering.operands import AsmSpec
from toolkit.lowering.signature import REQUIRED, Parameter
from toolkit.lowering.snapshot import Snapshot
from toolkit.lowering.values import as_tuple

MAX_INPUTS = 32


def _definition(spec: tuple[Any, ...], reference: Any, *inputs: Any) -> Any:
    return assembly.apply(AsmSpec(*spec), reference, [each for each in inputs if each is not None])


def _backward_by_autograd(reference: Callable[..., Any], grad: Any, *inputs: Any) -> list[Any]:
    given = [each for each in inputs if each is not None]
    floats = [k for k, each in enumerate(given) if each.is_floating_point()]

    def weighted(*varied: torch.Tensor) -> torch.Tensor:
        operands = [varied[floats.index(k)] if k in floats else each for k, each in enumerate(given)]
        results = reference(*torch.broadcast_tensors(*operands))
        pairs = zip(as_tuple(results), as_tuple(grad), strict=True)
        return functools.reduce(torch.add, [result * g for result, g in pairs if result.is_floating_point()])

    total, pull_back = torch.func.vjp(weighted, *(given[k] for k in floats))[:2]
    found = dict(zip(floats, pull_back(torch.ones_like(total)), strict=True))
    return [found.get(k) for k in range(len(inputs))]


def inline_asm(
    asm: str,
    constraints: str | None = None,
    *,
    dtype: torch.dtype | tuple[torch.dtype, ...] | None = None,
    pack: int = 1,
    is_pure: bool = True,
    reference: Callable[..., Any] | None = None,
    tolerance: Tolerance | None = None,
    backward: Callable[..., Any] | None = None,
    name: str | None = None,
) -> Op:
    """Make an element-wise op from PTX. `$0` is the first output, and the inputs follow the outputs.

    `constraints` default to the widths of the dtypes. `dtype` is that of the result, or a tuple for several.
    One call of the assembly handles `pack` elements. `reference`, the same function in PyTorch, gives the op a
    gradient and its form on the CPU. An approximate instruction states its `tolerance=(rtol, atol)`.

    >>> fast_tanh = tk.inline_asm("tanh.approx.f32 $0, $1;", reference=torch.tanh)
    """
    line = current_line()
    try:
        spec = AsmSpec.parse(asm, constraints, dtype, pack, is_pure)
        if spec.most_inputs > MAX_INPUTS * pack:
            raise DefinitionError(f"It has {spec.most_inputs} input operands, and the limit is {MAX_INPUTS} tensors.")
    except DefinitionError as error:
        raise DefinitionError(placed(name or "inline_asm", line, str(error))) from None
    opcodes = re.findall(r"(?:^|[;{}])\s*([a-z][\w.]*)\s", spec.text)
    name = identifier(name or (opcodes[0] if len(opcodes) == 1 else "inline_asm"))
    count = min(spec.most_inputs, MAX_INPUTS)
    # How many registers a packed input fills depends on its dtype, so there the number of inputs is open.
    required = count if pack == 1 else 1
    parameters = tuple(
        Parameter(f"x{k}", *(("Tensor", REQUIRED) if k < required else ("Tensor?", None))) for k in range(count)
    )
    reference, backward = checked_callable(reference, "reference"), checked_callable(backward, "backward")
    function = functools.partial(_definition, tuple(spec), reference)
    definition = Definition(name, True, parameters, Snapshot((function, backward)), line)
    example = definition.example if reference is not None and backward is None else None
    if example is not None and any(use.data.expansion is None for use in definition.trace(example.types).assembly):
        backward = functools.partial(_backward_by_autograd, reference)  # type: ignore[arg-type]
        definition = Definition(name, True, parameters, Snapshot((function, backward)), line)
    hint = f"The assembly has operands up to ${spec.output_count + count - 1}, outputs first."
    op = Op(definition, spec.output_count, reference, tolerance, hint)
    op.__doc__ = f"Inline assembly: {spec.text}"
    return op
