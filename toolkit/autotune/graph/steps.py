"""The search over a step's graph, on a GPU: it compiles, checks and times the whole steps that the search asks for."""

import gc
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from toolkit import memory, ranks
from toolkit.autotune.builds import FunctionBuild, FunctionBuilder
from toolkit.autotune.graph import options, subgraph_trials
from toolkit.autotune.graph.search import Changes, GraphSearch, Measured, StepFailure, is_faster
from toolkit.autotune.graph.subgraph_trials import first_line
from toolkit.autotune.graph.survey import Survey
from toolkit.autotune.select.final_comparison import Drift, Labelled
from toolkit.autotune.settings import Settings
from toolkit.compiler.plan import Plan
from toolkit.errors import ToolkitError
from toolkit.passes import ALTERNATIVES, BUILT_IN
from toolkit.passes.applying import planned
from toolkit.passes.definition import DEFINED
from toolkit.passes.memory_budget import budget_named
from toolkit.records.target import Target
from toolkit.records.tuning import ChangeTrial, StepTrial, TuningRecord

# From this many launches on, a function counts as a model: it is timed by the wall clock, and tuned in little memory.
MODEL_LAUNCHES = 20
_SUBGRAPH_SHARE = 0.2  # of the budget
_MOST_FIRST_CALLS = 3
_GRAPHS = "triton.cudagraphs"


def _moved(drift: Drift, results: Labelled) -> StepFailure | None:
    if (move := drift.judge(results)).allowed:
        return None
    return StepFailure("inaccurate", f"a result of the step moved by {move.difference:.2g} of its size")


