"""The observer behind `tk.inspect`."""

from toolkit._seam.fake_gpu import host, launches, setup
from toolkit._seam.inductor.watching.capture import Capture
from toolkit._seam.patching import Patches
from toolkit.compiler.compiling import Observer


class Recorder(Observer):
    """Without `runs_kernels` it is in a child, which runs no more than it takes to reach every graph."""

    def __init__(self, runs_kernels: bool, backward: bool) -> None:
        self.runs_kernels, self.backward = runs_kernels, backward

    def watch(self, patches: Patches) -> None:
        if not self.runs_kernels:
            launches.load_without_compiling(patches)
            setup.compile_backward_at_once(self.backward)
        self.capture = Capture(patches, None if self.runs_kernels else host.active())
