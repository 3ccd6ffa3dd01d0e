"""How `tk.accuracy`'s report shows itself: one sentence, then the error along the step, then the rows."""

import math
import re
from typing import Any

from toolkit.errors import ToolkitError
from toolkit.records import display
from toolkit.records.accuracy import AccuracyRecord, CheckedCall, Culprit
from toolkit.views import figures, markup, plain

COLUMNS = ("graph", "name", "status", "own_error", "error", "eager_error", "nonfinite", "op", "module", "line", "note")
_HEADER = ("row", "graph", "call", "status", "own error", "so far", "eager's", "module", "line")
_COLOURS = figures.ORANGE, figures.BLUE, figures.GREEN
# An error of this many roundings is worth a word, though nothing is wrong.
_AMPLIFIED = 10


def _details(culprit: Culprit) -> list[str]:
    module = culprit.module and f"in {plain.module_name(culprit.module)}"
    where = ", ".join(filter(None, [module, str(culprit.place or "")]))
    return [f"Where: {where}"] * bool(where) + _sentences(culprit)[1:]


def _sentences(culprit: Culprit) -> list[str]:
    return re.split(r"(?<=\.) (?=[A-Z])|\s*\n\s*", culprit.message)


def sentence(report: AccuracyRecord) -> str:
    if report.culprits:
        return _sentences(report.culprits[0])[0]
    checked = plain.count(sum(row.status == "ok" for row in report.rows), "call")
    if gaps(report):
        return f"Nothing is wrong in the {checked} that could be checked, but not all of {report.function} could."
    for each in report.results:
        if each.error > max(_AMPLIFIED * each.rounding, 1e-6):
            return (
                f"Nothing is wrong: {report.function} amplifies rounding, so that its {each.what} lie {each.error:.2g} "
                f"from float64, and eager's {each.eager_error:.2g}."
            )
    return f"Nothing is wrong: the graph and {checked} of {report.function} agree with float64, but for rounding."


def gaps(report: AccuracyRecord) -> tuple[str, ...]:
    rows = [(number, row) for number, row in enumerate(report.rows) if row.status == "unchecked"]
    more = f" So are {plain.count(len(rows) - 1, 'more row')}." * (len(rows) > 1)
    return (*(f"Row {number}, {row.name}, is unchecked: {row.note}.{more}" for number, row in rows[:1]), *report.gaps)


def _facts(report: AccuracyRecord) -> list[str]:
    facts = _details(report.culprits[0]) if report.culprits else []
    facts += [f"Also: {_sentences(culprit)[0]}" for culprit in report.culprits[1:3]]
    if errors := [f"{r.what} {r.error:.2g} (eager {r.eager_error:.2g})" for r in report.results]:
        graph = " on the graph after its passes" * any(culprit.stage == "graph" for culprit in report.culprits)
        facts.append(f"Error against float64{graph}: {', '.join(errors)}")
    if by_eager := sum("no float64 form" in row.note for row in report.rows):
        facts.append(f"Eager is the reference for an op in {plain.count(by_eager, 'row')}: see the table's notes.")
    for kind in ("NaN", "inf") if report.culprits else ():
        if found := next(((n, row) for n, row in enumerate(report.rows) if row.nonfinite == kind), None):
            facts.append(f"First {kind}: row {found[0]}, {found[1].name}")
    return [*facts, *gaps(report)]


def _source(report: AccuracyRecord) -> str:
    how = "Emulated for" if report.emulated else "Run on"
    return f"{how} {report.platform.card}, torch {report.platform.torch.partition('+')[0]}."


def _cells(number: int, row: CheckedCall) -> tuple[Any, ...]:
    errors = [
        "" if error is None else f"{error:.1e}" if error else "0"
        for error in (row.own_error, row.error, row.eager_error)
    ]
    name = row.name if len(row.name) <= 44 else f"{row.name[:34]}...{row.name[-7:]}"
    status = row.status.upper() if row.status in ("wrong", "rounding") else row.status
    return number, row.graph, name, f"{status} {row.nonfinite}".strip(), *errors, row.module, str(row.place or "")[:90]


def _near_culprit(report: AccuracyRecord) -> list[tuple[Any, ...]]:
    row = report.culprits[0].row if report.culprits else None
    return [] if row is None else [_cells(n, each) for n, each in enumerate(report.rows) if abs(n - row) <= 2]


@display.text.register
def _culprit_text(culprit: Culprit) -> str:
    return "\n".join([_sentences(culprit)[0], *_details(culprit)])


@display.text.register
def _text(report: AccuracyRecord) -> str:
    rows = [row[:-2] for row in _near_culprit(report)]
    table = [plain.table(_HEADER[:-2], rows)] if rows else []
    return "\n".join([sentence(report), *_facts(report), *table, _source(report)])


@display.html.register
def _html(report: AccuracyRecord) -> str:
    near, every = _near_culprit(report), [_cells(*pair) for pair in enumerate(report.rows)]
    return markup.panel(
        sentence(report),
        markup.tag("ul", *(markup.tag("li", fact) for fact in _facts(report))),
        _chart(report),
        markup.table(_HEADER, near) if near else None,
        markup.details(f"All {plain.count(len(every), 'row')}", markup.table(_HEADER, every)),
        markup.note(_source(report), " tk.explore(report, kernel=row) opens a row's kernel."),
    )


