"""Checking and timing the configs of one kernel, inside a timing worker."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import torch

from toolkit import clock
from toolkit._seam.triton import cache
from toolkit.autotune.jobs import NOT_RUN, Buffer, Job, Launchable, Outcome
from toolkit.autotune.measure.buffers import GuardedBuffers
from toolkit.autotune.measure.float64 import Float64Reference, RelativeErrors
from toolkit.autotune.measure.gpu import Gpu
from toolkit.autotune.space import identity
from toolkit.kernels.triton_ir import pointer_uses
from toolkit.records.timing import Timing
from toolkit.records.tuning import DEFAULT, Finalist

TRIAL_ROUNDS, FINAL_ROUNDS, FINAL_CHECKS = 7, 41, 2


class _BadReference(Exception):
    """The user's function raised."""


class TrialRunner:
    """One kernel's arguments, and the results expected of them. Those come from a candidate or the user's function."""

    def __init__(self, job: Job, gpu: Gpu) -> None:
        self.buffers, self.gpu = GuardedBuffers(job, gpu.device), gpu
        # The handles go, or a stray write could reach the notebook's memory through them.
        self.buffers.job = self.job = replace(job, buffers=tuple(Buffer(None) for _ in job.buffers))
        self._reference: Launchable | None = None
        self._learnt = Outcome()
        self._float64: Float64Reference | None = None
        self._errors: dict[str, RelativeErrors] = {}
        self._loaded: dict[tuple[str, str], Callable[..., object]] = {}
        self._launch_us = 0.0

    def learn(self, reference: Launchable) -> Outcome:
        """Learn what is expected. With the user's function, `reference` only says which arguments are outputs."""
        if reference != self._reference:
            self._reference = None
            launch = self._load(reference)
            uses = pointer_uses(reference.program.compile(reference.config).asm["ttir"], len(self.job.views))
            if self.job.reference is not None:
                launch = self._users_reference(uses.writes)
            try:
                self._learnt = self.buffers.learn(partial(self._run, launch), uses.reads, uses.writes)
            except _BadReference as error:
                return Outcome("crashed", f"reference= failed: {error}", NOT_RUN)
            self._reference = None if self._learnt.status else reference
        return self._learnt

    def check(self, reference: Launchable, candidate: Launchable) -> Outcome:
        """Whether a candidate agrees with the reference."""
        learnt = self.learn(reference)
        return replace(learnt, value=NOT_RUN) if learnt.status else self._check(candidate)

    def trial(self, reference: Launchable, candidate: Launchable, time_if_wrong: bool) -> Outcome:
        """Check a candidate, and time it. The value is its median."""
        if time_if_wrong and candidate == reference and (learnt := self.learn(reference)).status:
            return learnt
        verdict = self.check(reference, candidate)
        if verdict.status and not (time_if_wrong and verdict.status == "wrong" and verdict.value is None):
            return verdict
        rounds = TRIAL_ROUNDS if self._launch_us < 3000 else 3 if self._launch_us < 50_000 else 1
        return replace(verdict, value=self._time([candidate], rounds)[0].median_us)

    def final(self, reference: Launchable, candidates: Sequence[Launchable]) -> Outcome:
        """Check the finalists again, then time them in turns. The value holds a Finalist or an Outcome for each."""
        if (learnt := self.learn(reference)).status:
            return learnt
        results: list[Any] = []
        round_us = 0.0
        for candidate in candidates:
            self._errors.pop(candidate.variant, None)
            faults = [fault for _ in range(FINAL_CHECKS) if (fault := self._check(candidate)).status]
            results.append(faults[0] if faults else self._error(candidate))
            round_us += self._launch_us + 200
        passed = [place for place, result in enumerate(results) if not isinstance(result, Outcome)]
        timings = self._time([candidates[place] for place in passed], clock.rounds_within(2e5, round_us, FINAL_ROUNDS))
        for place, timing in zip(passed, timings, strict=True):
            results[place] = Finalist(candidates[place].config, candidates[place].variant, timing, results[place])
        return Outcome(value=results)

    def _check(self, candidate: Launchable) -> Outcome:
        slack = self.job.slack if candidate.approximate else 0.0
        if candidate.variant != DEFAULT and self._float64 is None and not self._run_in_float64():
            return Outcome("inaccurate", "the GPU has no room for the float64 result that a rewrite is measured by")
        verdict = self.buffers.judge(partial(self._run, self._load(candidate)), 8 * slack)
        if verdict.status or candidate.variant == DEFAULT or self._float64 is None:
            return verdict
        if candidate.variant not in self._errors:
            self._errors[candidate.variant] = self._float64.errors()
        if objection := self._float64.objection(self._errors[candidate.variant], slack):
            del self._errors[candidate.variant]  # another config adds in another order, and may pass
            return Outcome("inaccurate", objection)
        return verdict

    def _error(self, candidate: Launchable) -> float | None:
        """The distance from float64 of the candidate that was checked last."""
        if self._float64 is None:
            return None
        errors = self._float64.errors() if candidate.variant == DEFAULT else self._errors[candidate.variant]
        return max(errors.values(), default=0.0)

    def _run_in_float64(self) -> bool:
        try:
            if self.job.twin is not None:
                twin = self._load(self.job.twin)
                self._float64 = Float64Reference(self.buffers, lambda *args: self._run(twin, args))
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()
        return self._float64 is not None

    def _load(self, candidate: Launchable) -> Callable[..., object]:
        key = candidate.variant, identity(candidate.config)
        if key not in self._loaded:
            if candidate.files:
                cache.import_files(*candidate.files)
            self._loaded[key] = self.gpu.load(candidate)
        return self._loaded[key]

    def _users_reference(self, writes: Collection[int]) -> Callable[..., object]:
        function = cloudpickle.loads(self.job.reference)
        names = [view.name for view in self.job.views]

        def launch(*tensors: torch.Tensor) -> None:
            try:
                function(dict(zip(names, tensors, strict=True)), writes)
            except Exception as error:
                raise _BadReference(f"{error!r:.200}") from None

        return launch

    def _run(self, launch: Callable[..., object], args: Sequence[Any] | None = None) -> None:
        self._launch_us = self.gpu.run(
            partial(launch, *(self.buffers.args if args is None else args)), self.job.timeout_s
        )

    def _time(self, candidates: Sequence[Launchable], rounds: int) -> list[Timing]:
        calls = [partial(self._load(candidate), *self.buffers.args) for candidate in candidates]
        before = partial(self.buffers.reset, self.buffers.reset_between_timings)
        return self.gpu.time_launches(calls, rounds, before=before)
