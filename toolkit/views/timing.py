"""How `tk.bench` shows itself."""

from typing import Any

from toolkit.records.timing import Comparison
from toolkit.views import figures, layout, plain


def rows(result: Comparison) -> list[dict[str, Any]]:
    """A row a callable. `speedup` and `difference` are against the first."""
    first, floor_us = result.contenders[0], result.floor_us
    return [
        {
            "name": one.name,
            "median_us": one.median_us,
            "spread_us": one.timing.spread_us,
            "speedup": first.median_us / one.median_us,
            "ties_with": ", ".join(o.name for o in result.contenders if o is not one and o.timing.ties(one.timing)),
            "bandwidth_share": floor_us / one.median_us if floor_us else None,
            "host_us": one.host_us if result.clock == "cuda events" else None,
            "difference": one.difference,
        }
        for one in result.contenders
    ]


def _title(result: Comparison) -> str:
    return f"{result.basis.capitalize()} on {result.platform}"


def _method(result: Comparison) -> str:
    cache = "L2 cold" if result.cold_l2 else "caches warm"
    words = f"Medians of {result.contenders[0].timing.samples} turns, by {result.clock}, {cache}; spread is the IQR."
    if result.floor_us and result.copy_bytes_per_us:
        words += (
            f" Moving {result.bytes_moved / 1e6:,.0f} MB takes {result.floor_us:.1f} µs"
            f" at the measured copy rate of {result.copy_bytes_per_us / 1e6:.2f} TB/s."
        )
    return words


@layout.register
def _comparison(result: Comparison) -> layout.Layout:
    return _title(result), [layout.table(*plain.filled_columns(rows(result))), layout.note(_method(result))]


def plot(result: Comparison) -> Any:
    """Bars with their quartiles, against the bandwidth floor."""
    timings = [one.timing for one in result.contenders]
    figure, axes = figures.new_figure("Time a call", _title(result), (7, 1.7 + 0.4 * len(timings)))
    whiskers = [[t.median_us - t.low_us for t in timings], [t.high_us - t.median_us for t in timings]]
    names = [figures.literal(one.name) for one in result.contenders]
    bars = axes.barh(names, [t.median_us for t in timings], xerr=whiskers, color=figures.BLUE, height=0.6)
    axes.bar_label(bars, fmt="%.1f", padding=4)
    if result.floor_us:
        axes.axvline(
            result.floor_us, color=figures.ORANGE, linestyle="--", label=f"bandwidth floor, {result.floor_us:.1f} µs"
        )
        figures.legend(axes)
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.set_xlabel("µs")
    return figure
