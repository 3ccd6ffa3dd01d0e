"""One name for each module of a call, whichever graph or eager op meets it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import fx, nn
from torch.optim import Optimizer

from toolkit._seam.dynamo import modules
from toolkit.compiler.callables import split
from toolkit.patching import Patches


class ModulePaths:
    """Modules under `fn` have their names in `named_modules()`. Any other model is named after its variable."""

    def __init__(self, patches: Patches, fn: Any) -> None:
        self.paths: dict[nn.Module, str] = {}
        self.optimizers: dict[Optimizer, str] = {}
        self._layers: dict[str, str] = {}
        original = split(fn)[0]
        if isinstance(root := getattr(original, "__self__", original), nn.Module):
            self._add(root, "")
        modules.name_traced_modules(patches, self._traced)

    def _add(self, module: nn.Module, name: str) -> str:
        if module not in self.paths:
            self._add_tree(module, name, name)
        return self.paths[module]

    def _add_tree(self, module: nn.Module, path: str, layer: str) -> None:
        self.paths[module] = path or type(module).__name__
        self._layers[path] = layer
        for name, child, label in _children(module):
            if child in self.paths:
                continue
            if name == "_orig_mod":  # torch.compile's wrapper has no name of its own
                self._add_tree(child, path, layer)
            else:
                # A bare index, as the children of a Sequential have, would not read as a name in a sentence.
                parent = layer or (type(module).__name__ if name.isdigit() else "")
                self._add_tree(child, f"{path}.{name}".lstrip("."), f"{parent}.{label}".lstrip("."))

    def layer(self, path: str) -> str:
        """The name that a module shares with those that repeat it: "layers.*.mlp", or "Sequential.{0,2}"."""
        return self._layers.get(path) or path

    def _traced(self, module: nn.Module, variable: str) -> str:
        if module not in self.paths:
            self.running()  # the module may be a part of one that is running
        return self._add(module, variable)

    def running(self) -> str:
        """The innermost module whose call is on the stack, or an optimizer's step."""
        path = ""
        for module in modules.running_modules():
            if isinstance(module, Optimizer):
                path = self.optimizers.setdefault(module, f"{type(module).__name__}.step")
            else:
                path = self._add(module, type(module).__name__)
        return path

    def label(self, captured: fx.GraphModule) -> None:
        """Dynamo leaves out the module whose own `forward` it is compiling."""
        if path := self.running():
            for node in captured.graph.nodes:
                if not node.meta.get("nn_module_stack"):
                    node.meta["nn_module_stack"] = {"frame": (path, nn.Module)}


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """(name, child, label). Numbered children of one class share a label, unless they are single layers that differ."""

    def likeness(child: nn.Module) -> Any:
        return type(child), bool(list(child.children())) or child.extra_repr()

    alike = defaultdict(list)
    for name, child in module.named_children():
        alike[likeness(child) if name.isdigit() else name].append((name, child))
    for group in alike.values():
        names = [name for name, _ in group]
        label = names[0] if len(group) == 1 else "*" if len(alike) == 1 else f"{{{_abridged(names)}}}"
        yield from ((name, child, label) for name, child in group)


def _abridged(names: list[str]) -> str:
    return ",".join(names if len(names) <= 3 else [*names[:2], "...", names[-1]])
