"""What each pass gains, from its subgraphs alone: those compile in a second or two, and a whole step in a minute."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch

from toolkit._seam.inductor import trials
from toolkit.autotune.graph import accuracy
from toolkit.autotune.graph.accuracy import Form, SubgraphErrors
from toolkit.autotune.graph.survey import PassMatches, Survey
from toolkit.autotune.measure.gpu import Gpu
from toolkit.passes.subgraphs import ReplacedSubgraph
from toolkit.records.tuning import ChangeTrial

_TIMING_US = 3e4


@dataclass
class _Trial:
    """`forms` are the compiled subgraph before and after the pass. The pairs of figures are in that order too."""

    subgraph: ReplacedSubgraph
    forms: Sequence[Form] | None = None
    times_us: Sequence[float] = ()
    peaks: Sequence[int] = ()
    accuracy: SubgraphErrors | None = None
    problem: str = ""


def untried(candidate: PassMatches) -> ChangeTrial:
    outcome = candidate.outcome
    status: Any = "failed" if outcome.problems else "not tried" if outcome.matches else "no match"
    return ChangeTrial(outcome.name, "pass", status, outcome.matches, outcome.places, reason=" ".join(outcome.problems))


def try_passes(
    survey: Survey, gpu: Gpu, options: Mapping[str, Any], slack: float, budget_s: float
) -> list[ChangeTrial]:
    """Every subgraph is checked. Each pass's largest is timed, and then the largest of the rest, for `budget_s`."""
    found = {
        name: sorted(map(_Trial, each.subgraphs.values()), key=_size, reverse=True)
        for name, each in survey.candidates.items()
        if not each.outcome.problems
    }
    first = [each[0] for each in found.values() if each]
    rest = sorted((trial for each in found.values() for trial in each[1:]), key=_size, reverse=True)
    deadline, originals = time.monotonic() + budget_s, dict[object, Form]()
    with trials.side_by_side():
        for place, trial in enumerate(first + rest):
            if place < len(first) or time.monotonic() < deadline:
                _compile(trial, options, originals)
    # Torch keeps a cuDNN plan for each thread and each shape of attention, but not for each layout of the gradient
    # that comes in. A plan that a subgraph left on autograd's thread would give the model wrong gradients.
    with ThreadPoolExecutor(1, thread_name_prefix="toolkit-subgraphs") as thread:
        for trial in first + rest:
            thread.submit(_measure, trial, survey, gpu, slack).result()
    return [_summary(candidate, found.get(name, [])) for name, candidate in survey.candidates.items()]


def _size(trial: _Trial) -> int:
    return trial.subgraph.count * trial.subgraph.size


def _compile(trial: _Trial, options: Mapping[str, Any], originals: dict[object, Form]) -> None:
    """Passes that compete for a place share its original."""
    subgraph = trial.subgraph
    try:
        inputs = [
            torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=spec.device).requires_grad_(
                spec.requires_grad
            )
            for spec in subgraph.inputs
        ]
        results = len(subgraph.before.outputs)
        if (key := (subgraph.before.text, subgraph.inputs)) not in originals:
            originals[key] = trials.compile_function(subgraph.before, results, inputs, options)
        trial.forms = originals[key], trials.compile_function(subgraph.after, results, inputs, options)
    except Exception as error:
        trial.problem = f"a subgraph does not compile alone ({first_line(error)})"


def _measure(trial: _Trial, survey: Survey, gpu: Gpu, slack: float) -> None:
    with (
        torch.autograd.set_multithreading_enabled(False),
        torch.cuda.device(gpu.device if gpu.device.type == "cuda" else -1),
    ):
        _time_and_check(trial, survey, gpu, slack)


def _time_and_check(trial: _Trial, survey: Survey, gpu: Gpu, slack: float) -> None:
    subgraph = trial.subgraph
    try:
        if trial.forms:
            trial.times_us, trial.peaks = _times_and_peaks(subgraph, trial.forms, survey, gpu)
    except Exception as error:
        trial.forms, trial.problem = None, f"a subgraph does not run alone ({first_line(error)})"
    try:
        trial.accuracy = accuracy.check(subgraph, trial.forms, survey.real_input, slack)
    except Exception as error:
        trial.problem = f"a subgraph was checked only as part of the step ({first_line(error)})"


def _times_and_peaks(
    subgraph: ReplacedSubgraph, forms: Sequence[Form], survey: Survey, gpu: Gpu
) -> tuple[list[float], list[int]]:
    inputs = accuracy.inputs_of(subgraph, subgraph.source, survey.real_input)
    inputs = accuracy.safe_from_writes(subgraph, inputs)
    times_us, peaks = [], []
    for form in forms:  # one at a time, as each holds gradients of the size of its outputs
        (step := accuracy.ForwardAndBackward(form, inputs))()
        peaks.append(gpu.peak_bytes(step))
        times_us.append(gpu.time_functions([step], lambda: None, _TIMING_US)[0].median_us)
    return times_us, peaks


def _summary(candidate: PassMatches, found: Sequence[_Trial]) -> ChangeTrial:
    row, timed = untried(candidate), [trial for trial in found if trial.times_us]
    if row.status != "not tried":
        return row
    problems = [candidate.gap, *(trial.problem for trial in found)]
    problems.append(f"{len(timed)} of its {len(found)} distinct subgraphs were timed" * (0 < len(timed) < len(found)))
    row = replace(row, reason="; ".join(dict.fromkeys(filter(None, problems))))
    if timed:
        before_us, after_us = (sum(t.subgraph.count * t.times_us[side] for t in timed) for side in (0, 1))
        saved = max(trial.peaks[0] - trial.peaks[1] for trial in timed)
        row = replace(row, subgraphs_us=before_us, gain_us=before_us - after_us, saved_bytes=saved)
    if checks := [trial.accuracy for trial in found if trial.accuracy]:
        worst = max(checks, key=lambda check: (not check.passed, check.error))
        row = replace(row, error=worst.error, own_error=worst.own_error, reference=worst.reference)
        if not worst.passed:
            own = "" if worst.own_error is None else f", where the original lies {worst.own_error:.2g}"
            return replace(row, status="inaccurate", reason=f"it lies {worst.error:.2g} from {worst.reference}{own}")
    return row


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.120}"
