"""How `tk.check`'s report shows itself. Its figures are the GPU form's: the others vary with the processor."""

import textwrap
from typing import Any

from toolkit.errors import ToolkitError
from toolkit.records import display
from toolkit.records.check import FORMS, CheckRecord
from toolkit.views import figures, markup, plain

_HEADER = ("case", "inputs", "eager", "CPU", "GPU", "GPU error (ULP)", "note")
_WORDS = {"ok": "ok", "failed": "FAILED", "skipped": "-"}


def _ulp(error: float) -> str:
    return f"{float(f'{error:.2g}'):g}"


def _title(report: CheckRecord) -> str:
    ran = sum(case.status != "skipped" for case in report.cases)
    skipped = f", {len(report.cases) - ran} skipped" * (ran < len(report.cases))
    if report.ok:
        return f"{report.op}: ok in {plain.count(ran, 'case')}{skipped}"
    return f"{report.op}: FAILED in {len(report.failures)} of {plain.count(ran, 'case')}{skipped}"


def _facts(report: CheckRecord) -> list[str]:
    limit, worst, backward = report.tolerance, report.max_ulp("gpu"), report.max_ulp("gpu", gradients=True)
    also = "" if backward is None else f" ({_ulp(backward)} in gradients)"
    gpu = [f"emulated for {report.card}" if report.emulated else f"run on {report.card}"]
    if all(case.verdicts["gpu"].status == "skipped" for case in report.cases):
        gpu = ["not run"]
    gpu += [] if worst is None else [f"largest error {_ulp(worst)} ULP{also}"]
    gpu += [] if report.fused is None else [f"{'fuses' if report.fused else 'does not fuse'} with its neighbours"]
    return [
        f"Reference: {report.reference}",
        f"Tolerance: rtol={limit.rtol:.3g}, atol={limit.atol:.3g} ({limit.source})",
        f"GPU form: {'; '.join(gpu)}",
        *_excuses(report),
        *report.notes,
    ]


def _excuses(report: CheckRecord) -> list[str]:
    cases = sum(case.verdicts["gpu"].status == "ok" and case.verdicts["gpu"].excused > 0 for case in report.cases)
    text = f"In {plain.count(cases, 'case')} it misses the tolerance by no more than rounding explains"
    return [f"{text}; slack=False makes that a failure."] * bool(cases)


def _rows(report: CheckRecord, width: int) -> list[tuple[Any, ...]]:
    rows = []
    for case in report.cases:
        words, error = [_WORDS[case.verdicts[form].status] for form in FORMS], case.verdicts["gpu"].max_ulp
        note = textwrap.shorten(case.note, width, placeholder=" ...")
        rows.append((case.name, case.inputs, *words, None if error is None else _ulp(error), note))
    return rows


def _counterexample(report: CheckRecord) -> str:
    if (found := report.smallest_failure) is None:
        return ""
    lines = "\n".join([*found.arguments, found.problem])
    return f"Smallest failing input ({found.case}, {found.form} form):\n{textwrap.indent(lines, '  ')}"


@display.text.register
def _text(report: CheckRecord) -> str:
    rows = [row for row, case in zip(_rows(report, 70), report.cases, strict=True) if case.status == "failed"]
    table = [plain.table(_HEADER, rows[:8]), *["... and more in .table()"] * (len(rows) > 8)] if rows else []
    return "\n".join(filter(None, [_title(report), *_facts(report), *table, _counterexample(report)]))


@display.html.register
def _html(report: CheckRecord) -> str:
    table, found = markup.table(_HEADER, _rows(report, 200)), _counterexample(report)
    facts = markup.tag("ul", *(markup.tag("li", fact) for fact in _facts(report)))
    cases = markup.details("Every case", table) if report.ok else table
    return markup.panel(_title(report), facts, markup.pre(found) if found else None, cases)


def frame(report: CheckRecord) -> Any:
    """A row a case, with each form's status and largest error."""
    rows = []
    for case in report.cases:
        errors = {f"{form}_ulp": verdict.max_ulp for form, verdict in case.verdicts.items()}
        largest = max((error for error in errors.values() if error is not None), default=None)
        statuses = {form: verdict.status for form, verdict in case.verdicts.items()}
        head = {"case": case.name, "inputs": case.inputs, "status": case.status}
        excused = max(verdict.excused for verdict in case.verdicts.values())
        rows.append({**head, **statuses, "max_ulp": largest, **errors, "excused": excused, "note": case.note})
    return display.frame(rows)


def plot(report: CheckRecord) -> Any:
    """The GPU form's error, beside the tolerance and what the manual allows its approximate instructions."""
    if (curve := report.curve) is None:
        raise ToolkitError(f"There is no error to plot: the GPU form of {report.op} gave no floats. See .table().")
    where = f"emulated for {report.card}" if report.emulated else f"measured on {report.card}"
    figure, axes = figures.new_figure(f"Error of {report.op}", f"GPU form, {where}. Largest error in each bin.")
    ideal = " (approximate instructions taken as exact)" * bool(report.emulated and report.approximations)
    axes.plot(curve.x, curve.error_ulp, ".", color=figures.BLUE, label=where.split()[0] + ideal)
    if curve.allowed_ulp is not None:
        axes.plot(
            curve.x, curve.allowed_ulp, color=figures.ORANGE, label="the most that the PTX manual allows (estimated)"
        )
    axes.plot(curve.x, curve.tolerance_ulp, "--", color=figures.GREY, label="tolerance")
    axes.set_yscale("symlog", linthresh=1)
    axes.set(xlabel=figures.literal(curve.against), ylabel="error (ULP)", ylim=(0, None))
    axes.legend(frameon=False, fontsize=9)
    return figure
