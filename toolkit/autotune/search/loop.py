"""The search: compilation and timing overlap, and the budget goes to the kernels that take the time."""

import contextlib
import math
import time
import warnings
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import Any, Literal

from toolkit.autotune.executors import Workers
from toolkit.autotune.jobs import NOT_RUN, Launchable, Outcome
from toolkit.autotune.measure.compiling import COMPILER_CRASHED
from toolkit.autotune.measure.timers import Timer
from toolkit.autotune.search.store import Store
from toolkit.autotune.settings import Settings
from toolkit.autotune.space import constrain, identity
from toolkit.autotune.strategies import Sampler
from toolkit.autotune.tasks.task import Pruned, Task, VariantSearch
from toolkit.digests import digest
from toolkit.errors import ToolkitError
from toolkit.records.machine import Platform
from toolkit.records.target import Target
from toolkit.records.tuning import DEFAULT, Trial

# On recorded landscapes the model-guided search is within 0.1% of the best by then. A space of twice that or less
# is tried in full if the user wrote it.
MODEL_TRIALS, FEWEST_TRIALS = 72, 16
_USUAL_SET_UP_S = 0.5

Ending = Literal["finished", "budget", "interrupt"]


def _would_repeat(trial: Trial) -> bool:
    """Whether a stored trial is worth keeping. A failure that the time limit or a busy machine caused is not."""
    accidents = (COMPILER_CRASHED, "out of memory", "has no room")
    return trial.status not in ("timeout", "crashed") and not any(words in trial.reason for words in accidents)


@dataclass(eq=False)
class _PendingTrial:
    """One config on its way: `trial` gathers what is known of it. One outside the variant's space has no `index`."""

    task: Task
    variant: VariantSearch
    index: int | None
    candidate: Launchable
    trial: Trial


