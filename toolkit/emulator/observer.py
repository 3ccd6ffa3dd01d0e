"""The observer that runs each launch of a fake GPU in the emulator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from toolkit._seam.fake_gpu import launches
from toolkit._seam.patching import Patches
from toolkit._seam.triton.interpreter import binding
from toolkit.compiler.compiling import Observer


@dataclass
class Launches(Observer):
    """`generated` gets each kernel that a wrapper launches, with its arguments, and `by_hand` each other launch."""

    generated: Callable[[Any, tuple[Any, ...]], None]
    by_hand: Callable[[binding.BoundLaunch], None]

    def watch(self, patches: Patches) -> None:
        launches.on_launch(patches, self.generated)
        launches.on_direct_launch(patches, self.by_hand)
        launches.poison_new_buffers(patches)
