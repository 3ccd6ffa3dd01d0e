"""A callable with its arguments, and all that running it gives."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from toolkit._seam import tensors
from toolkit.compiler.state import SavedState
from toolkit.errors import ToolkitError


@dataclass(frozen=True)
class Results:
    """`gradients` pairs each leaf with its gradient. `mutated` has the tensors that the call changed, by a label."""

    outputs: Any
    gradients: list[tuple[Tensor, Tensor | None]]
    mutated: dict[str, Tensor]

    def labelled(self) -> dict[str, Tensor]:
        """All three in one table, for a comparison with another run of the same call."""
        outputs = {f"output {place}": output for place, output in enumerate(output_tensors(self.outputs))}
        gradients = {f"gradient {place}": grad for place, (_, grad) in enumerate(self.gradients) if grad is not None}
        return outputs | gradients | self.mutated


@dataclass(frozen=True)
class Call:
    """With `backward`, running the call differentiates all of its outputs too.

    Without `needs_compiling`, `fn` runs as it is: it launches a Triton kernel, or compiles what it needs by itself.
    """

    fn: Any
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    backward: bool = False
    needs_compiling: bool = True

    @classmethod
    def of(cls, fn: Any, args: tuple[Any, ...], kwargs: Any, more: Mapping[str, Any], backward: bool) -> "Call":
        """From a tool's parameters: `kwargs=` holds keywords of the function, and `more` those given directly."""
        if not isinstance(kwargs, (Mapping, type(None))):
            kwargs = {"kwargs": kwargs}  # the function has a parameter of that name
        return cls(fn, args, {**(kwargs or {}), **more}, backward)

    @property
    def tensors(self) -> list[Tensor]:
        """Those among the arguments, with the parameters and buffers of modules."""
        return tensors_with_state(self.fn, self.args, self.kwargs)

    def check_arguments(self, tool: str) -> None:
        """A misspelt option would otherwise surface from deep inside Dynamo."""
        try:
            signature = inspect.signature(self.fn.forward if isinstance(self.fn, torch.nn.Module) else self.fn)
        except (TypeError, ValueError):
            return
        try:
            signature.bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise ToolkitError(f"These arguments fit neither the function nor {tool}: {error}.") from None

    def detached(self) -> "Call":
        """The same call on leaves, so that a backward pass does not run on into the graph that made an argument."""
        args, kwargs = tensors.map_tensors(_as_leaf, (self.args, dict(self.kwargs)))
        return replace(self, args=args, kwargs=kwargs)

    def run(
        self,
        compiled: Callable[..., Any],
        seed: Callable[[Tensor], Tensor] = torch.ones_like,
        state: SavedState | None = None,
    ) -> Results:
        """Call a compiled form of `fn`. An output's gradient is `seed(output)`. `state` tells what was mutated."""
        outputs = compiled(*self.args, **self.kwargs)
        gradients = run_backward(outputs, self.tensors, seed) if self.backward else []
        return Results(outputs, gradients, state.mutated() if state else {})


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_leaf else tensor.detach().requires_grad_()


def tensors_with_state(*values: Any) -> list[Tensor]:
    """The tensors in nested containers, with the parameters and buffers of modules and of bound methods."""
    found = []
    for leaf in tensors.leaves(values):
        owner = getattr(leaf, "__self__", leaf)
        if isinstance(owner, torch.nn.Module):
            found += [*owner.parameters(), *owner.buffers()]
        elif isinstance(leaf, Tensor):
            found.append(leaf)
    return found


def output_tensors(outputs: Any) -> list[Tensor]:
    """The tensors in nested containers, dataclasses and mappings."""
    found = []
    for leaf in tensors.leaves(outputs):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif hasattr(leaf, "__dataclass_fields__") or isinstance(leaf, Mapping):
            found += output_tensors(list((leaf if isinstance(leaf, Mapping) else vars(leaf)).values()))
    return found


def differentiable(outputs: Any) -> list[Tensor]:
    """The outputs that a backward pass can start from."""
    ends = [tensor for tensor in output_tensors(outputs) if tensor.grad_fn is not None]
    if not ends:
        raise ToolkitError(
            "backward=True, but no output requires a gradient. Call .requires_grad_() on an input, outside no_grad."
        )
    return ends


def backward_nodes(ends: list[Tensor], inputs: list[Tensor]) -> list[Any]:
    """Autograd's nodes from `ends` back to `inputs` and the leaves."""
    seen, found = {tensor.grad_fn for tensor in inputs} | {None}, []
    stack: list[Any] = [tensor.grad_fn for tensor in ends]
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            found.append(node)
            stack += [following for following, _ in node.next_functions]
    return found


def gradient_leaves(ends: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from `ends` would fill, if it stopped at `inputs`."""
    return [node.variable for node in backward_nodes(ends, inputs) if hasattr(node, "variable")]


def run_backward(
    outputs: Any, inputs: list[Tensor], seed: Callable[[Tensor], Tensor] = torch.ones_like
) -> list[tuple[Tensor, Tensor | None]]:
    """Differentiate all outputs, each from `seed(output)`: (tensor, gradient) for `inputs` and every leaf."""
    ends = differentiable(outputs)
    wanted = list({id(t): t for t in (*inputs, *gradient_leaves(ends, inputs)) if t.requires_grad}.values())
    gradients = torch.autograd.grad(ends, wanted, [seed(end) for end in ends], allow_unused=True)
    return list(zip(wanted, gradients, strict=True))