class StepTuner:
    """`search` finds the graph whose kernels are to be tuned, and `finish` times the result beside the default."""

    def __init__(self, builder: FunctionBuilder, plan: Plan, settings: Settings, target: Target) -> None:
        self._builder, self._settings, self._target = builder, settings, target
        self._has_own_graphs = bool(plan.options.get(_GRAPHS))
        self._allows_graphs = self._has_own_graphs or settings.cuda_graphs
        self._plan = plan.then(Plan({_GRAPHS: True})) if self._allows_graphs else plan
        self._limit = math.inf if settings.memory_gb is None else settings.memory_gb * 1e9
        self._passes = {each.name: each for each in settings.passes}
        self._deadline = time.monotonic() + settings.graph_budget_s
        self._builds: dict[Changes, FunctionBuild] = {}
        self._peaks: dict[Changes, int] = {}
        self._compile_s = 0.0
        self.changes: tuple[ChangeTrial, ...] = ()
        self._trials: tuple[StepTrial, ...] = ()
        self._kept: Changes = ()
        self.best: Changes = ()
        self.was_interrupted = False
        # What the process holds apart from the step is no part of any peak here.
        self._other_bytes = max(0, builder.gpu.allocated_bytes() - builder.state.size - builder.state.copies_size)

    @property
    def is_model(self) -> bool:
        return any(build.launches.total() >= MODEL_LAUNCHES for build in self._builds.values())

    @property
    def room_bytes(self) -> int | None:
        """What this process and a timing worker may allocate together: a model's peak, with three tenths to spare."""
        if not (self.is_model and self._peaks):
            return None
        peak = self._peaks.get((), max(self._peaks.values()))
        return int(1.3 * peak + 0.9e9) + self._other_bytes

    @property
    def peak_bytes(self) -> int:
        """That of the best step so far."""
        return self._peaks[self.best]

    def search(self) -> FunctionBuild:
        default, survey = self._default()
        matched = any(each.outcome.matches for each in survey.candidates.values())
        self.changes = tuple(map(subgraph_trials.untried, survey.candidates.values()))
        if isinstance(default, FunctionBuild) and not (matched or self.is_model or self._settings.memory_gb):
            return default
        if isinstance(default, StepFailure) and default.status != "too large":
            raise ToolkitError(f"The function failed: {default.reason}.")
        first = None if isinstance(default, StepFailure) else self._timed((), None)
        search = GraphSearch(self, first, self.changes, self._limit, not self._allows_graphs)
        try:
            with memory.limited(self._builder.gpu.device, self.room_bytes), ranks.apart():
                budget_s = _SUBGRAPH_SHARE * self._settings.graph_budget_s
                rows = subgraph_trials.try_passes(
                    survey, self._builder.gpu, self._plan.options, self._settings.slack, budget_s
                )
            del survey
            search.rows = {row.name: row for row in ranks.agreed(rows)}
            search.run(self._promising)
        except KeyboardInterrupt:
            if search.best is None or search.best.trial.peak_bytes > self._limit:
                raise
            self.was_interrupted = True
        assert search.best is not None
        self.best, self._kept, self.changes = search.best.trial.changes, search.kept, search.review()
        self._trials = tuple(step.trial for step in search.measured)
        self._builds = {changes: self._builds[changes] for changes in self._builds.keys() & {(), self.best}}
        vars(self).pop("_drift", None)
        return self._builds[self.best]

    def _default(self) -> tuple[FunctionBuild | StepFailure, Survey]:
        """The graphs that the function settles on, which are those that a job spends its time in."""
        for _ in range(_MOST_FIRST_CALLS):
            build = partial(self._build, (), survey := Survey(self._settings.passes))
            default = self._guarded(build) if self._settings.memory_gb else build()
            if isinstance(default, StepFailure) or not default.compiles_again():
                return default, survey
        default.notes.append("The function is compiled again at each call, so later calls may not run what was tuned.")
        return default, survey

    def has_time(self) -> bool:
        return ranks.largest(time.monotonic() + self._compile_s - self._deadline) < 0

    def measure(self, changes: Changes, rival: Changes | None) -> Measured | StepFailure:
        def work() -> Measured | StepFailure:
            build = self._build(changes)
            if failed := [
                each.problems[0]
                for each in build.compiled.pass_report.outcomes
                if each.problems and each.name in changes
            ]:
                return StepFailure("failed", failed[0])
            if len(self._builds) > 1 and (failure := _moved(self._drift, build.run(None))):
                return failure
            return self._timed(changes, rival)

        began = time.monotonic()
        step = self._guarded(work)
        self._compile_s = time.monotonic() - began
        if isinstance(step, StepFailure):
            self._builds.pop(changes, None)
        return step

    def _guarded(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except torch.OutOfMemoryError:
            failure = StepFailure("too large", "the GPU ran out of memory")
        except Exception as error:
            is_full = "out of memory" in str(error)  # Dynamo wraps what is raised while it compiles
            failure = StepFailure("too large" if is_full else "failed", first_line(error))
        gc.collect()
        torch.cuda.empty_cache()
        return failure

    def _build(self, changes: Changes, *observers: Survey) -> FunctionBuild:
        passes = planned([self._passes.get(name, name) for name in changes if name not in options.SETTINGS])
        plan = self._plan.then(Plan(options.options_of(changes), passes=passes))
        self._builds[changes] = build = self._builder.build(
            plan, observers=[each for each in observers if each.candidates]
        )
        self._compile_s = build.compile_s
        return build

    @cached_property
    def _drift(self) -> Drift:
        """Against the first step that ran."""
        return self._drift_from(next(iter(self._builds.values())), None)

    def _drift_from(self, build: FunctionBuild, winners: TuningRecord | None) -> Drift:
        """Under another graph, or under CUDA graphs, random ops may draw other numbers."""
        run = partial(build.run, winners)
        return Drift(run, partial(run, nudged=True), partial(run, reseeded=True), on_host=self.is_model)

    def _timed(self, changes: Changes, rival: Changes | None) -> Measured:
        builder, build = self._builder, self._builds[changes]
        self._peaks[changes] = builder.peak_bytes(build.caller(None))
        both = [changes] if rival is None else [changes, rival]
        calls = [self._builds[each].caller(None) for each in both]
        timings = zip(both, builder.wall_time(calls), builder.gpu_time(calls), strict=True)
        trial, *others = (StepTrial(each, wall, gpu, self._peaks[each]) for each, wall, gpu in timings)
        activation_bytes = build.activation_bytes() if self._settings.memory_gb and builder.call.backward else 0
        matches = {each.name: each.matches for each in build.compiled.pass_report.outcomes}
        return Measured(trial, others[0] if others else None, matches, activation_bytes)

    def _promising(self, step: StepTrial) -> list[str]:
        if not (self._settings.searches_options and self.is_model):
            return []
        launches = [(kernel.category, time_us) for kernel, time_us in self._builds[step.changes].launch_times()]
        step_us = (step.gpu or step.step).median_us
        return ranks.agreed(options.promising(launches, self._target, step_us, self._plan.options))

    def with_changes(self, record: TuningRecord) -> TuningRecord:
        """The record with the passes and settings that were tried, and those that are kept."""
        own = {
            name: each
            for name, each in self._passes.items()
            if name not in BUILT_IN | ALTERNATIVES and not budget_named(name)
        }
        DEFINED.update(own)
        return replace(
            record,
            options=record.options | options.options_of(self._kept),
            passes=tuple(name for name in self._kept if name not in options.SETTINGS),
            changes=tuple(
                replace(row, digest=own[row.name].code_digest) if row.name in own else row for row in self.changes
            ),
            steps=self._trials,
            memory_gb=self._settings.memory_gb,
        )

    def finish(self, record: TuningRecord, winner: FunctionBuild) -> TuningRecord:
        """The final comparison, by the wall clock. A few kernels with no other change keep their time on the GPU."""
        if not (self.is_model or self._kept or self._allows_graphs or self._settings.memory_gb):
            return record
        # So far, `default` is the time of the winning graph with Inductor's own kernels.
        untimed = replace(record, default=None, tuned=None) if self._kept else record
        if record.ended == "interrupt":
            return untimed
        try:
            return self._compared(record, winner)
        except KeyboardInterrupt:
            return replace(untimed, ended="interrupt")
        except torch.OutOfMemoryError:
            return replace(
                untimed, notes=(*record.notes, "The GPU ran out of memory before the step's wall time was taken.")
            )

    def _compared(self, record: TuningRecord, winner: FunctionBuild) -> TuningRecord:
        builder, default = self._builder, self._builds.get(())
        calls = [winner.caller(record), *([default.caller(None)] if default else [])]
        peak, (tuned, *rival) = builder.peak_bytes(calls[0]), builder.wall_time(calls)
        default_peak = builder.peak_bytes(calls[1]) if default else None
        on_gpu = record.tuned
        record = replace(
            record,
            clock="wall",
            tuned=tuned,
            default=rival[0] if rival else None,
            peak_bytes=peak,
            default_peak_bytes=default_peak,
        )
        if peak > self._limit:
            note = f"With its tuned kernels the step peaks at {peak / 1e9:.3g} GB, which is over memory_gb."
            record = replace(record, notes=(*record.notes, note))
        if self._allows_graphs:
            return self._with_cuda_graphs(record, winner, default)
        if not (on_gpu and is_faster(on_gpu, tuned)):
            return record
        # Steps that follow one another are also slower because the GPU lowers its clock, so the host must be to blame.
        waits_us = min(tuned.median_us, builder.host_us(calls[0])) - on_gpu.median_us
        reason = "the gain is the time that the GPU waits for the host, and cuda_graphs=True may win it back"
        row = ChangeTrial(options.CUDA_GRAPHS, "setting", "not allowed", gain_us=waits_us, reason=reason)
        return replace(record, changes=(*record.changes, row)) if waits_us > 0.02 * tuned.median_us else record

    def _with_cuda_graphs(
        self, record: TuningRecord, winner: FunctionBuild, default: FunctionBuild | None
    ) -> TuningRecord:
        """A function whose own mode has CUDA graphs keeps them, and its default is timed with them too."""
        assert record.tuned is not None
        builder, recordings, row = self._builder, ({}, {}), ChangeTrial(options.CUDA_GRAPHS, "setting", "no gain")  # type: ignore[var-annotated]
        calls = [winner.caller(record, recordings[0])]
        calls += [default.caller(None, recordings[1])] if default and self._has_own_graphs else []

        def work() -> Any:
            drift = self._drift_from(winner, record)
            torch.cuda.empty_cache()  # the graphs have a pool of their own
            peak = builder.peak_bytes(calls[0], times=2)
            timings = builder.wall_time(calls)
            return _moved(drift, winner.results_of(calls[0])) or (peak, timings)

        try:
            found = self._guarded(work)
        finally:
            for each in recordings:
                each.clear()
            gc.collect()
            torch.cuda.empty_cache()
        if isinstance(found, StepFailure):
            status, reason = found
            if self._has_own_graphs:
                return replace(record, notes=(*record.notes, f"The step was timed without its CUDA graphs: {reason}."))
            return replace(record, changes=(*record.changes, replace(row, status=status, reason=reason)))
        peak, (graphed, *rival) = found
        if self._has_own_graphs:
            return replace(record, tuned=graphed, default=rival[0] if rival else None, peak_bytes=peak)
        row = replace(
            row, gain_us=record.tuned.median_us - graphed.median_us, step_us=graphed.median_us, peak_bytes=peak
        )
        if peak > self._limit:
            return replace(record, changes=(*record.changes, replace(row, status="too large")))
        # A step that waits for the host varies so much that even a large gain would count as a tie.
        if graphed.median_us < record.tuned.median_us:
            row = replace(row, status="faster")
        elif graphed.ties(record.tuned) and builder.host_us(winner.caller(record)) > 0.7 * graphed.median_us:
            row = replace(row, reason="it ties, and is kept because the host only just keeps up without it")
        else:
            return replace(record, changes=(*record.changes, row))
        changes = (replace(row, kept=True), *record.changes)
        return replace(
            record, options=record.options | {_GRAPHS: True}, changes=changes, tuned=graphed, peak_bytes=peak
        )