class Search:
    """Runs the trials of some tasks. All state belongs to the calling thread.

    `total_us` is the weight of all of a function's tasks, of which these may be a part.
    """

    def __init__(
        self,
        tasks: list[Task],
        workers: Workers,
        settings: Settings,
        store: Store,
        gpu: Target,
        platform: Platform,
        total_us: float,
    ) -> None:
        self.tasks, self.workers, self.settings, self.store = tasks, workers, settings, store
        self.gpu, self.platform = gpu, platform
        self.elapsed_s = 0.0
        self._timers = list(workers.timers)
        self._compiling: dict[Future[Outcome], _PendingTrial] = {}
        self._timing: dict[Future[Outcome], tuple[_PendingTrial, Timer]] = {}
        self._waiting: list[_PendingTrial] = []
        self._clock_start: float | None = None
        self._last_result = time.monotonic()
        self._set_up: set[tuple[Task, bool]] = set()
        self._bar: Any = None
        self._plans: dict[VariantSearch, str] = {}
        own_space = settings.space is not None or settings.grid is not None
        self._stops_early = settings.strategy == "model" and not (settings.trials or own_space)
        for task in tasks:
            self._resume(task, task.weight_us / total_us)

    def run(self) -> Ending:
        """Until no strategy wants more, the budget is spent, or the user interrupts."""
        began = time.monotonic()
        self._bar = self._progress_bar()
        try:
            while True:
                in_time = self._left_s() > 0
                if in_time:
                    self._start_compiles()
                    self._start_timings()
                elif not self._timing:
                    return "budget"
                if not self._timing and (not self._compiling or self._only_stragglers()):
                    return "finished"
                running = [*self._timing, *(self._compiling if in_time else ())]
                for future in wait(running, 0.2, FIRST_COMPLETED).done:
                    self._compiled(future) if future in self._compiling else self._timed(future)
        except KeyboardInterrupt:
            return "interrupt"
        finally:
            self.elapsed_s = time.monotonic() - began
            self._bar.close()

    @property
    def spent_s(self) -> float:
        """Of the budget."""
        return 0.0 if self._clock_start is None else time.monotonic() - self._clock_start

    def record(self, task: Task, trial: Trial) -> None:
        task.put(trial)
        variant = task.variant(trial.variant)
        self.store.add(self._search_key(task, variant), self._plans[variant], replace(trial, from_store=False))

    def _left_s(self) -> float:
        """The budget runs from the first result, so that starting the workers does not eat it."""
        return math.inf if self._clock_start is None else self._clock_start + self.settings.budget_s - time.monotonic()

    def _only_stragglers(self) -> bool:
        """The last few compilations of a search that samples its space are the slow ones, and most cores would idle."""
        variants = [variant for task in self.tasks if not task.abandoned for variant in task.variants]
        return (
            self._stops_early
            and len(self._compiling) <= self.workers.slots // 4
            and all(variant.stalled for variant in variants)
            and all(map(self._is_dispensable, self._compiling.values()))
        )

    @staticmethod
    def _is_dispensable(step: _PendingTrial) -> bool:
        variant = step.variant
        if step.index is not None:
            return step.index >= variant.space.required and len(variant.sampler.times_us) >= FEWEST_TRIALS
        leader = step.task.leader
        return not (
            leader and leader.variant == variant.name and step.trial.config in variant.space.beyond(leader.config)
        )

    def _search_key(self, task: Task, variant: VariantSearch) -> str:
        slack = self.settings.slack if variant.name != DEFAULT else 0
        return digest(task.about.key, variant.key, task.conditions, slack, self.platform, self.gpu, task.job is None)

    def _limit(self, variant: VariantSearch, share: float) -> int:
        if self.settings.trials or self.settings.strategy not in ("model", "optuna"):
            return self.settings.trials or len(variant.space)
        if self.settings.space is not None or self.settings.grid is not None:
            return len(variant.space) if len(variant.space) <= 2 * MODEL_TRIALS else 2 * MODEL_TRIALS
        return max(FEWEST_TRIALS, round(MODEL_TRIALS * min(1, math.sqrt(5 * share))))

    def _resume(self, task: Task, share: float) -> None:
        for variant in task.variants:
            limit = self._limit(variant, share)
            stored = [entry for entry in self.store.trials(self._search_key(task, variant)) if _would_repeat(entry[1])]
            self._plans[variant] = plan = digest(
                variant.space.axes, len(variant.space), self.settings.strategy, self.settings.seed
            )
            places = variant.space.places
            for its_plan, trial in stored if self._stops_early else ():
                if trial.variant == variant.name and its_plan == plan and identity(trial.config) not in places:
                    task.put(trial)
            known = [(p, t) for p, t in stored if t.variant == variant.name and identity(t.config) in places]
            # Trials of another space or strategy inform this one, but leave it a third of its limit for what is new.
            limit += max(0, sum(p != plan for p, _ in known) - 2 * limit // 3)
            variant.sampler = Sampler(variant.space, self.settings.factory, self.settings.seed, limit)
            for _, trial in known:
                task.put(trial)
                variant.sampler.tell(places[identity(trial.config)], trial.median_us)
        if task.job and task.reference is None and (passed := task.with_status("ok")):
            task.reference = task.candidate(passed[0])

    def _start_compiles(self) -> None:
        slots = self.workers.slots
        # A strategy that learns from the times must not run far ahead of them.
        ahead = slots * (16 if self.settings.strategy in ("exhaustive", "random") else 2)
        while (free := min(slots - len(self._compiling), ahead - len(self._waiting))) > 0:
            variants = [
                (task, variant)
                for task in self.tasks
                for variant in task.variants
                if not (task.abandoned or variant.stalled)
            ]
            if not variants:
                return
            task, variant = max(variants, key=self._urgency)
            hopeless = task.is_hopeless(variant) and self.settings.strategy != "exhaustive"
            settled = self._stops_early and variant.is_settled
            indices = [] if hopeless or settled else variant.sampler.take(free if len(variants) == 1 else 1)
            variant.stalled = not indices
            for index in indices:
                task.started += 1
                self._start_compile(task, variant, index)

    @staticmethod
    def _urgency(entry: tuple[Task, VariantSearch]) -> tuple[float, int]:
        task, variant = entry
        return task.weight_us / (task.started + 1), -len(variant.sampler.times_us) - len(variant.sampler.pending)

    def _start_compile(self, task: Task, variant: VariantSearch, index: int) -> None:
        trial = Trial(variant.space.configs[index], "compiled", variant.name)
        try:
            step = _PendingTrial(task, variant, index, variant.candidate(trial.config), trial)
        except Pruned as pruned:
            task.put(replace(trial, status="pruned", reason=str(pruned)))
            variant.sampler.tell(index, None)
            return
        self._compiling[self.workers.compile(step.candidate)] = step

    def _look_beyond(self, task: Task) -> None:
        """A space leaves out what is slow to compile and seldom wins. Where the leader lies at its edge, step over."""
        if (leader := task.leader) is None:
            return
        variant = task.variant(leader.variant)
        if len(variant.sampler.times_us) < min(FEWEST_TRIALS, len(variant.space) // 2):
            return
        for config in constrain(variant.space.beyond(leader.config), self.settings.constraints):
            if len(self._compiling) >= self.workers.slots:
                return  # the next trial that ends looks again
            if (key := (variant.name, identity(config))) not in task.trials and key not in task.tried_beyond:
                task.tried_beyond.add(key)
                with contextlib.suppress(Pruned):
                    step = _PendingTrial(
                        task, variant, None, variant.candidate(config), Trial(config, "compiled", variant.name)
                    )
                    self._compiling[self.workers.compile(step.candidate)] = step

    def _compiled(self, future: "Future[Outcome]") -> None:
        step, outcome = self._compiling.pop(future), future.result()
        if outcome.status:
            return self._end(step, outcome)
        used = outcome.value.resources
        fit = self.gpu.occupancy(used.registers, used.shared_bytes, used.warps)
        step.trial = replace(
            step.trial,
            registers=used.registers,
            spills=used.spills,
            shared_bytes=used.shared_bytes,
            occupancy=fit.fraction,
            load_bytes=used.load_bytes,
        )
        if not fit.blocks:
            return self._end(step, Outcome("resources", f"one block needs more {fit.limited_by} than the GPU has"))
        if step.task.job is None:
            return self._end(step, Outcome("compiled"))
        step.candidate = replace(step.candidate, files=outcome.value.files)
        step.task.built[step.variant.name, identity(step.trial.config)] = step.candidate
        self._waiting.append(step)

    def _start_timings(self) -> None:
        self._waiting = [step for step in self._waiting if not step.task.abandoned]
        load = Counter(timer for _, timer in self._timing.values())
        for timer in sorted(self._timers * 2, key=lambda timer: load[timer]):
            # Until a kernel has a reference, its configs go one at a time, and the first that runs becomes it.
            busy = {step.task for step, _ in self._timing.values() if step.task.reference is None}
            ready = [step for step in self._waiting if step.task not in busy]
            if load[timer] >= 2 or not ready:
                continue
            step = next((step for step in ready if step.task.about.key in timer.open_jobs), ready[0])
            task = step.task
            assert task.job is not None
            self._waiting.remove(step)
            self._last_result = self._last_result if self._timing else time.monotonic()
            load[timer] += 1
            future = timer.submit("trial", task.job, task.reference or step.candidate, step.candidate, not task.trusted)
            self._timing[future] = step, timer

    def _timed(self, future: "Future[Outcome]") -> None:
        step, timer = self._timing.pop(future)
        task = step.task
        self._allow_for_set_up(step)
        try:
            outcome = future.result()
        except ToolkitError:
            if timer is self.workers.timers[0]:
                raise
            self._timers = [other for other in self._timers if other is not timer]  # the other GPUs go on
            return self._waiting.append(step)
        if outcome.value == NOT_RUN:
            if not task.abandoned:
                task.notes.append(f"{task.about.name} was not tuned: {outcome.reason}.")
            task.abandoned = True
            return
        if outcome.status is None and task.reference is None:
            task.reference = step.candidate
        if outcome.status == "wrong" and outcome.value is not None:
            outcome = replace(outcome, status="disputed")
        self._end(step, replace(outcome, status=outcome.status or "ok"))

    def _allow_for_set_up(self, step: _PendingTrial) -> None:
        """A kernel's first trial brings its arguments, and its first rewrite a float64 result: slow, for logits."""
        took_s, self._last_result = time.monotonic() - self._last_result, time.monotonic()
        if (first := (step.task, step.variant.name == DEFAULT)) not in self._set_up:
            self._set_up.add(first)
            if self._clock_start is not None:
                self._clock_start += max(took_s - _USUAL_SET_UP_S, 0.0)

    def _end(self, step: _PendingTrial, outcome: Outcome) -> None:
        assert outcome.status is not None
        trial = replace(step.trial, status=outcome.status, reason=outcome.reason, median_us=outcome.value)
        self.record(step.task, trial)
        if step.index is not None:
            step.variant.sampler.tell(step.index, trial.median_us)
            step.variant.stalled = False
            self._bar.update()
        if self._stops_early and self._left_s() > 0:
            self._look_beyond(step.task)
        if self._clock_start is None and (trial.status in ("ok", "compiled") or len(step.task.trials) > FEWEST_TRIALS):
            self._clock_start = time.monotonic()

    def _progress_bar(self) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # tqdm's advice to install ipywidgets
            from tqdm.auto import tqdm
        samplers = [variant.sampler for task in self.tasks for variant in task.variants]
        total = sum(max(min(one.limit, len(one.space)) - len(one.times_us), 0) for one in samplers)
        return tqdm(
            total=total, desc="tuning", unit="config", leave=False, disable=None if self.settings.progress else True
        )
