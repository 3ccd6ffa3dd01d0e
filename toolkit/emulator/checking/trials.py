"""One case, ready to run: its inputs, how a form is called on them, and what the reference gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit._seam.tensors import leaves, map_tensors, with_tensors
from toolkit.emulator.checking.examples import MX_CODES, Arguments
from toolkit.emulator.checking.recipes import CaseRecipe
from toolkit.errors import ToolkitError
from toolkit.memory import storage_bytes
from toolkit.processes import transport

Values = dict[str, Tensor]  # by label: "output 0", "gradient 1", or "argument 0" for one that was changed in place


class Slack(NamedTuple):
    """How far a result moves when the inputs move by their rounding error: both ways, and beyond that one way only."""

    slope: Tensor
    jump: Tensor


class Expectation(NamedTuple):
    """`exact` is the reference in float64, and `native` in the case's own dtypes.

    `noise` is the typical size of the reference's rounding errors, and `least_scale` a floor for the result's scale.
    """

    exact: Tensor
    native: Tensor
    dtype: torch.dtype
    slack: Slack | None = None
    noise: float = 0.0
    least_scale: float = 0.0


@dataclass
class CheckTrial:
    recipe: CaseRecipe
    call: Arguments
    expected: dict[str, Expectation] = field(default_factory=dict)
    seeds: list[Tensor | None] = field(default_factory=list)  # for a gradient: one for each output

    @property
    def fused(self) -> bool:
        return self.recipe.name == "fused"

    @property
    def differentiated(self) -> bool:
        return self.recipe.kind == "gradients"

    @property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in self.call.tensors)


def flipped(tensor: Tensor) -> Tensor:
    """A neighbouring op for the checked one to fuse with. It is exact and its own inverse, so values stay the same."""
    if tensor.is_floating_point() or tensor.is_complex():
        return -tensor if tensor.itemsize > 1 else tensor
    return tensor if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else ~tensor


def outputs_of(result: Any) -> list[Tensor]:
    """The tensors and numbers in what an op returned."""
    tensors = [torch.as_tensor(leaf) for leaf in leaves(result) if isinstance(leaf, (Tensor, int, float))]
    return [tensor.view(torch.uint8) if tensor.dtype in MX_CODES else tensor for tensor in tensors]


class Invocation:
    """One run of a trial: call `function` on `tensors`, compiled or not, and give the result to `values`."""

    def __init__(self, trial: CheckTrial, op: Callable[..., Any], call: Arguments | None = None) -> None:
        self.trial, self.before = trial, (call or trial.call).tensors
        self.tensors = [transport.pack(tensor).unpack() for tensor in self.before]
        self.neighbours = trial.fused and call is None
        # Beside floats, integers are indices, which no producer would be fused into.
        floats = any(tensor.is_floating_point() for tensor in self.tensors)
        flips = [self.neighbours and tensor.is_floating_point() == floats for tensor in self.tensors]
        self.tensors = [flipped(tensor) if flip else tensor for tensor, flip in zip(self.tensors, flips, strict=True)]
        for tensor in self.tensors if trial.differentiated else ():
            tensor.requires_grad_(tensor.is_floating_point() and tensor.itemsize > 1)
        args, kwargs, neighbours = *trial.call, self.neighbours
        flat = all(isinstance(arg, Tensor) or not leaves([arg]) or leaves([arg])[0] is arg for arg in args)
        simple = flat and len(self.tensors) == sum(isinstance(arg, Tensor) for arg in args)
        places = [isinstance(arg, Tensor) for arg in args]
        constants = [None if place else arg for place, arg in zip(places, args, strict=True)]

        def function(*tensors: Tensor) -> Any:
            inputs = [flipped(tensor) if flips[i] else tensor for i, tensor in enumerate(tensors)]
            if simple:  # tracing the general case costs Dynamo a tenth of a second
                result = op(*[inputs.pop(0) if place else constants[i] for i, place in enumerate(places)], **kwargs)
            else:
                positional, named = with_tensors((args, kwargs), inputs)
                result = op(*positional, **named)
            return map_tensors(flipped, result) if neighbours else result

        self.function = function

    def values(self, result: Any) -> Values:
        return values_of([self], [result])[0]

    def changed(self) -> Values:
        """The arguments that the call changed in place."""
        pairs = enumerate(zip(self.before, self.tensors, strict=True)) if not self.neighbours else ()
        return {f"argument {i}": b.detach() for i, (a, b) in pairs if not storage_bytes(a).equal(storage_bytes(b))}


def values_of(invocations: Sequence[Invocation], results: Sequence[Any]) -> list[Values]:
    """Invocations that shared a compiled graph must share its one backward pass too."""
    found: list[Values] = []
    ends, seeds, wanted = [], [], []
    for invocation, result in zip(invocations, results, strict=True):
        outputs = outputs_of(map_tensors(flipped, result) if invocation.neighbours else result)
        found.append({f"output {i}": output.detach() for i, output in enumerate(outputs)} | invocation.changed())
        if not found[-1] and any(tensor.numel() for tensor in invocation.tensors):
            raise ToolkitError("It returns no tensor and changes none, so there is nothing to compare.")
        wanted += [(found[-1], f"gradient {i}", t) for i, t in enumerate(invocation.tensors) if t.requires_grad]
        for output, seed in zip(outputs, invocation.trial.seeds, strict=False):
            if output.requires_grad and seed is not None and seed.shape == output.shape:
                ends.append(output)
                seeds.append(seed.to(output.dtype))
    gradients: Sequence[Tensor | None] = [None] * len(wanted)
    if ends and wanted:
        gradients = torch.autograd.grad(ends, [tensor for *_, tensor in wanted], seeds, allow_unused=True)
    for (values, label, tensor), gradient in zip(wanted, gradients, strict=True):
        values[label] = torch.zeros_like(tensor) if gradient is None else gradient
    return found


def evaluate(trial: CheckTrial, op: Callable[..., Any], call: Arguments | None = None) -> Values:
    """Run `op` eagerly on the trial's inputs, or alone on `call`."""
    invocation = Invocation(trial, op, call)
    return invocation.values(invocation.function(*invocation.tensors))
