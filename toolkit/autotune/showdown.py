"""The last word on a function: its winners together, checked and timed beside the default compilation."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from toolkit._seam.tuning.code_shapes import CODE_SHAPES
from toolkit.autotune import clock, memory
from toolkit.autotune.capture import Build
from toolkit.autotune.drift import Drift, Move
from toolkit.autotune.pinning import Pinner
from toolkit.records.timing import Timing
from toolkit.records.tuning import DEFAULT, TuningRecord


def decide(
    record: TuningRecord, rival: Build, builds: list[Build], state: memory.SavedState
) -> tuple[TuningRecord, Build]:
    """The record with the fastest build's code shape and times. It falls back to `rival` if that is faster."""
    try:
        return _decide(record, rival, builds, state)
    except KeyboardInterrupt:
        return _choose(replace(record, ended="interrupt"), rival), rival
    except torch.OutOfMemoryError:
        note = "The card had no room to time the whole function, so the speed-up is that of its kernels."
        return _choose(replace(record, notes=(*record.notes, note)), rival), rival


def _decide(
    record: TuningRecord, rival: Build, builds: list[Build], state: memory.SavedState
) -> tuple[TuningRecord, Build]:
    device = torch.device("cuda", torch.cuda.current_device())

    def run(call: Callable[[], list[torch.Tensor]], nudged: bool = False) -> list[torch.Tensor]:
        state.restore()
        if nudged:
            state.nudge(device)
        with torch.random.fork_rng([device]):
            return call()

    default = _runner(rival, None)
    drift = Drift(partial(run, default), partial(run, default, nudged=True))
    entrants = []
    for build in builds:
        move = drift.judge(run(_runner(build, record)))
        if move.allowed:
            entrants.append(build)
        if not move.allowed or move.rounding is not None:
            record = replace(record, notes=(*record.notes, _note(build, move)))
    del drift
    run(default)  # what differs from the saved state must be what the function changes, and no nudge
    before, *after = _time([default, *(_runner(build, record) for build in entrants)], state)
    ranked = sorted(zip(after, entrants, strict=True), key=lambda entry: entry[0].median_us)
    ties = [entry for entry in ranked if entry[0].ties(ranked[0][0])]
    if ties:
        timing, build = min(ties, key=lambda entry: entry[1].code_shape != DEFAULT)
        if timing.median_us <= before.median_us or timing.ties(before):
            return replace(_choose(record, build), default=before, tuned=timing), build
    kernels = tuple(
        replace(k, finalists=(k.baseline,) if k.baseline else (), winning_source="", winning_key="", explanation="")
        for k in record.kernels
    )
    words = "Together the winners did no better than the defaults, which stay"
    return replace(_choose(record, rival, kernels), default=before, tuned=before, explanation=words), rival


def _note(build: Build, move: Move) -> str:
    note = f"With the winners of the {build.code_shape} code shape a result moved by {move.difference:.2g} of its size"
    if move.allowed:
        return f"{note}. They are allowed, because one rounding of the inputs moves it by {move.rounding:.2g}."
    return f"{note}, so they are not used."


def _choose(record: TuningRecord, build: Build, kernels: tuple | None = None) -> TuningRecord:
    counted = tuple(replace(kernel, launches=build.launches[kernel.key]) for kernel in kernels or record.kernels)
    words = "" if build.code_shape == DEFAULT else CODE_SHAPES[build.code_shape].explanation
    return replace(record, kernels=counted, code_shape=build.code_shape, explanation=words)


def _runner(build: Build, record: TuningRecord | None) -> Callable[[], list[torch.Tensor]]:
    """Calls the build with its winners, or with Inductor's defaults. Both can share one build, in turns."""
    if record is not None:
        Pinner(record).pin(build.slots, quiet=True)
    launchers = {slot: slot.default if record is None else slot.run for slot in build.slots}

    def call() -> list[torch.Tensor]:
        for slot, launcher in launchers.items():
            slot.run = launcher
        try:
            return build.call(build.compiled)
        finally:
            launchers.update({slot: slot.run for slot in launchers})  # a winner takes its slot at its first launch

    return call


def _time(calls: list[Callable[[], object]], state: memory.SavedState) -> list[Timing]:
    """What the function changes is put back before every call, or a position counter would run out of its cache."""
    restore = partial(state.restore, state.changed())
    host_us, total_us = zip(*(clock.probe_us(call, before=restore) for call in calls), strict=True)
    return clock.GpuClock().time(calls, clock.rounds_within(5e5, sum(total_us), 41), max(host_us), restore)
