"""`tk.diff` of one tuning: each winner beside the default that it replaces."""

import ast
from typing import Any

from toolkit.errors import ToolkitError
from toolkit.records.compilation import unified_diff
from toolkit.records.difference import Difference, KernelChange, changes_between
from toolkit.records.tuning import DEFAULT, Finalist, KernelTuning, TuningRecord
from toolkit.views.tuning import origin, time_us


def against_defaults(tuning: Any) -> Difference:
    record = getattr(tuning, "record", tuning)
    if not isinstance(record, TuningRecord):
        raise ToolkitError(f"diff takes two compilations or one tuning, not one {type(tuning).__name__}.")
    if record.basis == "compiled":
        raise ToolkitError("This tuning was compiled for a target, so nothing won. Tune on a GPU.")
    changes = tuple(filter(None, map(_change, sorted(record.used, key=time_us, reverse=True))))
    shape = changes_between({"code shape": DEFAULT}, {"code shape": record.code_shape})
    return Difference(record.name, "its winners", (), shape, changes, len(record.used) - len(changes), origin(record))


def _change(kernel: KernelTuning) -> KernelChange | None:
    if kernel.winner is None or kernel.winner is kernel.baseline:
        return None
    old = _figures(kernel, kernel.baseline) if kernel.baseline else {}
    source = unified_diff(_tidy(kernel.source), _tidy(kernel.winning_source or kernel.source), context=1)
    return KernelChange(kernel.name, kernel.name, changes_between(old, _figures(kernel, kernel.winner)), str(source))


def _figures(kernel: KernelTuning, one: Finalist) -> dict[str, Any]:
    trial = next((t for t in kernel.trials if (t.variant, t.config) == (one.variant, one.config)), None)
    return {
        "time": f"{one.timing.median_us:.1f} µs",
        "variant": one.variant,
        **one.config,
        **{name.replace("_", " "): getattr(trial, name, None) for name in ("registers", "spills", "load_bytes")},
        "distance from float64": None if one.error is None else f"{one.error:.1e}",
    }


def _tidy(source: str) -> str:
    """A rewrite prints the whole kernel anew, with other brackets and spaces."""
    try:
        return ast.unparse(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source