def frame(report: AccuracyRecord) -> Any:
    rows = [[str(row.place or "") if name == "line" else getattr(row, name) for name in COLUMNS] for row in report.rows]
    table = display.frame(rows, columns=list(COLUMNS)).rename_axis("row")
    return table.astype(dict.fromkeys(("own_error", "error", "eager_error"), float))


def _series(report: AccuracyRecord) -> tuple[dict[str, list[tuple[int, float]]], int, int]:
    """Each curve's points, with the exponents of the axis. Zero lies at its foot, and NaN at its head."""
    names = {"eager, so far": "eager_error", "compiled, so far": "error", "each call's own": "own_error"}
    rows = [(n, row) for n, row in enumerate(report.rows) if row.error is not None and row.own_error is not None]
    # A mask or a copy of a weight is exact, and would pull the curves down to zero between any two activations.
    inexact = [(n, row) for n, row in rows if row.error or row.eager_error] or rows
    found = {
        label: [(n, getattr(row, name) or 0) for n, row in (rows if name == "own_error" else inexact)]
        for label, name in names.items()
    }
    sizes = [math.log10(error) for points in found.values() for _, error in points if 0 < error < math.inf] or [-7]
    high = math.ceil(max(sizes) + 0.2)
    low = max(math.floor(min(sizes)) - 1, high - 10)
    return {k: [(n, min(max(e, 10.0**low), 10.0**high)) for n, e in points] for k, points in found.items()}, low, high


def _backward_start(report: AccuracyRecord) -> int | None:
    return next((n for n, row in enumerate(report.rows) if row.graph.startswith("backward")), None)


def _chart(report: AccuracyRecord) -> Any:
    """The plot as plain SVG, which needs no matplotlib and is the same on every run."""
    series, low, high = _series(report)
    if not any(series.values()):
        return None

    def x(row: float) -> str:
        return f"{50 + 560 * (row + 0.5) / len(report.rows):.0f}"

    def y(error: float) -> str:
        return f"{160 - 135 * (math.log10(error) - low) / (high - low):.0f}"

    def text(label: object, left: object, top: object, colour: str = "currentColor", anchor: str = "start") -> Any:
        return markup.tag("text", label, x=left, y=top, fill=colour, style=f"font:11px sans-serif;text-anchor:{anchor}")

    def line(points: str, colour: str, style: str = "") -> Any:
        return markup.tag("polyline", points=points, fill="none", stroke=colour, style=style)

    parts = []
    for power in range(low, high + 1, 1 + (high - low) // 7):
        parts += [line(f"50,{y(10.0**power)} 610,{y(10.0**power)}", figures.GREY, "opacity:0.25")]
        parts += [text(f"{'≤' * (power == low)}1e{power}", 44, int(y(10.0**power)) + 4, anchor="end")]
    parts += [text(n, x(n), 176, anchor="middle") for n in range(0, len(report.rows), 1 + len(report.rows) // 12)]
    marks = ("backward", _backward_start(report), figures.GREY), ("culprit", _culprit_row(report), figures.RED)
    for depth, (label, row, colour) in enumerate(marks):
        if row is not None:
            at = x(row - 0.5 * (label == "backward"))
            parts += [
                line(f"{at},22 {at},160", colour, "stroke-dasharray:3"),
                text(label, int(at) + 4, 155 - 12 * depth, colour),
            ]
    for place, ((label, points), colour) in enumerate(zip(series.items(), _COLOURS, strict=True)):
        parts.append(text(label, 190 + 125 * place, 12, colour))
        if place < 2:
            parts.append(line(" ".join(f"{x(n)},{y(e)}" for n, e in points), colour, f"stroke-width:{3 - 1.5 * place}"))
        else:
            parts += [markup.tag("circle", cx=x(n), cy=y(e), r=2, fill=colour) for n, e in points]
    return markup.tag("svg", text("Error at each row", 50, 12), *parts, width=660, height=182, role="img")


def _culprit_row(report: AccuracyRecord) -> int | None:
    return report.culprits[0].row if report.culprits else None


def plot(report: AccuracyRecord) -> Any:
    """The error so far beside eager's, and each call's own."""
    series, low, high = _series(report)
    if not any(series.values()):
        raise ToolkitError("There is no error to plot: no call of this step could be compared. See .table().")
    source = f"{_source(report)} Zero is drawn at the foot, and a NaN that float64 lacks at the head."
    figure, axes = figures.new_figure(f"Error along the step of {report.function}", source)
    styles: Any = {"linewidth": 3}, {"linewidth": 1.5}, {"linestyle": "", "marker": "."}
    for (label, points), colour, style in zip(series.items(), _COLOURS, styles, strict=True):
        axes.plot(*zip(*points, strict=True), color=colour, label=label, clip_on=False, **style)
    if (start := _backward_start(report)) is not None:
        axes.axvspan(start - 0.5, len(report.rows) - 0.5, color=figures.GREY, alpha=0.1, linewidth=0, label="backward")
    if (row := _culprit_row(report)) is not None:
        axes.axvline(row, color=figures.RED, linestyle="--", linewidth=1, label="culprit")
    axes.set(yscale="log", ylim=(10.0**low, 10.0**high), xlim=(-0.5, len(report.rows) - 0.5))
    axes.set(xlabel="row: launches and library calls, in order", ylabel="relative error against float64")
    axes.xaxis.get_major_locator().set_params(integer=True)
    figures.legend(axes)
    return figure
