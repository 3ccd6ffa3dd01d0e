"""Swapping the modules of one class. Dynamo inlines modules, so this happens as it traces, and not in its graph."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph

_lock = threading.RLock()


@torch.compiler.allow_in_graph
def _place(rule: int, why_left: str | None) -> None:
    """Marks a call of a module in the graph, until `ModuleRule.places` has counted it."""


class ModuleRule:
    """A module class, and the function that takes a call's arguments and then the module's parameters."""

    def __init__(self, key: type[torch.nn.Module], replacement: Callable[..., Any], replacement_name: str) -> None:
        self.key, self.replacement = key, replacement
        self.name, self.replacement_name = key.__name__, replacement_name
        self._forward = _swapped_forward(key, replacement, replacement_name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleRule, (self.key, self.replacement, self.replacement_name)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """While this lasts, Dynamo sees the replacement. Eager calls, as from other threads, still get the original."""
        with _lock:
            own = vars(self.key).get("forward")
            self.key.forward = self._forward
            try:
                yield
            finally:
                if own is None:
                    del self.key.forward
                else:
                    self.key.forward = own

    def places(self, graph: Graph) -> Iterator[Any]:
        """For each call in the graph, why it was left, or None."""
        for node in list(graph.nodes):
            if node.target is _place and node.args[0] == id(self.key):
                yield node.args[1]
                graph.erase_node(node)


def _named(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        found = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function).parameters
    except ValueError:
        return []  # one of torch's builtins
    return [each for each in found.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _swapped_forward(key: type[torch.nn.Module], replacement: Callable[..., Any], label: str) -> Any:
    original, rule = key.forward, id(key)
    inputs = [each.name for each in _named(original)[1:] if each.kind != each.KEYWORD_ONLY]
    wanted = [(each.name, each.default is each.empty) for each in _named(replacement)]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return original(self, *args, **kwargs)
        given, named = list(args), dict(kwargs)
        while len(given) < len(inputs) and inputs[len(given)] in named:
            given.append(named.pop(inputs[len(given)]))
        why_left = _hand_over(self, wanted, len(given), named, label)
        _place(rule, why_left)
        return original(self, *args, **kwargs) if why_left else replacement(*given, **named)

    return forward


def _hand_over(
    module: Any, wanted: list[tuple[str, bool]], count: int, named: dict[str, Any], label: str
) -> str | None:
    """Add to `named` what the replacement takes from the module after `count` arguments, or say why it does not fit."""
    names = [name for name, _ in wanted]
    if wanted and (count > len(wanted) or any(name not in names[count:] for name in named)):
        return f"the call has arguments that {label} does not take"
    spare = [(name, value) for name, value in module.named_parameters() if name.split(".")[0] not in names[count:]]
    for name, is_required in wanted[count:]:
        if name not in named and hasattr(module, name):
            named[name] = getattr(module, name)
        elif name not in named and is_required:
            if not spare:
                return f"the module has no attribute or further parameter for the {name} of {label}"
            named[name] = spare.pop(0)[1]
    return f"{label} does not take the module's {spare[0][0]}" if spare else None
