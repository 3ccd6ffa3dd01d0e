"""How the outcomes of graph passes show themselves."""

from toolkit.records.passes import PassReport
from toolkit.views import layout

_LINES_SHOWN = 3


@layout.register
def _report(report: PassReport) -> layout.Layout:
    rows: list[tuple[object, ...]] = []
    for each in report.outcomes:
        lines = [*map(str, each.places[:_LINES_SHOWN])]
        lines += [f"and {len(each.places) - _LINES_SHOWN} more"] * (len(each.places) > _LINES_SHOWN)
        rows.append((each.name, each.stage, each.matches if report.has_run else None, "".join(lines[:1])))
        rows += [("", "", "", line) for line in lines[1:]]
    problems = [problem for each in report.outcomes for problem in each.problems]
    notes = problems if report.has_run else ["Passes run at the first call."]
    return "Graph passes", [layout.table(("pass", "stage", "matches", "where"), rows), *map(layout.note, notes)]
