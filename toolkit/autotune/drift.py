"""How far a whole function's results may move when its kernels round differently."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from toolkit.autotune import closeness, memory

# Each kernel has been checked closely by itself. Rounding differences grow through a deep model, so this is wide.
LARGEST_DIFFERENCE = 0.1


@dataclass(frozen=True)
class Move:
    """How far one result moved, relative to its size. `rounding` is how far nudged inputs move it, if tried."""

    difference: float
    allowed: bool = True
    rounding: float | None = None


class Drift:
    """The default compilation's results. `run` gives them, and `run_nudged` does with inputs moved by one rounding."""

    def __init__(self, run: Callable[[], list[torch.Tensor]], run_nudged: Callable[[], list[torch.Tensor]]) -> None:
        self._expected = [memory.stash(output) for output in run()]
        # A function that is not repeatable, such as one that draws from Python's `random`, differs from itself.
        self._limits = [LARGEST_DIFFERENCE + 2 * difference for difference in self._differences(run())]
        self._run_nudged = run_nudged

    def judge(self, results: Sequence[torch.Tensor]) -> Move:
        """The move that matters most. Each result has its own limit, so a noisy one excuses no other."""
        if len(results) != len(self._expected):
            return Move(math.inf, allowed=math.inf in self._limits)
        differences = self._differences(results)
        moves = [
            Move(difference, difference <= limit + 1.5 * self._roundings[place], self._roundings[place])
            for place, (difference, limit) in enumerate(zip(differences, self._limits, strict=True))
            if difference > limit
        ]
        return max(moves, key=lambda move: (not move.allowed, move.difference), default=Move(max([0.0, *differences])))

    @cached_property
    def _roundings(self) -> list[float]:
        """One flipped bit flips ReLUs downstream: a bf16 ResNet's gradients move by tenths of their size."""
        return [moved if math.isfinite(moved) else 0.0 for moved in self._differences(self._run_nudged())]

    def _differences(self, results: Sequence[torch.Tensor]) -> list[float]:
        if len(results) != len(self._expected):
            return [math.inf] * len(self._expected)
        pairs = zip(results, self._expected, strict=True)
        return [closeness.relative_difference([got], [expected]) for got, expected in pairs]
