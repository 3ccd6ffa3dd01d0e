"""One check, from the recipes to the report."""

import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from toolkit._seam.inductor import setup
from toolkit.compiler.fake_gpu import shim
from toolkit.compiler.plan import Plan
from toolkit.emulator.checking import comparison, examples, expectations, forms, scales
from toolkit.emulator.checking.comparison import Judgement, Limits
from toolkit.emulator.checking.examples import ExampleInputs
from toolkit.emulator.checking.expectations import CheckedOp, NotApplicable
from toolkit.emulator.checking.gpu_worker import GpuWorker
from toolkit.emulator.checking.recipes import CaseRecipe
from toolkit.emulator.checking.report import Report
from toolkit.emulator.checking.trials import CheckTrial
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.processes import isolated_map, transport
from toolkit.processes.failures import ChildCrashed
from toolkit.records.check import FORMS, Case, CheckRecord, Counterexample, ErrorCurve, Verdict
from toolkit.records.target import Target

_SMALLER = (1, 2, 3, 5, 9, 33)


@dataclass
class CheckSession:
    subject: CheckedOp
    limits: Limits
    wanted: Sequence[str]
    target: Target
    worker: GpuWorker | None
    timeout_s: float
    plan: Plan

    def report(self, recipes: Sequence[CaseRecipe]) -> Report:
        prepared = self._prepare(recipes)
        trials = [trial for trial in prepared if isinstance(trial, CheckTrial)]
        example = prepared[0] if isinstance(prepared[0], CheckTrial) else None
        dtype = next(iter(example.expected.values())).dtype if example else torch.float32
        if self.limits.exactly_for is not None:
            self.limits = replace(self.limits, exactly_for=dtype)
        for each in trials:
            if example and each.recipe.name == "size 1":
                scales.adopt_scales(each, example)
        outcomes = self._run(self.wanted, trials)
        judged = {form: list(map(self._judge, trials, outcomes[form])) for form in self.wanted}

        cases, position = [], iter(range(len(trials)))
        for recipe, trial in zip(recipes, prepared, strict=True):
            if isinstance(trial, CheckTrial):
                i = next(position)
                verdicts = {form: judged[form][i].verdict if form in judged else Verdict("skipped") for form in FORMS}
                cases.append(Case(recipe.name, recipe.kind, examples.summary(trial.call), verdicts))
            else:
                verdict = Verdict("skipped" if isinstance(trial, NotApplicable) else "failed", None, str(trial))
                verdicts = dict.fromkeys(FORMS, Verdict("skipped")) | {"eager": verdict}
                cases.append(Case(recipe.name, recipe.kind, "", verdicts))

        pairs = zip(trials, outcomes.get("gpu", ()), strict=False)
        runs = {trial.recipe.name: (trial, run) for trial, run in pairs if isinstance(run, forms.Run)}
        approximations = tuple(dict.fromkeys(name for _, run in runs.values() for name in run.approximations))
        with warnings.catch_warnings(action="ignore", category=ToolkitWarning):  # the cases above have warned already
            smallest, call = self._smallest(trials, judged)
        tried_fusion = {"fused", "alone"} <= runs.keys()
        record = CheckRecord(
            op=expectations.name_of(self.subject.op),
            reference=expectations.described(self.subject, example) if example else "none could be computed",
            card=self.target.name,
            emulated=self.worker is None,
            tolerance=self.limits.of(dtype),
            cases=tuple(cases),
            fused=runs["fused"][1].launches <= max(runs["alone"][1].launches, 1) if tried_fusion else None,
            approximations=approximations,
            smallest_failure=smallest,
            curve=self._curve(list(runs.values())),
            notes=self._notes(list(runs.values()), approximations),
        )
        return Report(record, call)

    def _prepare(self, recipes: Sequence[CaseRecipe]) -> list[CheckTrial | ToolkitError]:
        jobs = [partial(expectations.prepare, self.subject, recipe) for recipe in recipes]
        (example,) = forms.each(jobs[:1], self.timeout_s)
        if isinstance(example, ChildCrashed):  # its variations would crash or hang as well, each in its turn
            return [example, *[NotApplicable("the example has no result")] * (len(jobs) - 1)]
        if isinstance(example, ToolkitError):
            raise self._invalid(example)
        return [example, *forms.each(jobs[1:], self.timeout_s)]

    def _invalid(self, error: ToolkitError) -> ToolkitError:
        """With no result for the example there is nothing to check."""
        if isinstance(error, IndexError):
            return error
        name, own = expectations.name_of(self.subject.op), self.subject.own_reference
        problem = textwrap.indent(str(error).removesuffix("\n(The error's .details has the rest.)"), "  ")
        advice = "Fix the example, or pass a reference= that runs on CPU tensors."
        return ToolkitError(
            f"Cannot check {name}: {'it' if own else 'its reference'} fails on the example.\n{problem}\n{advice}"
        )

    def _run(self, wanted: Sequence[str], trials: Sequence[CheckTrial]) -> dict[str, forms.Outcomes]:
        op, timeout_s = self.subject.op, self.timeout_s
        outcomes = {"eager": forms.eager(op, trials, timeout_s)} if "eager" in wanted else {}
        compiled = {
            "cpu": partial(forms.cpu, op, self.plan, trials, timeout_s),
            "gpu": partial(forms.gpu, op, self.plan, trials, timeout_s, self.target, self.worker),
        }
        names = [name for name in compiled if name in wanted]
        if names:  # once, rather than in each child
            shim.build_shim()
            setup.warm_up()
        for name, data in zip(names, isolated_map(lambda name: transport.pack(compiled[name]()), names), strict=True):
            outcomes[name] = [data] * len(trials) if isinstance(data, ToolkitError) else data.unpack()
        return outcomes

    def _judge(self, trial: CheckTrial, outcome: forms.Run | ToolkitError) -> Judgement:
        if isinstance(outcome, forms.Run):
            return comparison.judge(trial, outcome.values, self.limits)
        return Judgement(Verdict("failed", None, str(outcome).removesuffix("\n(The error's .details has the rest.)")))

    def _smallest(
        self, trials: Sequence[CheckTrial], judged: dict[str, list[Judgement]]
    ) -> tuple[Counterexample | None, Any]:
        """The smallest failed case, cut down around its worst element for as long as it still fails."""
        failures = [
            (trial, form, judged[form][i])
            for form in ("eager", "gpu", "cpu")  # the quickest to try again comes first
            for i, trial in enumerate(trials)
            if form in judged and judged[form][i].verdict.status == "failed"
        ]
        if not failures:
            return None, None
        trial, form, found = min(failures, key=lambda failure: (not failure[0].size, failure[0].size))
        if not found.verdict.note.startswith("it did not end"):
            jobs = [partial(expectations.prepare, self.subject, trial.recipe, call) for call in _crops(trial, found)]
            smaller = [each for each in forms.each(jobs, self.timeout_s) if isinstance(each, CheckTrial)]
            outcomes = self._run([form], smaller)[form] if smaller else []
            again = zip(smaller, map(self._judge, smaller, outcomes), strict=True)
            trial, found = next((pair for pair in again if pair[1].verdict.status == "failed"), (trial, found))
        text = Counterexample(trial.recipe.name, form, examples.spelled_out(trial.call), found.verdict.note)
        return text, (*trial.call.args, *trial.call.kwargs.values())

    def _curve(self, runs: list[tuple[CheckTrial, forms.Run]]) -> ErrorCurve | None:
        wide = [pair for pair in runs if pair[0].recipe.grows or pair[0].recipe.kind == "example"]
        if not wide:
            return None
        trial, run = max(wide, key=lambda pair: sum(value.numel() for value in pair[1].values.values()))
        return comparison.curve(trial, run.values, run.skewed, self.limits)

    def _notes(self, runs: list[tuple[CheckTrial, forms.Run]], approximations: tuple[str, ...]) -> tuple[str, ...]:
        notes = []
        if self.plan.kernels or self.plan.tuned:
            notes.append("Winners and variants launch in the cases whose kernels they were made for, and in no others.")
        if runs and not any(run.launches for trial, run in runs if not trial.fused and not trial.differentiated):
            notes.append("It generates no kernel of its own, so the compiled forms ran its eager code.")
        if approximations and self.worker is None:
            extremes = [comparison.judge(t, values, self.limits).verdict for t, run in runs for values in run.skewed]
            note = f"{', '.join(approximations)}: emulated as exact."
            if any(verdict.status == "failed" for verdict in extremes):
                note += " The PTX manual allows a GPU more error than this tolerance does."
            elif extremes:
                note += " The tolerance also holds at the largest error that the PTX manual allows a GPU."
            notes.append(note)
        return tuple(notes)


def _crops(trial: CheckTrial, found: Judgement) -> list[examples.Arguments]:
    """Ever larger windows of a trial's inputs, in its layout."""
    whole, calls, seen = ExampleInputs(trial.call), [], {trial.size}
    for limit in _SMALLER:
        sizes = {n: min(n, limit) for n in whole.sizes}
        starts = {n: min(found.worst.get(n, 0), n - sizes[n]) for n in whole.sizes}
        call = whole.resized(sizes, torch.Generator().manual_seed(limit), starts)
        pairs = enumerate(zip(call.tensors, whole.tensors, strict=True))
        tensors = [
            examples.like(t, old) if trial.recipe.keeps_values else examples.laid_out(t, trial.recipe.layout, i)
            for i, (t, old) in pairs
        ]
        if (size := sum(tensor.numel() for tensor in tensors)) not in seen:
            seen.add(size)
            calls.append(call.with_tensors(tensors))
    return calls
