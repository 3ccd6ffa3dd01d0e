"""How far a whole function's results may move when its kernels round differently."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from toolkit import memory
from toolkit.numerics import closeness, distances

# Outputs, gradients and mutated arguments, by label.
Labelled = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Move:
    """How far one result moved, relative to its size. `rounding` is how far nudged inputs move it, if tried."""

    difference: float
    allowed: bool = True
    rounding: float | None = None


class Drift:
    """The default compilation's results. `run` gives them, and `run_nudged` does with inputs moved by one rounding."""

    def __init__(self, run: Callable[[], Labelled], run_nudged: Callable[[], Labelled]) -> None:
        self._expected = {label: memory.stash(result) for label, result in run().items()}
        # A function that is not repeatable, such as one that draws from Python's `random`, differs from itself.
        self._noise = self._differences(run())
        self._run_nudged = run_nudged

    def judge(self, results: Labelled) -> Move:
        """The move that matters most. Each result has its own limit, so a noisy one excuses no other."""
        differences = self._differences(results)
        moves = []
        for label, difference in differences.items():
            noise = self._noise.get(label, 0.0)
            if difference > closeness.allowed_drift(noise):
                rounding = self._roundings.get(label, 0.0)
                moves.append(Move(difference, difference <= closeness.allowed_drift(noise, rounding), rounding))
        largest = Move(max(differences.values(), default=0.0))
        return max(moves, key=lambda move: (not move.allowed, move.difference), default=largest)

    @cached_property
    def _roundings(self) -> dict[str, float]:
        """One flipped bit flips ReLUs downstream: a bf16 ResNet's gradients move by tenths of their size."""
        return {label: moved for label, moved in self._differences(self._run_nudged()).items() if math.isfinite(moved)}

    def _differences(self, results: Labelled) -> dict[str, float]:
        """A result that only one of the two runs has is infinitely far off."""
        differences = dict.fromkeys([*self._expected, *results], math.inf)
        for label in self._expected.keys() & results.keys():
            differences[label] = distances.relative_difference([results[label]], [self._expected[label]])
        return differences
