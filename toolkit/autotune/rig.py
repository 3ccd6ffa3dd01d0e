"""What the timing process does: check candidates on a card, and time them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cloudpickle
import torch

from toolkit._seam.tuning import artifacts
from toolkit.autotune import accuracy, clock, memory
from toolkit.autotune.arena import Arena, Damaged
from toolkit.autotune.jobs import NOT_RUN, Buffer, Candidate, Job, Outcome
from toolkit.autotune.space import identity
from toolkit.records.timing import Timing
from toolkit.records.tuning import DEFAULT, Finalist

TRIAL_ROUNDS, FINAL_ROUNDS, FINAL_CHECKS = 7, 41, 2


class Hung(Exception):
    """A launch has not ended in time. Only the end of the process stops it."""


class _BadReference(Exception):
    """The user's function raised."""


class Spent(Exception):
    """The process cannot go on. `outcome` is its last answer."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@dataclass(frozen=True)
class Ready:
    """A candidate that is loaded on the card."""

    launch: Callable[..., object]
    accesses: artifacts.Accesses


class Rig:
    """One kernel's arena, with the reference that it has learnt. That is a candidate, or the user's function."""

    def __init__(self, job: Job, device: torch.device, timer: clock.GpuClock) -> None:
        self.arena, self.timer = Arena(job, device), timer
        # The handles go, or a stray write could reach the notebook's memory through them.
        self.arena.job = self.job = replace(job, buffers=tuple(Buffer(None) for _ in job.buffers))
        self._reference: Candidate | None = None
        self._learnt = Outcome()
        self._truth: accuracy.Truth | None = None
        self._errors: dict[str, accuracy.Errors] = {}
        self._ready: dict[tuple[str, str], Ready] = {}
        self._launch_us = 0.0

    def survey(self, reference: Candidate) -> Outcome:
        """Learn what is expected. With the user's function, `reference` only says which arguments are outputs."""
        if reference != self._reference:
            self._reference = None
            ready = self._load(reference)
            launch = ready.launch if self.job.reference is None else self._users_reference(ready)
            try:
                self._learnt = self.arena.learn(partial(self._run, launch), ready.accesses.reads, ready.accesses.writes)
            except _BadReference as error:
                return Outcome("crashed", f"reference= failed: {error}", NOT_RUN)
            self._reference = None if self._learnt.status else reference
        return self._learnt

    def check(self, reference: Candidate, candidate: Candidate) -> Outcome:
        """Whether a candidate agrees with the reference."""
        learnt = self.survey(reference)
        return replace(learnt, value=NOT_RUN) if learnt.status else self._check(candidate)

    def trial(self, reference: Candidate, candidate: Candidate, time_if_wrong: bool) -> Outcome:
        """Check a candidate, and time it. The value is its median."""
        if time_if_wrong and candidate == reference and (learnt := self.survey(reference)).status:
            return learnt
        verdict = self.check(reference, candidate)
        if verdict.status and not (time_if_wrong and verdict.status == "wrong" and verdict.value is None):
            return verdict
        rounds = TRIAL_ROUNDS if self._launch_us < 3000 else 3 if self._launch_us < 50_000 else 1
        return replace(verdict, value=self._time([candidate], rounds)[0].median_us)

    def final(self, reference: Candidate, candidates: Sequence[Candidate]) -> Outcome:
        """Check the finalists again, then time them in turns. The value holds a Finalist or an Outcome for each."""
        if (learnt := self.survey(reference)).status:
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

    def _check(self, candidate: Candidate) -> Outcome:
        slack = self.job.slack if candidate.approximate else 0.0
        if candidate.variant != DEFAULT and self._truth is None and not self._find_truth():
            return Outcome("inaccurate", "the card has no room for the float64 result that a rewrite is measured by")
        verdict = self.arena.judge(partial(self._run, self._load(candidate).launch), 8 * slack)
        if verdict.status or candidate.variant == DEFAULT or self._truth is None:
            return verdict
        if candidate.variant not in self._errors:
            self._errors[candidate.variant] = self._truth.errors()
        if objection := self._truth.objection(self._errors[candidate.variant], slack):
            del self._errors[candidate.variant]  # another config adds in another order, and may pass
            return Outcome("inaccurate", objection)
        return verdict

    def _error(self, candidate: Candidate) -> float | None:
        """The distance from float64 of the candidate that was checked last."""
        if self._truth is None:
            return None
        errors = self._truth.errors() if candidate.variant == DEFAULT else self._errors[candidate.variant]
        return max(errors.values(), default=0.0)

    def _find_truth(self) -> bool:
        try:
            if self.job.twin is not None:
                twin = self._load(self.job.twin).launch
                self._truth = accuracy.Truth(self.arena, lambda *args: self._run(twin, args))
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()
        return self._truth is not None

    def _load(self, candidate: Candidate) -> Ready:
        key = candidate.variant, identity(candidate.config)
        if key not in self._ready:
            if candidate.files:
                artifacts.import_files(*candidate.files)
            compiled = candidate.program.compile(candidate.config)
            launcher = candidate.program.launcher(candidate.config, compiled)
            launch = partial(launcher, stream=torch.cuda.current_stream().cuda_stream)
            self._ready[key] = Ready(launch, artifacts.accesses(compiled, len(self.job.views)))
        return self._ready[key]

    def _users_reference(self, ready: Ready) -> Callable[..., object]:
        function = cloudpickle.loads(self.job.reference)
        names = [view.name for view in self.job.views]

        def launch(*tensors: torch.Tensor) -> None:
            try:
                function(dict(zip(names, tensors, strict=True)), ready.accesses.writes)
            except Exception as error:
                raise _BadReference(f"{error!r:.200}") from None

        return launch

    def _run(self, launch: Callable[..., object], args: Sequence[Any] | None = None) -> None:
        """Launch once, and wait for it, but not for ever."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        launch(*(self.arena.args if args is None else args))
        end.record()
        deadline = time.monotonic() + self.job.timeout_s
        while not end.query():
            if time.monotonic() > deadline:
                raise Hung(f"still running after {self.job.timeout_s:g} s (timeout_s)")
            time.sleep(2e-5)
        self._launch_us = 1e3 * start.elapsed_time(end)

    def _time(self, candidates: Sequence[Candidate], rounds: int) -> list[Timing]:
        calls = [partial(self._load(candidate).launch, *self.arena.args) for candidate in candidates]
        return self.timer.time(calls, rounds, before=partial(self.arena.arm, self.arena.accumulated))


class Station:
    """The rigs of one card. `serve` answers each request with an Outcome, or raises Spent."""

    def __init__(self, index: int) -> None:
        artifacts.warm_up()
        torch.cuda.set_device(index)
        self.device = torch.device("cuda", index)
        self.timer = clock.GpuClock()
        self.rigs: dict[str, Rig] = {}
        self._borrowing = False

    def card(self) -> Outcome:
        return Outcome(value=torch.cuda.get_device_name(self.device))

    def import_inductor(self) -> Outcome:
        artifacts.import_inductor()
        return Outcome()

    def copy_rate(self) -> Outcome:
        return Outcome(value=self.timer.copy_bytes_per_us())

    def open(self, job: Job) -> Outcome:
        """Returns the keys of the rigs that are open now: the oldest make room for a new one."""
        size = sum(len(buffer.content) for buffer in job.buffers)
        # Two rigs must not work in the same lent memory, so one that borrows has the card to itself.
        alone = any(buffer.live is not None for buffer in job.buffers) or self._borrowing
        while self.rigs and (alone or memory.free_bytes(self.device) < 8 * size + memory.WORKER_BYTES):
            del self.rigs[next(iter(self.rigs))]
            torch.cuda.empty_cache()
        self.rigs[job.key] = Rig(job, self.device, self.timer)
        self._borrowing = any(buffer.live is not None for buffer in job.buffers)
        torch.cuda.synchronize()
        return Outcome(value=set(self.rigs))

    def close(self) -> Outcome:
        self.rigs.clear()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return Outcome()

    def serve(self, request: str, *args: Any) -> Outcome:
        try:
            if request in ("survey", "check", "trial", "final"):
                return getattr(self.rigs[args[0]], request)(*args[1:])
            return getattr(self, request)(*args)
        except Hung as error:
            raise Spent(Outcome("timeout", str(error))) from None
        except Damaged:
            raise Spent(Outcome("out-of-bounds", "stores far outside its arguments")) from None
        except Exception as error:
            reason = " ".join(str(error).split("\n")[0].split())[:300] or type(error).__name__
            short = (
                isinstance(error, (*artifacts.RESOURCE_ERRORS, torch.OutOfMemoryError))
                or "too many resources" in reason
            )
            outcome = Outcome("resources" if short else "crashed", reason)
            try:
                torch.cuda.synchronize()
            except Exception:  # the error is one that ends a CUDA context
                raise Spent(outcome) from None
            return outcome
