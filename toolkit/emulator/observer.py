"""The observer that runs each launch of a fake GPU in the emulator."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from toolkit._seam.fake_gpu import launches
from toolkit._seam.triton.interpreter import binding
from toolkit.compiler.compiling import Observer
from toolkit.errors import ToolkitError, fp64_cause
from toolkit.kernels.generated import GeneratedKernel
from toolkit.patching import Patches


@dataclass
class Launches(Observer):
    """`generated` gets each kernel that a wrapper launches, with its arguments, and `by_hand` each other launch."""

    generated: Callable[[Any, tuple[Any, ...]], None]
    by_hand: Callable[[binding.BoundLaunch], None]

    def watch(self, patches: Patches) -> None:
        launches.on_launch(patches, self._launch)
        launches.on_direct_launch(patches, self.by_hand)
        launches.poison_new_buffers(patches)

    def _launch(self, kernel: Any, args: tuple[Any, ...]) -> None:
        """Adds the likely cause to a hand-written kernel's error about fp64."""
        try:
            self.generated(kernel, args)
        except ToolkitError as error:
            source = GeneratedKernel.of(kernel)
            floats = [name for name, kind in source.signature.items() if kind == "fp64"]
            if floats and source.kind == "user_autotune" and re.search(r"\b(fp?|float)64\b", str(error)):
                error.args = (f"{error}\n{fp64_cause(floats)}",)
            raise
