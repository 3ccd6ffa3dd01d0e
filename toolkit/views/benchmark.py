"""The benchmark's tables: one for each section and platform, as times from two GPUs are never mixed."""

import statistics
from collections.abc import Iterator
from typing import Any

from toolkit.records import display
from toolkit.records.benchmark import BenchmarkRun, Row
from toolkit.views import markup, plain


def _summary(rows: list[Row]) -> dict[str, Any]:
    """Geometric means of the `_x` columns and sums of the `_s` columns that every row has."""
    summary: dict[str, Any] = {}
    for name in rows[0].figures:
        values = [value for row in rows if isinstance(value := row.figures.get(name), float) and value > 0]
        if len(values) == len(rows) > 1 and name.endswith(("_x", "_s")):
            summary[name] = statistics.geometric_mean(values) if name.endswith("_x") else sum(values)
    return summary


def _tables(run: BenchmarkRun) -> Iterator[tuple[str, list[str], list[list[object]]]]:
    for section, platform in dict.fromkeys((row.section, row.platform) for row in run.rows):
        rows = [row for row in run.rows if (row.section, row.platform) == (section, platform)]
        lines: list[dict[str, Any]] = [{"case": row.case, **row.figures, "error": row.error} for row in rows]
        if (good := [row for row in rows if not row.error]) and (summary := _summary(good)):
            lines.append({"case": f"geomean or sum of {len(good)}", **summary})
        yield f"{section}: {platform}", *plain.filled_columns(lines)


@display.text.register
def _text(run: BenchmarkRun) -> str:
    return "\n\n".join(f"{title}\n{plain.table(header, rows)}" for title, header, rows in _tables(run))


@display.html.register
def _html(run: BenchmarkRun) -> str:
    return markup.join(markup.panel(title, markup.table(header, rows)) for title, header, rows in _tables(run))
