"""Checks a function's winners together, times them beside the default compilation, and keeps the faster."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch

from toolkit import memory, ranks
from toolkit.autotune.tasks.code_shapes import CODE_SHAPES
from toolkit.numerics import closeness, distances
from toolkit.records.timing import Timing
from toolkit.records.tuning import DEFAULT, TuningRecord

# Outputs, gradients and mutated arguments, by label.
Labelled = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Move:
    """How far one result moved, relative to its size. `rounding` is how far nudged inputs move it, if tried."""

    difference: float
    allowed: bool = True
    rounding: float | None = None


def _severity(move: Move) -> tuple[bool, float]:
    return not move.allowed, move.difference


class Drift:
    """The default compilation's results. `run` gives them, and `run_nudged` does with inputs moved by one rounding.

    `run_again` shows how far they move in any case, if that is more than another `run` does.
    """

    def __init__(
        self,
        run: Callable[[], Labelled],
        run_nudged: Callable[[], Labelled],
        run_again: Callable[[], Labelled] | None = None,
        on_host: bool = False,
    ) -> None:
        self._expected = {label: memory.stash(result, on_host) for label, result in run().items()}
        # A function that is not repeatable, such as one that draws from Python's `random`, differs from itself.
        self._noise = self._differences((run_again or run)())
        self._run_nudged = run_nudged

    def judge(self, results: Labelled) -> Move:
        """The move that matters most. Each result has its own limit, so a noisy one excuses no other."""
        differences = self._differences(results)
        noise = {label: self._noise.get(label, 0.0) for label in differences}
        far = [label for label in differences if differences[label] > closeness.allowed_drift(noise[label])]
        roundings = self._roundings if ranks.largest(bool(far)) else {}  # it runs the function
        moves = []
        for label in far:
            difference, rounding = differences[label], roundings.get(label, 0.0)
            allowed = difference <= closeness.allowed_drift(noise[label], rounding)
            allowed = allowed or (rounding > closeness.ONLY_ROUNDING and self._is_negligible(label, difference))
            moves.append(Move(difference, allowed, rounding))
        largest = Move(max(differences.values(), default=0.0))
        return ranks.largest(max(moves, key=_severity, default=largest), _severity)

    def _is_negligible(self, label: str, difference: float) -> bool:
        """A key bias has no gradient in theory, and a fused attention leaves it more rounding than float32 maths."""
        moved = difference * self._sizes.get(label, math.inf)
        return moved <= closeness.NEGLIGIBLE_SHARE * statistics.median_low(self._sizes.values())

    @cached_property
    def _sizes(self) -> dict[str, float]:
        return {label: distances.root_mean_square(result) for label, result in self._expected.items()}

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


class Build(Protocol):
    """The function as it compiles in one code shape. `launches` counts by kernel key."""

    code_shape: str
    launches: Counter[str]

    def run(self, winners: TuningRecord | None, nudged: bool = False) -> Labelled:
        """All results of one call, from the same state each time: with these winners, or Inductor's defaults."""


Time = Callable[[Sequence[tuple[Build, TuningRecord | None]]], list[Timing]]


def compare(
    record: TuningRecord, rival: Build, builds: Sequence[Build], time: Time, on_host: bool = False
) -> tuple[TuningRecord, Build]:
    """The record with the fastest build's code shape and times, and that build. `rival` has Inductor's own kernels.

    Winners that have not passed the check of the whole function are dropped, whatever stopped it.
    """
    passed: list[Build] = []
    try:
        drift = Drift(lambda: rival.run(None), lambda: rival.run(None, nudged=True), on_host=on_host)
        for build in builds:
            move = drift.judge(build.run(record))
            passed += [build] if move.allowed else []
            if not move.allowed or move.rounding is not None:
                record = _noted(record, _describe(build, move))
        del drift  # its copies of the results
        default, *tuned = time([(rival, None), *((build, record) for build in passed)])
    except KeyboardInterrupt:
        return _untimed(replace(record, ended="interrupt"), rival, passed, "The tuning was interrupted")
    except torch.OutOfMemoryError:
        return _untimed(record, rival, passed, "The GPU ran out of memory")
    if (place := fastest(default, tuned, [build.code_shape for build in passed])) is None:
        words = "Together the winners did no better than the defaults, which stay"
        return replace(_with_defaults(record, rival), default=default, tuned=default, explanation=words), rival
    return replace(_of_build(record, passed[place]), default=default, tuned=tuned[place]), passed[place]


def fastest(default: Timing, tuned: Sequence[Timing], code_shapes: Sequence[str]) -> int | None:
    """The place of the build to keep, or None if all are slower than the default. Inductor's own shape wins a tie."""
    ranked = sorted(range(len(tuned)), key=lambda place: tuned[place].median_us)
    ties = [place for place in ranked if tuned[place].ties(tuned[ranked[0]])]
    best = min(ties, key=lambda place: code_shapes[place] != DEFAULT, default=None)
    if best is None or (tuned[best].median_us > default.median_us and not tuned[best].ties(default)):
        return None
    return best


def _untimed(record: TuningRecord, rival: Build, passed: list[Build], cause: str) -> tuple[TuningRecord, Build]:
    if checked := next((build for build in passed if build.code_shape == DEFAULT), None):
        note = f"{cause} before the whole function was timed, so the speed-up is that of its kernels."
        return _of_build(_noted(record, note), checked), checked
    note = f"{cause} before the winners were checked together, so Inductor's defaults stay. Tune again to finish."
    return _with_defaults(_noted(record, note), rival), rival


def _describe(build: Build, move: Move) -> str:
    note = f"With the winners of the {build.code_shape} code shape a result moved by {move.difference:.2g} of its size"
    if move.allowed:
        return f"{note}. They are allowed, because one rounding of the inputs moves it by {move.rounding:.2g}."
    return f"{note}, so they are not used."


def _noted(record: TuningRecord, note: str) -> TuningRecord:
    return replace(record, notes=(*record.notes, note))


def _with_defaults(record: TuningRecord, rival: Build) -> TuningRecord:
    kernels = tuple(
        replace(k, finalists=(k.baseline,) if k.baseline else (), winning_source="", winning_key="", explanation="")
        for k in record.kernels
    )
    return _of_build(replace(record, kernels=kernels), rival)


def _of_build(record: TuningRecord, build: Build) -> TuningRecord:
    counted = tuple(replace(kernel, launches=build.launches[kernel.key]) for kernel in record.kernels)
    words = "" if build.code_shape == DEFAULT else CODE_SHAPES[build.code_shape].explanation
    return replace(record, kernels=counted, code_shape=build.code_shape, explanation=words)
