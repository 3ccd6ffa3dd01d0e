"""The function in eager, as a whole. It measures the work, and shows what Dynamo's own graph gets wrong."""

import gc
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from toolkit._seam import writes
from toolkit._seam.tensors import dense_tensors, tensors_in
from toolkit._seam.triton.interpreter.binding import BoundLaunch
from toolkit.compiler.call import Call, output_tensors
from toolkit.compiler.fake_gpu.host import OnHost
from toolkit.diagnosis.reference import generator_of
from toolkit.emulator.launching import checked_grid
from toolkit.errors import ToolkitError
from toolkit.numerics import closeness, rounding
from toolkit.records.accuracy import Culprit, ResultError

# An element takes about 0.1 µs, with its references. A matmul's multiplications count as part of one.
MAX_ELEMENTS = 2.5e9
_PRODUCTS_PER_ELEMENT = 2000
_ELEMENTS_PER_PROGRAM = 4000  # for what Python takes to run one, however small its blocks
_WEIGHT_SHARE = 0.2  # what only a library reads takes no emulation
_TOO_SLOW = (
    "which would take the emulator more than a few minutes. Pass a smaller batch or fewer layers, run it on a GPU, "
    "or raise max_elements=."
)
Outcome = dict[str, list[Tensor]]


class TooMuchWork(ToolkitError):
    """The step is too large for the emulator."""


class WorkLimit(OnHost):
    """Counts the elements that ops read and write, and raises as soon as there are too many."""

    def __init__(self, limit: float, backward: bool) -> None:
        super().__init__("cpu")
        self.limit, self.elements, self._programs = limit, 0.0, 0
        self._weight = 3 if backward else 1  # so that a step is refused before its backward pass begins

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if getattr(op, "is_view", False) or not self._weight:
            return op(*args, **kwargs)
        tensors, name = tensors_in(args), op.__name__.partition(".")[0]
        is_product = name in ("mm", "addmm", "bmm", "baddbmm")
        self._add(
            sum(tensor.numel() for tensor in tensors) * (_WEIGHT_SHARE if is_product or name == "embedding" else 1)
        )
        if is_product:
            self._add(tensors[-2].numel() * tensors[-1].size(-1) / _PRODUCTS_PER_ELEMENT)
        result = op(*args, **kwargs)
        self._add(sum(tensor.numel() for tensor in tensors_in(result)))
        return result

    def stop(self) -> None:
        self._weight = 0

    def _add(self, elements: float) -> None:
        self.elements += self._weight * elements
        if self.elements > self.limit:
            raise TooMuchWork(f"This step works on more than {self.limit:.2g} elements, {_TOO_SLOW}")

    def count_programs(self, launch: BoundLaunch) -> None:
        """Before a launch. Eager does not show the small blocks of a template or a hand-written kernel."""
        self._programs += math.prod(checked_grid(launch))
        if self._programs * _ELEMENTS_PER_PROGRAM > self.limit:
            raise TooMuchWork(f"With {launch.name}, this step runs {self._programs:,} programs, {_TOO_SLOW}")


def seed(output: Tensor) -> Tensor:
    """An output's gradient. Ones would give a softmax or a norm a gradient of zero, and so hide its faults."""
    if output.numel() == 1:
        return torch.ones_like(output)
    values = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.empty_like(output).copy_(values)


def outcome(call: Call, fn: Callable[..., Any]) -> Outcome:
    """Run a form of the call, and copy what it gives to the host."""
    results = call.run(fn, seed)
    found = {
        "outputs": output_tensors(results.outputs),
        "gradients": [gradient for _, gradient in results.gradients if gradient is not None],
        "arguments": [tensor for tensor in call.tensors if not isinstance(tensor, torch.nn.Parameter)],
    }
    return {what: [t.detach().to("cpu", copy=True) for t in dense_tensors(tensors)] for what, tensors in found.items()}


def expected_outcome(call: Call, device: torch.device, limit: WorkLimit | None) -> Outcome | None:
    """Eager's, with every tensor put back afterwards. None if it draws random numbers, or a second call differs."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        outputs = call.fn(*args, **kwargs)
        if limit:
            limit.stop()
        return outputs

    def once(counted: AbstractContextManager[Any]) -> Outcome | None:
        with writes.tensors_restored(device), torch.compiler.set_stance("force_eager"), counted:
            before = generator_of(device).get_state()
            found = outcome(call, forward)
            return found if generator_of(device).get_state().equal(before) else None

    if limit:  # in a child, whose parent's tensors are hidden from the collector, and so would not be put back
        gc.unfreeze()
    first = once(limit or nullcontext())
    second = first and once(nullcontext())
    if limit:
        gc.freeze()
    return first if first and second and max(_gaps(first, second).values()) < closeness.allowed_drift(0) else None


def _gaps(ours: Outcome, theirs: Outcome) -> dict[str, float]:
    gaps = {}
    for what, tensors in ours.items():
        if [tensor.shape for tensor in tensors] != [tensor.shape for tensor in theirs[what]]:
            gaps[what] = math.inf
            continue
        each = [rounding.distance(a, b) for a, b in zip(tensors, theirs[what], strict=True) if not a.is_complex()]
        each = [sum(each, rounding.Distance())] if what == "gradients" else each  # some are zero but for rounding
        gaps[what] = max((distance.relative for distance in each), default=0)
    return gaps


def culprit(ours: Outcome, expected: Outcome, errors: tuple[ResultError, ...], worst_error: float) -> Culprit | None:
    """For a step in which every pass and every kernel is right, and whose results have these errors.

    Arguments are compared one by one, so they may differ by `worst_error`, that of the worst one or the worst output.
    """
    noise = max((each.error + each.eager_error for each in errors), default=0)
    for what, gap in _gaps(ours, expected).items():
        if gap > closeness.allowed_drift(max(noise, worst_error) if what == "arguments" else noise):
            message = (
                f"The {what} differ from eager's by {gap:.2g}, though no pass and no kernel is wrong, so the graph "
                'that was captured is. Compare torch.compile with backend="eager" and with backend="aot_eager".'
            )
            return Culprit("graph", "wrong", "Dynamo or AOTAutograd", message)
    return None
