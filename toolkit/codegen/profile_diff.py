"""Two profiles side by side: their totals, each kind of call, and the modules that changed most."""

from collections import Counter

from toolkit.records.compilation import CompilationRecord
from toolkit.records.difference import Change, Difference, changes_between
from toolkit.records.profile import ProfileRecord
from toolkit.views import profile_rows
from toolkit.views.plain import cell
from toolkit.views.profile import origin

_MOST_MODULES = 8


def between_profiles(old: ProfileRecord, new: ProfileRecord) -> Difference:
    before, after = (
        {row.name: row.time_ms for row in profile_rows.time_rows(p, "module") if row.calls} for p in (old, new)
    )
    moved = sorted({**before, **after}, key=lambda name: -abs(after.get(name, 0) - before.get(name, 0)))
    modules = (Change(f"ms in {name}", *(cell(side.get(name, 0.0)) for side in (before, after))) for name in moved)
    figures = changes_between(_figures(old), _figures(new), absent="0")
    return Difference(
        old.compilation.function,
        new.compilation.function,
        changes_between(_context(old), _context(new)),
        (*figures, *[change for change in modules if change.before != change.after][:_MOST_MODULES]),
        kernels=(),
        unchanged=0,
        origin=" Against: ".join(dict.fromkeys(f"{origin(p)}." for p in (old, new))),
    )


def _context(p: ProfileRecord) -> dict[str, str]:
    return {"GPU": p.platform.card, "figures": p.basis, **settings_of(p.compilation)}


def settings_of(c: CompilationRecord) -> dict[str, str]:
    """Those that are on. `dynamic` is False in `tk.inspect` and None in `tk.profile`, and both start static."""
    defaults = {("backward", "False"), ("dynamic", "False"), ("dynamic", "None")}
    return {name: value for name, value in c.settings.items() if (name, value) not in defaults}


def _figures(p: ProfileRecord) -> dict[str, object]:
    kinds = sorted(profile_rows.time_rows(p, "kind"), key=lambda row: -row.time_ms)
    amounts = {
        "step_ms": p.step_us / 1e3,
        "gpu_ms": p.gpu_us / 1e3,
        **{f"ms in {row.name}": row.time_ms for row in kinds},
        "peak_gb": p.peak_bytes / 1e9,
        **{f"GB at the peak: {role}": held / 1e9 for role, held in profile_rows.bytes_by_role(p).items()},
    }
    counts = Counter(f"{finding.code} findings" for finding in p.findings)
    return {name: cell(amount) for name, amount in amounts.items()} | {
        "launches": sum(r.launches for r in kinds),
        **counts,
    }
