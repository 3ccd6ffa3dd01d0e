"""How far a kernel's outputs lie from those of the same kernel run in float64."""

import math
from collections.abc import Callable

import torch

from toolkit.autotune import closeness
from toolkit.autotune.arena import Arena
from toolkit.autotune.jobs import View, flat

GROWTH = 1.5

# For each type of output, the largest relative error. Taken as one, bf16's rounding would hide a loss in float32.
Errors = dict[torch.dtype, float]


class Truth:
    """The float64 results for an arena's arguments."""

    def __init__(self, arena: Arena, launch_twin: Callable[..., object]) -> None:
        self._arena = arena
        self._dtypes = {view.buffer: view.dtype for view in arena.job.views if view.dtype.is_floating_point}
        arena.arm()
        wide = {buffer: flat(arena.work[buffer], dtype).double().clone() for buffer, dtype in self._dtypes.items()}

        def widened(arg: object, narrow: object) -> object:
            if isinstance(arg, View) and arg.buffer in wide:
                return wide[arg.buffer].as_strided(arg.shape, arg.stride, arg.offset)
            return narrow

        launch_twin(*map(widened, arena.job.args, arena.args))
        self._results = {buffer: values for buffer, values in wide.items() if buffer in arena.expected}
        # What the kernel leaves alone does not count. The padding between rows holds anything, and would swamp a norm.
        for buffer, values in self._results.items():
            for after, before in closeness.chunk_pairs(values, flat(arena.work[buffer], self._dtypes[buffer])):
                after.masked_fill_(after == before.double(), math.nan)
        self.inductor_errors = self._errors_of(arena.expected)

    def errors(self) -> Errors:
        """Those of the arena's outputs as they stand."""
        return self._errors_of(dict(enumerate(self._arena.work)))

    def objection(self, errors: Errors, slack: float) -> str:
        """Why these are too large; "" if they are not. Below one rounding of the arithmetic, all is noise."""
        for dtype, error in errors.items():
            own = self.inductor_errors[dtype]
            rounding = torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps
            if error > max(GROWTH * own, rounding) + slack:
                return f"lies {error:.2g} from the float64 result, where Inductor's lies {own:.2g}"
        return ""

    def _errors_of(self, buffers: dict[int, torch.Tensor]) -> Errors:
        errors: Errors = {}
        for buffer, exact in self._results.items():
            dtype = self._dtypes[buffer]
            # Where the narrow type overflows, the comparison with Inductor's own outputs has spoken already.
            error = closeness.relative_difference([flat(buffers[buffer], dtype)], [exact], finite_only=True)
            errors[dtype] = max(error, errors.get(dtype, 0.0))
        return errors
