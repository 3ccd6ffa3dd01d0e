"""A profile's plots, and its timeline for Perfetto."""

from typing import Any

from toolkit.records.profile import ProfileRecord, memory_curve
from toolkit.views import figures, profile_rows
from toolkit.views.plain import cell
from toolkit.views.profile import origin

_MOST_BARS, _MOST_LETTERS = 12, 44
_KINDS = ("matmul", "attention", "convolution", "pointwise", "reduction", "copy")
_KIND_COLOURS = dict(zip(_KINDS, figures.COLOURS, strict=False))
_ROLE_COLOURS = {
    "weight": figures.BLUE,
    "optimizer state": figures.SKY,
    "input": figures.PURPLE,
    "gradient": figures.GREEN,
    "activation": figures.ORANGE,
    "temporary": figures.RED,
    "workspace": figures.GREY,
}


def time(p: ProfileRecord, by: str = "module") -> Any:
    """The rows with most time. Each bar is split by kind, and has a mark at its floor."""
    rows = sorted(profile_rows.time_rows(p, by), key=lambda row: -row.time_ms)
    shown = rows[:_MOST_BARS]
    title = f"Time by {by}" + f" ({len(shown)} of {len(rows)})" * (len(shown) < len(rows))
    figure, axes = figures.new_figure(title, origin(p), (8, 2 + 0.3 * len(shown)))
    places, ends = range(len(shown)), [0.0] * len(shown)
    for kind, colour in {**_KIND_COLOURS, "other": figures.GREY, "wait": "#CCCCCC"}.items():
        widths = [_time_ms(row, kind) for row in shown]
        if any(widths):
            axes.barh(places, widths, left=ends, color=colour, label=kind, height=0.7)
            ends = [end + width for end, width in zip(ends, widths, strict=True)]
    floors = [(row.floor_ms, place) for place, row in enumerate(shown) if row.calls]
    axes.plot(*zip(*floors, strict=True), "k|", markersize=13, label="floor")
    names = (row.name if len(row.name) <= _MOST_LETTERS else f"...{row.name[3 - _MOST_LETTERS :]}" for row in shown)
    axes.set_yticks(places, [figures.literal(name) for name in names], fontsize=9)
    axes.set_xlim(0, 1.05 * max(*ends, *(floor for floor, _ in floors)))
    axes.invert_yaxis()
    axes.set_xlabel(_milliseconds(p))
    figures.legend(axes, columns=4)
    return figure


def _time_ms(row: profile_rows.TimeRow, kind: str) -> float:
    if kind == "wait":
        return 0 if row.calls else row.time_ms
    return sum(call.time_us for call in row.calls if _shown_kind(call.work.kind) == kind) / 1e3


def _shown_kind(kind: str) -> str:
    return kind if kind in _KINDS else "other"


def _milliseconds(p: ProfileRecord) -> str:
    return "estimated ms" if p.basis == "estimated" else "ms"


def _starts_us(p: ProfileRecord) -> list[float]:
    """When each call starts on the GPU. One that launches nothing, or on another stream, keeps its place in line."""
    starts = [0.0]
    for call in p.calls:
        starts.append(max(starts[-1], call.spans[0].start_us) if call.spans else starts[-1])
    return starts[1:]


def memory(p: ProfileRecord) -> Any:
    """What is alive over the step, by role."""
    figure, axes = figures.new_figure("Memory over the step", origin(p), (8, 4))
    times = [start / 1e3 for start in (*_starts_us(p), max(p.step_us, p.gpu_us))]
    curves = {role: memory_curve((a for a in p.allocations if a.role == role), len(p.calls)) for role in _ROLE_COLOURS}
    curves = {role: curve for role, curve in curves.items() if max(curve) >= p.peak_bytes / 200}
    heights = [[held / 1e9 for held in (*curve, curve[-1])] for curve in curves.values()]
    axes.stackplot(times, *heights, labels=list(curves), colors=[_ROLE_COLOURS[role] for role in curves], step="post")
    axes.plot(times[p.peak_call], p.peak_bytes / 1e9, "kv", label=f"peak, {cell(p.peak_bytes / 1e9)} GB", clip_on=False)
    if p.peak_bytes > 0.7 * p.capacity_bytes:
        axes.axhline(p.capacity_bytes / 1e9, color="black", linestyle="--", label="the GPU's memory")
    axes.set(xlabel=_milliseconds(p), ylabel="GB", xlim=(0, times[-1]))
    figures.legend(axes)
    return figure


