"""After the search: which configs are right where they disagree, and which of the fastest wins."""

from collections.abc import Callable
from dataclasses import replace

from toolkit.autotune.jobs import Outcome
from toolkit.autotune.measure.buffers import Coverage
from toolkit.autotune.measure.timers import Timer
from toolkit.autotune.tasks.task import Task
from toolkit.records.timing import Timing
from toolkit.records.tuning import DEFAULT, Finalist, Trial

FINALISTS, CLOSE = 6, 1.05
_MOST_ANSWERS = 8
_ADVICE = "Pass reference= to say what is right."


class OutputChecker:
    """Checks a task's fastest configs again, and ranks them. `record` keeps a trial whose status has changed."""

    def __init__(self, task: Task, timer: Timer, record: Callable[[Task, Trial], None]) -> None:
        self.task, self.timer, self.record = task, timer, record

    def decide(self) -> None:
        if self.task.abandoned:
            return
        if not self.task.trusted:
            self._resolve_disagreement()
        for attempt in range(3):  # if the finalists fail their second check, the next fastest get their turn
            if self.task.reference is None or self._final(every_variant=attempt > 0):
                return

    def _ask(self, request: str, *args: object) -> Outcome:
        assert self.task.job is not None
        return self.timer.submit(request, self.task.job, *args).result()

    def _reject(self, trial: Trial, outcome: Outcome) -> None:
        self.record(self.task, replace(trial, status=outcome.status or "wrong", reason=outcome.reason, median_us=None))

    def _resolve_disagreement(self) -> None:
        """With no reference, the first config that ran stood in for one. It has no more authority than the others."""
        task = self.task
        disputed = task.with_status("disputed")
        covered = []
        for trial in task.with_status("ok", "disputed") if disputed else task.with_status("ok")[:1]:
            if (outcome := self._ask("learn", task.candidate(trial))).status:
                self._reject(trial, outcome)
            else:
                covered.append((trial, outcome.value))
        if not disputed:
            for _, coverage in covered:
                if coverage.unwritten:
                    task.notes.append(f"Every config {_gaps(coverage)}. That was taken to be intended.")
            return
        whole = [(trial, coverage) for trial, coverage in covered if not coverage.unwritten]
        for trial, coverage in covered:
            if coverage.unwritten:
                self._reject(trial, Outcome("wrong", f"{_gaps(coverage)}, and the configs disagree"))
        self._choose_answer(sorted(whole, key=lambda entry: -entry[1].touched))

    def _choose_answer(self, rest: list[tuple[Trial, Coverage]]) -> None:
        """Groups configs by their answer. The one that changes most wins, as skipped work is the usual fault."""
        task = self.task
        everyone = [trial for trial, _ in rest]
        answers: list[tuple[tuple[int, int], list[Trial]]] = []
        while rest and len(answers) < _MOST_ANSWERS:
            (first, coverage), leader = rest[0], task.candidate(rest[0][0])
            agree = [first] + [t for t, _ in rest[1:] if not self._ask("check", leader, task.candidate(t)).status]
            answers.append(((coverage.touched, len(agree)), agree))
            rest = [entry for entry in rest if entry[0] not in agree]
        answers.sort(key=lambda answer: answer[0], reverse=True)
        clear = len(answers) == 1 or (len(answers) > 1 and answers[0][0] > answers[1][0])
        right = answers[0][1] if clear else []
        task.reference = task.candidate(right[0]) if right else None
        reason = "its outputs differ from those of " + (f"{len(right)} other configs" if right else "as many others")
        for trial in everyone:
            if trial in right:
                self.record(task, replace(trial, status="ok", reason=""))
            else:
                self._reject(trial, Outcome("wrong", reason))
        if len(answers) > 1:
            taken = f"The answer of {len(right)} of {len(everyone)} was taken" if right else "None could be preferred"
            task.notes.append(f"The configs of {task.about.name} give different results. {taken}. {_ADVICE}")

    def _final(self, every_variant: bool) -> bool:
        """Returns whether the ranking stands."""
        task = self.task
        finalists = self._finalists(every_variant)
        if not finalists:
            return True
        outcome = self._ask("final", task.reference, [task.candidate(trial) for trial in finalists])
        if outcome.status:  # one of them ended the worker: find out which
            alone = [self._ask("final", task.reference, [task.candidate(trial)]) for trial in finalists]
            results = [one if one.status else one.value[0] for one in alone]
        else:
            results = outcome.value
        failed = [
            (trial, result) for trial, result in zip(finalists, results, strict=True) if isinstance(result, Outcome)
        ]
        for trial, result in failed:
            self._reject(trial, result)
        if not outcome.status:
            task.finalists = rank(task, [result for result in results if isinstance(result, Finalist)])
        return not failed and not outcome.status

    def _finalists(self, every_variant: bool) -> list[Trial]:
        """With `every_variant`, the fastest of each is one: a variant that keeps failing must not fill a final."""
        task = self.task
        passed = sorted(task.with_status("ok"), key=lambda trial: trial.median_us or 0)
        fastest = [trial for trial in passed[:FINALISTS] if trial.median_us <= CLOSE * passed[0].median_us]  # type: ignore[operator]
        named = [t for t in passed if t.variant == DEFAULT and t.config in (task.about.default, *task.favoured)]
        leaders = {trial.variant: trial for trial in reversed(passed)} if every_variant else {}
        return [trial for trial in passed if trial in (*fastest, *named, *leaders.values())]


def _gaps(coverage: Coverage) -> str:
    return f"leaves {coverage.unwritten:,} elements of {coverage.unwritten_in} unwritten"


def rank(task: Task, finalists: list[Finalist]) -> list[Finalist]:
    """By time, but a tie goes to the default, then to a favoured config, then to Inductor's own code."""
    finalists = sorted(finalists, key=lambda finalist: finalist.timing.median_us)
    if not finalists:
        return []

    def distance_from_default(finalist: Finalist) -> tuple[bool, ...]:
        return finalist.variant != DEFAULT, finalist.config != task.about.default, finalist.config not in task.favoured

    winner = min((f for f in finalists if f.timing.ties(finalists[0].timing)), key=distance_from_default)
    return [winner, *(finalist for finalist in finalists if finalist is not winner)]


def best_so_far(task: Task) -> list[Finalist]:
    """For a final that was itself interrupted: the trials that this run checked, by their one median."""
    if task.with_status("disputed"):
        return []
    timed = [
        Finalist(t.config, t.variant, Timing.of([t.median_us]))
        for t in task.trials.values()
        if t.status == "ok" and t.median_us and not t.from_store
    ]
    ranked = rank(task, timed)
    return ranked[:1] + [f for f in ranked[1:] if (f.variant, f.config) == (DEFAULT, task.about.default)]
