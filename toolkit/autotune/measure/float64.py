"""How far a kernel's outputs lie from those of the same kernel run in float64."""

import math
from collections.abc import Callable

import torch

from toolkit import memory
from toolkit.autotune.jobs import View, flat
from toolkit.autotune.measure.buffers import GuardedBuffers
from toolkit.numerics import closeness, distances

# For each type of output, the largest relative error. Taken as one, bf16's rounding would hide a loss in float32.
RelativeErrors = dict[torch.dtype, float]


def _for_twin(values: torch.Tensor) -> torch.Tensor:
    """A copy as a compact twin takes it. Where the GPU has no room, it is in pinned memory, which a kernel reaches."""
    dtype = torch.float32 if values.itemsize == 2 else torch.float64
    is_short = values.is_cuda and memory.free_bytes(values.device) < dtype.itemsize * len(values) + memory.WORKER_BYTES
    pinned = memory.pinned_copy(values, dtype) if is_short else None
    return values.to(dtype, copy=True) if pinned is None else pinned


class Float64Reference:
    """The float64 results for a kernel's arguments."""

    def __init__(self, buffers: GuardedBuffers, launch_twin: Callable[..., object]) -> None:
        self._buffers = buffers
        self._dtypes = {view.buffer: view.dtype for view in buffers.job.views if view.dtype.is_floating_point}
        buffers.reset()
        wide = {buffer: _for_twin(flat(buffers.work[buffer], dtype)) for buffer, dtype in self._dtypes.items()}

        def widened(arg: object, narrow: object) -> object:
            if isinstance(arg, View) and arg.buffer in wide:
                return wide[arg.buffer].as_strided(arg.shape, arg.stride, arg.offset)
            return narrow

        launch_twin(*map(widened, buffers.job.args, buffers.args))
        self._results = {buffer: values for buffer, values in wide.items() if buffer in buffers.expected}
        # What the kernel leaves alone does not count. The padding between rows holds anything, and would swamp a norm.
        for buffer, values in self._results.items():
            narrow = flat(buffers.work[buffer], self._dtypes[buffer])
            for after, before in zip(memory.pieces(values), memory.pieces(narrow), strict=True):
                near = after.to(before.device, non_blocking=True)
                after.copy_(near.masked_fill_(near == before.to(near.dtype), math.nan), non_blocking=True)
        self.inductor_errors = self._errors_of(buffers.expected)

    def errors(self) -> RelativeErrors:
        """Those of the outputs as they stand."""
        return self._errors_of(dict(enumerate(self._buffers.work)))

    def objection(self, errors: RelativeErrors, slack: float) -> str:
        """Why these are too large; "" if they are not."""
        for dtype, error in errors.items():
            own = self.inductor_errors[dtype]
            if error > closeness.allowed_error(dtype, own, slack):
                return f"lies {error:.2g} from the float64 result, where Inductor's lies {own:.2g}"
        return ""

    def _errors_of(self, outputs: dict[int, torch.Tensor]) -> RelativeErrors:
        errors: RelativeErrors = {}
        for buffer, exact in self._results.items():
            dtype = self._dtypes[buffer]
            # Where the narrow type overflows, the comparison with Inductor's own outputs has spoken already.
            error = distances.relative_difference([flat(outputs[buffer], dtype)], [exact], finite_only=True)
            errors[dtype] = max(error, errors.get(dtype, 0.0))
        return errors