def roofline(p: ProfileRecord) -> Any:
    """A dot for each kernel with matrix products, as large as its time. The others have no FLOPs to show."""
    figure, axes = figures.new_figure("Roofline of matmuls, attention and convolutions", origin(p), (8, 4.5))
    rows = [row for row in profile_rows.time_rows(p, "kernel") if row.flops and row.bytes and row.time_ms]
    for kind, colour in _KIND_COLOURS.items():
        if own := [row for row in rows if row.kind == kind]:
            across, up = [r.flops / r.bytes for r in own], [r.flops / r.time_ms / 1e9 for r in own]
            sizes = [12 + 1.5e6 * row.time_ms / p.gpu_us for row in own]
            axes.scatter(across, up, sizes, colour, alpha=0.6, linewidths=0)
            axes.plot([], [], "o", color=colour, label=kind)
    intensities = [row.flops / row.bytes for row in rows]
    low, high = min([10, *intensities]) / 2, 2 * max([1000, *intensities])
    precisions = dict.fromkeys(call.work.precision for row in rows for call in row.calls) or {"bf16": None}
    for precision, style in zip(precisions, ("-", "--", ":", "-."), strict=False):
        peak, slope = p.rates.matmul(precision) / 1e6, p.rates.bytes_per_us / 1e6
        corners = sorted([low, max(low, min(high, peak / slope)), high])
        axes.plot(corners, [min(peak, slope * x) for x in corners], "k", linestyle=style, label=f"{precision} limit")
    axes.set(
        xscale="log", yscale="log", xlabel="FLOPs a byte", ylabel="estimated " * (p.basis == "estimated") + "TFLOP/s"
    )
    figures.plain_log(axes.xaxis)
    figures.plain_log(axes.yaxis)
    figures.legend(axes)
    return figure


def trace_events(p: ProfileRecord) -> list[dict[str, Any]]:
    """Chrome's trace events: a track of kernels, one of the modules that they belong to, and the memory."""
    names = {1: "modules", 2: "kernels", 3: "waits"}
    events: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": origin(p)}}]
    events += [{"ph": "M", "pid": 1, "tid": t, "name": "thread_name", "args": {"name": n}} for t, n in names.items()]

    def add(track: int, name: str, start_us: float, time_us: float, **args: Any) -> None:
        events.append({"ph": "X", "pid": 1, "tid": track, "name": name, "ts": start_us, "dur": time_us, "args": args})

    for call, start, held in zip(p.calls, _starts_us(p), memory_curve(p.allocations, len(p.calls)), strict=True):
        events.append({"ph": "C", "pid": 1, "name": "memory", "ts": start, "args": {"GB": held / 1e9}})
        where = {"module": call.site.module, "line": str(call.site.place or ""), "phase": call.site.phase}
        work = {"flops": call.work.flops, "bytes": call.work.bytes, "floor_us": p.rates.floor_us(call.work)}
        for span in call.spans:
            add(1, call.site.module or profile_rows.NO_MODULE, span.start_us, span.time_us)
            add(2, span.name, span.start_us, span.time_us, call=profile_rows.call_name(call), **where, **work)
    for wait in p.waits:
        add(3, wait.cause, wait.start_us, wait.time_us, line=str(wait.site.place or ""))
    return events
