"""How a tuning's graph passes and settings show themselves: what changed, at which line, and what each change won."""

from typing import Any

from toolkit.records import display
from toolkit.records.tuning import ChangeTrial, TuningRecord
from toolkit.views import layout, plain

_COLUMNS = ("name", "kind", "places", "status", "gain_ms", "timed_on", "step_ms", "peak_gb", "error", "own_error")
_COLUMNS += ("reference", "kept", "lines", "reason")  # type: ignore[assignment]
_FIGURES = ("gain_ms", "step_ms", "peak_gb", "error", "own_error")


def _scaled(figure: float | None, unit: float) -> float | None:
    return None if figure is None else figure / unit


def _row(change: ChangeTrial) -> dict[str, Any]:
    timed_on = "" if change.gain_us is None else "step" if change.subgraphs_us is None else "subgraphs"
    figures = _scaled(change.step_us, 1e3), _scaled(change.peak_bytes, 1e9), change.error, change.own_error
    values = change.name, change.kind, change.matches, change.status, _scaled(change.gain_us, 1e3), timed_on, *figures
    lines = "; ".join(map(str, change.places))
    return dict(zip(_COLUMNS, (*values, change.reference, change.kept, lines, change.reason), strict=True))


def changes_frame(record: TuningRecord) -> "display.DataFrame":
    frame = display.frame([*map(_row, record.changes)], columns=list(_COLUMNS))
    return frame.astype(dict.fromkeys(_FIGURES, float) | {"kept": bool})


def result(record: TuningRecord) -> str:
    """The wall time and the peak of the tuned step, beside the default's where that could run."""
    assert record.tuned is not None
    after_ms, after_gb = plain.cell(record.tuned.median_us / 1e3), plain.size(record.peak_bytes or 0)
    if record.default is None:
        return f"{after_ms} ms a step, with a peak of {after_gb}. The default compilation ran out of memory"
    before_ms, before_gb = plain.cell(record.default.median_us / 1e3), plain.size(record.default_peak_bytes or 0)
    return (
        f"{record.speedup:.2f}x the default compilation "
        f"({before_ms} to {after_ms} ms a step; peak {before_gb} to {after_gb})"
    )


def review(record: TuningRecord) -> list[layout.Fragment]:
    changes = [change for change in record.changes if change.status != "no match"]
    if not changes:
        return []
    rows = []
    for change in changes:
        row, others = _row(change), len(change.places) - 1
        place = change.places[0] if change.places else None
        where = f"{place.file.rpartition('/')[2]}:{place.line}" + f" and {others} more" * bool(others) if place else ""
        rows.append(
            {
                "change": change.name,
                "kept": change.kept if record.basis != "compiled" else None,
                "status": change.status,
            }
            | {"places": change.matches or None, "gain_ms": row["gain_ms"], "timed_on": row["timed_on"]}
            | {"error": change.error, "where": where}
        )
    notes = [f"{change.name}: {change.reason.rstrip('.')}." for change in changes if change.reason]
    return [layout.table(*plain.filled_columns(rows)), *map(layout.note, notes)]
