"""One name for each module of a call, whichever graph or eager op meets it."""

from typing import Any

from torch import fx, nn

from toolkit._seam.dynamo import modules
from toolkit.compiler.callables import split
from toolkit.patching import Patches


class ModulePaths:
    """Modules under `fn` have their names in `named_modules()`. Any other model is named after its variable."""

    def __init__(self, patches: Patches, fn: Any) -> None:
        self._paths: dict[nn.Module, str] = {}
        original = split(fn)[0]
        if isinstance(root := getattr(original, "__self__", original), nn.Module):
            self._add(root, "")
        modules.name_traced_modules(patches, self._traced)

    def _add(self, module: nn.Module, name: str) -> str:
        if module not in self._paths:
            for path, part in module.named_modules(prefix=name):
                steps = [step for step in path.split(".") if step != "_orig_mod"]  # what torch.compile wraps
                self._paths.setdefault(part, ".".join(steps) or type(part).__name__)
        return self._paths[module]

    def _traced(self, module: nn.Module, variable: str) -> str:
        if module not in self._paths:
            self.running()  # the module may be a part of one that is running
        return self._add(module, variable)

    def running(self) -> str:
        """The innermost module whose call is on the stack."""
        path = ""
        for module in modules.running_modules():
            path = self._add(module, type(module).__name__)
        return path

    def label(self, captured: fx.GraphModule) -> None:
        """Dynamo leaves out the module whose own `forward` it is compiling."""
        if path := self.running():
            for node in captured.graph.nodes:
                if not node.meta.get("nn_module_stack"):
                    node.meta["nn_module_stack"] = {"frame": (path, nn.Module)}
