"""Running test code on a fake GPU."""

from toolkit._seam.fake_gpu import launches
from toolkit.compiler.call import tensors_with_state
from toolkit.compiler.places import FakeGpu
from toolkit.records.target import lookup


def on_target(target, work, *, on_launch=None, inputs=()):
    """`work()` in a child where torch.compile generates code for `target`, and launches call `on_launch`."""

    def run(patches):
        if on_launch:
            launches.on_launch(patches, on_launch)
        return work()

    return FakeGpu(lookup(target)).run(run, tensors_with_state(inputs))
