"""Running the user's function once, to see which kernels it launches, and on which arguments."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, Literal

import torch

from toolkit._seam.inductor import autotuners
from toolkit._seam.inductor.backend import Wrapper
from toolkit._seam.tensors import tensors_in
from toolkit.autotune import jobs
from toolkit.compiler.compiling import Observer
from toolkit.compiler.state import SavedState
from toolkit.kernels.generated import GeneratedKernel
from toolkit.records.tuning import Config


@dataclass(eq=False)
class LaunchedKernel:
    """A kernel as its first launch showed it. `args` has Views for tensors, in buffers of `size` bytes in all.

    `stake_us` is the time that a step spends in it beyond that of moving its bytes, where that was measured.
    """

    kernel: GeneratedKernel
    direction: Literal["forward", "backward"]
    args: tuple[Any, ...]
    size: int
    default: Config
    code_shape: str
    launches: int = 0
    stake_us: float | None = None

    @property
    def weight(self) -> float:
        return self.launches * self.bytes_moved if self.stake_us is None else self.stake_us

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The length of each of its loops."""
        values, _ = self.kernel.bind(self.default, self.args)
        return {name: size for name, size in values.items() if re.fullmatch(r"([xyz]|r\d_)numel", name)}

    @cached_property
    def bytes_moved(self) -> int:
        """Each argument once, and one that is updated in place twice, but no more than the kernel's loops can reach.

        That bound is what counts for a gather from a large table, or a scatter into one.
        """
        views = [arg for arg in self.args if isinstance(arg, jobs.View)]
        loops = self.sizes.values()
        is_bounded = loops and self.kernel.category not in ("template", "hand-written")
        accesses = Counter(access.argument for access, _ in self.kernel.memory_lines([view.name for view in views]))
        total = 0
        for view in views:
            whole = view.nbytes * (2 if view.name.startswith("in_out") else 1)
            reached = accesses[view.name] * math.prod(loops) * view.dtype.itemsize if is_bounded else 0
            total += min(whole, reached or whole)
        return total


class LaunchRecorder(Observer):
    """Counts the launches of one compilation by kernel key, and lists in `known` the kernels that can be tuned.

    With a `state`, each graph's inputs are kept.
    """

    def __init__(self, code_shape: str, device: torch.device | None = None, state: SavedState | None = None) -> None:
        self.code_shape, self.device, self.state = code_shape, device, state
        self.known: dict[str, LaunchedKernel] = {}
        self.launches: Counter[str] = Counter()
        self.notes: list[str] = []

    def on_inputs(self, inputs: Sequence[Any]) -> None:
        if self.state:
            self.state.keep(each for each in inputs if getattr(each, "grad_fn", None) is None)  # no activations

    def on_wrapper(self, wrapper: Wrapper) -> None:
        direction = "backward" if wrapper.is_backward else "forward"
        for name, autotuner in wrapper.kernels.items():
            run = partial(self._launch, GeneratedKernel.of(autotuner), autotuner, direction)
            wrapper.launch({name: SimpleNamespace(run=run)})

    def _launch(self, kernel: GeneratedKernel, autotuner: Any, direction: Any, *args: Any, **kwargs: Any) -> object:
        self.launches[kernel.key] += 1
        if self.launches[kernel.key] > 1:
            return autotuner.run(*args, **kwargs)
        if kwargs.keys() != {"stream"} or not all(map(self._can_be_copied, args)):
            self.notes.append(f"{kernel.name} is not tuned: it takes a TMA descriptor or memory of the host.")
            return autotuner.run(*args, **kwargs)
        values, _ = kernel.bind(kernel.limits.proposed[0], args)
        names = iter([name for name, value in values.items() if isinstance(value, torch.Tensor)])
        views, buffers = jobs.describe([(next(names) if tensors_in(arg) else "", arg) for arg in args], jobs.Buffer)
        result = autotuner.run(*args, **kwargs)
        default = autotuners.launched_config(autotuner)
        size = sum(len(buffer.content) for buffer in buffers)
        self.known[kernel.key] = LaunchedKernel(kernel, direction, views, size, default, self.code_shape)
        return result

    def _can_be_copied(self, arg: Any) -> bool:
        if isinstance(arg, torch.Tensor):
            return self.device is None or arg.device.type == self.device.type
        return isinstance(arg, (int, float, str, type(None)))
