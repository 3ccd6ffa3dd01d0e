"""Plots of a tuning."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from toolkit.errors import ToolkitError
from toolkit.records.tuning import DEFAULT, KernelTuning, Trial, TuningRecord
from toolkit.views import figures
from toolkit.views.plain import cell
from toolkit.views.tuning import default_name, origin, short_name, time_us

_RESOURCES = ("registers", "occupancy", "spills", "shared_bytes", "load_bytes")
_DEFAULT_MARK = {"marker": "s", "s": 150, "facecolors": "none", "edgecolors": figures.RED, "linewidths": 2}
_WINNER_MARK = {"marker": "*", "s": 230, "facecolors": "white", "edgecolors": "black", "linewidths": 1}


def plot(record: TuningRecord, kind: str | None, kernel: int | str | None, **choices: Any) -> Any:
    """By default, the speed-up of many kernels or the heat map of one."""
    timed = [one for one in record.used if one.speedup]
    kind = kind or ("speedup" if len(timed) > 2 and kernel is None else "heatmap")
    if kind not in (*_PLOTS, "frontier"):
        raise ToolkitError(f"There is no plot {kind!r:.40}. Name one of {', '.join(_PLOTS)}, frontier.")
    if record.basis == "compiled" and kind != "heatmap":
        raise ToolkitError(f'The {kind} plot needs times, and this tuning was only compiled. Try plot("heatmap").')
    if kind == "frontier":
        return frontier(record, **choices)
    return _PLOTS[kind](record, find_kernel(record, kernel), **choices)


def find_kernel(record: TuningRecord, kernel: int | str | None) -> KernelTuning:
    if kernel is None and record.kernels:
        return max(record.kernels, key=time_us)
    for place, one in enumerate(record.kernels):
        if kernel in (place, place - len(record.kernels), one.name):
            return one
    raise ToolkitError(f"This tuning has no kernel {kernel!r:.60}. Give a name or a place from .kernels.")


def heatmap(
    record: TuningRecord, kernel: KernelTuning, x: str | None = None, y: str | None = None, variant: str | None = None
) -> Any:
    """The best time at each pair of values, over the other parameters. With no times, the fewest registers."""
    from matplotlib import colors

    variant = variant or (kernel.winner.variant if kernel.winner else DEFAULT)
    figure_name = "registers" if record.basis == "compiled" else "median_us"
    trials = [trial for trial in kernel.trials if trial.variant == variant]
    values = {n: sorted({t.config.get(n) for t in trials}, key=_order) for t in trials for n in t.config}
    if not any(getattr(trial, figure_name) for trial in trials):
        raise ToolkitError(f"No trial of {kernel.name:.60} in the variant {variant!r:.40} has a result. See .trials.")
    if unknown := {x, y} - {None, *values}:
        raise ToolkitError(f"There is no parameter {unknown.pop()!r:.40}. This kernel has {', '.join(values)}.")
    spare = [name for name in sorted(values, key=lambda name: -len(values[name])) if name not in (x, y)]
    x = x or (spare.pop(0) if spare else "")
    y = y or (spare.pop(0) if spare else "")
    columns, rows = values.get(x, [None]), values.get(y, [None])
    cells = [[math.nan] * len(columns) for _ in rows]
    failed = set()
    for trial in trials:
        row, column = rows.index(trial.config.get(y)), columns.index(trial.config.get(x))
        if (value := getattr(trial, figure_name)) is None:
            failed.add((row, column))
        elif not value >= cells[row][column]:
            cells[row][column] = value
    known = [value for line in cells for value in line if not math.isnan(value)]
    low, high = min(known), max(min(max(known), 3 * min(known)), 1.01 * min(known))
    size = (max(6.5, 2 + 0.55 * len(columns)), max(3.2, 2 + 0.32 * len(rows)))
    title = short_name(kernel.name, 56) + ("" if variant == DEFAULT else f"\nrewritten by {variant}")
    figure, axes = figures.new_figure(title, origin(record), size)
    scale = colors.LogNorm(low, high)
    image = axes.imshow(cells, origin="lower", aspect="auto", cmap="viridis_r", norm=scale)
    for row, line in enumerate(cells):
        for column, value in enumerate(line):
            if not math.isnan(value):
                shade = "black" if scale(value) < 0.5 else "white"
                text = f"{value:.0f}" if value >= 100 or figure_name == "registers" else f"{value:.1f}"
                axes.text(column, row, text, ha="center", va="center", fontsize=8, color=shade)
            elif (row, column) in failed:
                axes.text(column, row, "failed", ha="center", va="center", fontsize=7, color=figures.GREY)
    marks = [(kernel.default if variant == DEFAULT else None, default_name(record), figures.RED, "--")]
    if kernel.winner and kernel.winner.variant == variant:
        marks.insert(0, (kernel.winner.config, "winner", "black", "-"))
    unit, labels = "registers" if figure_name == "registers" else "µs", []
    for config, label, colour, style in marks:
        if config is not None and config.get(x) in columns and config.get(y) in rows:
            # The cell may hold another trial's figure, so the legend gives this one's.
            own = next((getattr(trial, figure_name) for trial in trials if trial.config == config), None)
            labels.append(f"{label}: {cell(own)} {unit}" if own else label)
            left, bottom = columns.index(config.get(x)) - 0.5, rows.index(config.get(y)) - 0.5
            corners = [left, left + 1, left + 1, left, left], [bottom, bottom, bottom + 1, bottom + 1, bottom]
            axes.plot(*corners, style, color=colour, linewidth=2.5, label=label, clip_on=False, zorder=5)
    axes.set_xticks(range(len(columns)), [figures.literal(str(value)) for value in columns], fontsize=8)
    axes.set_yticks(range(len(rows)), [figures.literal(str(value)) for value in rows], fontsize=8)
    axes.set(xlabel=figures.literal(x), ylabel=figures.literal(y))
    rest = ", ".join(name for name in spare if len(values[name]) > 1)
    bar = figure.colorbar(image, extend="max" if max(known) > high else "neither")
    bar.set_label(figures.literal(f"{unit}, least over {rest}" if rest else unit), fontsize=9)
    figures.plain_log(bar.ax.yaxis)
    figures.legend(axes)
    for entry, label in zip(axes.get_legend().get_texts() if labels else (), labels, strict=True):
        entry.set_text(label)
    return figure


def _order(value: Any) -> tuple[bool, Any]:
    return (False, value) if isinstance(value, (int, float)) else (True, str(value))


def resources(record: TuningRecord, kernel: KernelTuning, x: str = "registers") -> Any:
    """Each trial's time against one of its resources."""
    if x not in _RESOURCES:
        raise ToolkitError(f"There is no resource {x!r:.40}. Name one of {', '.join(_RESOURCES)}.")
    figure, axes = figures.new_figure(short_name(kernel.name, 56), origin(record))
    timed = [trial for trial in kernel.trials if trial.median_us and getattr(trial, x) is not None]

    def draw(chosen: Callable[[Trial], object], label: str, **style: Any) -> None:
        if points := [(getattr(trial, x), trial.median_us) for trial in timed if chosen(trial)]:
            axes.scatter(*zip(*points, strict=True), label=label, **style)

    draw(lambda t: not t.spills and t.variant == DEFAULT, "no spills", s=16, color=figures.BLUE, alpha=0.6)
    draw(lambda t: not t.spills and t.variant != DEFAULT, "rewritten", s=16, color=figures.GREEN, alpha=0.6)
    draw(lambda t: t.spills, "spills", s=20, color=figures.ORANGE, marker="x")
    draw(lambda t: (t.variant, t.config) == (DEFAULT, kernel.default), default_name(record), **_DEFAULT_MARK)
    if winner := kernel.winner:
        draw(lambda t: (t.variant, t.config) == (winner.variant, winner.config), "winner", **_WINNER_MARK)
    axes.set(xlabel=x, ylabel="µs", yscale="log")
    figures.plain_log(axes.yaxis)
    figures.legend(axes)
    return figure


def progress(record: TuningRecord, kernel: KernelTuning, beside: Sequence[TuningRecord] = ()) -> Any:
    """The best time so far against trials, for this search and for others of the same kernel."""
    if any(other.platform != record.platform for other in beside):
        raise ToolkitError("These tunings come from different GPUs or versions, and their times cannot be compared.")
    figure, axes = figures.new_figure(short_name(kernel.name, 56), origin(record))
    lowest = math.inf
    for place, search in enumerate([record, *beside]):
        same = [k for k in search.kernels if (k.name, k.code_shape) == (kernel.name, kernel.code_shape)]
        if not same:
            raise ToolkitError(
                f"The {search.strategy:.40} tuning has no kernel {kernel.name:.60}. Compare searches of one."
            )
        best = list(accumulate((trial.median_us or math.inf for trial in same[0].trials), min))
        lowest = min([lowest, *best])
        colour = figures.COLOURS[place % len(figures.COLOURS)]
        style = {"color": colour, "linestyle": ("-", "--", "-.", ":")[place % 4]}  # searches often lie on one another
        axes.step(range(1, len(best) + 1), best, where="post", label=figures.literal(search.strategy), **style)
    if math.isfinite(lowest):
        axes.set_ylim(0.98 * lowest, min(axes.get_ylim()[1], 2 * lowest))
    axes.set(xlabel="trials", ylabel="best so far, µs")
    figures.legend(axes)
    return figure


def roofline(record: TuningRecord, kernel: KernelTuning) -> Any:
    """The bandwidth that each kernel reaches, before and after, under the roof of the GPU's measured copy rate."""
    if not record.copy_bytes_per_us:
        raise ToolkitError("This tuning has no measured copy rate: the GPU was short of room. Tune with 8 GB free.")
    timed = sorted((k for k in record.used if k.bytes_moved and k.baseline and k.winner), key=time_us, reverse=True)
    # Far above the roof, a kernel cannot have touched all of its arguments, and its rate is unknown.
    most = 1.5 * record.copy_bytes_per_us
    kernels = [k for k in timed if k.winner and k.bytes_moved <= most * k.winner.timing.median_us]
    left_out = f". Left out: {len(timed) - len(kernels)} that skip much of their arguments" * (kernels != timed)
    figure, axes = figures.new_figure(f"{record.name}: bandwidth reached", origin(record) + left_out, (7.5, 4.4))
    size_mb = [k.bytes_moved / 1e6 for k in kernels]
    before, after = (
        [k.bytes_moved / getattr(k, which).timing.median_us / 1e6 for k in kernels] for which in ("baseline", "winner")
    )
    roof = record.copy_bytes_per_us / 1e6
    axes.axhline(roof, color=figures.ORANGE, linestyle="--", label=f"measured copy rate, {roof:.2f} TB/s")
    axes.vlines(size_mb, before, after, color=figures.GREY, linewidth=1)
    axes.scatter(size_mb, before, label=default_name(record), **{**_DEFAULT_MARK, "s": 50, "linewidths": 1.5})
    named = list(zip(kernels, size_mb, after, (figures.BLUE, figures.GREEN, figures.PURPLE), strict=False))
    if rest := after[len(named) :]:
        axes.scatter(size_mb[len(named) :], rest, label="other winners", color=figures.GREY, zorder=3)
    for one, position, reached, colour in named:
        label = figures.literal(f"winner of {short_name(one.name, 36)}, {reached / roof:.0%}")
        axes.scatter(position, reached, label=label, color=colour, zorder=4)
    axes.set(xscale="log", xlabel="MB in the kernel's arguments", ylabel="TB/s", ylim=(0, 1.1 * max([roof, *after])))
    axes.set_xlim(min(size_mb, default=1) / 2, max(size_mb, default=1) * 2)
    figures.plain_log(axes.xaxis)
    figures.legend(axes, columns=2)
    return figure


def speedup(record: TuningRecord, kernel: KernelTuning) -> Any:
    """The time that a call spends in each of the 20 slowest kernels, before and after."""
    kernels = sorted((k for k in record.used if k.speedup), key=time_us, reverse=True)[:20]
    figure, axes = figures.new_figure(f"{record.name}: time by kernel", origin(record), (8, 2.1 + 0.4 * len(kernels)))
    places, before = range(len(kernels)), [time_us(k) for k in kernels]
    axes.barh([p - 0.19 for p in places], before, 0.36, color=figures.GREY, label=default_name(record))
    after = [time / (k.speedup or 1) for time, k in zip(before, kernels, strict=True)]
    bars = axes.barh([p + 0.19 for p in places], after, 0.36, color=figures.BLUE, label="winner")
    axes.bar_label(bars, [f"{k.speedup:.2f}x" for k in kernels], padding=3, fontsize=8)
    axes.set_yticks(places, [figures.literal(short_name(k.name, 38)) for k in kernels], fontsize=8)
    axes.set_xlabel("µs a call")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    figures.legend(axes)
    return figure


def frontier(record: TuningRecord) -> Any:
    """Each whole step that was compiled, and the result. The line joins those that nothing beats on both counts."""
    points = [(step.peak_bytes / 1e9, step.step.median_us / 1e3, step.changes) for step in record.steps]
    if not points:
        raise ToolkitError("This tuning tried no pass and no setting, so it has no frontier. See .passes for why.")
    figure, axes = figures.new_figure(f"{record.name}: time against peak memory", origin(record), (7.5, 4.8))
    for number, (peak_gb, step_ms, changes) in enumerate(points):
        earlier = max((other for _, _, other in points[:number] if set(other) < set(changes)), key=len, default=())
        label = "+ " * bool(earlier) + ", ".join(name for name in changes if name not in earlier) or "default"
        label = f"{number + 1}: " + (f"{[c for _, _, c in points].index(earlier) + 1} " if earlier else "") + label
        colour = figures.COLOURS[number % len(figures.COLOURS)]
        axes.scatter(peak_gb, step_ms, color=colour, label=figures.literal(short_name(label, 90)), zorder=3)
        axes.annotate(str(number + 1), (peak_gb, step_ms), xytext=(5, 4), textcoords="offset points", fontsize=8)
    best = sorted((x, y) for x, y, _ in points if not any(a <= x and b < y for a, b, _ in points))
    axes.step(*zip(*best, strict=True), where="post", color=figures.GREY, linewidth=1)
    if record.tuned and record.peak_bytes and record.clock == "wall":
        axes.scatter(
            record.peak_bytes / 1e9,
            record.tuned.median_us / 1e3,
            label="the result, with tuned kernels",
            **_WINNER_MARK,
        )
    if record.memory_gb:
        axes.axvline(record.memory_gb, color=figures.RED, linestyle="--", label="memory_gb")
    right, top = 1.1 * axes.dataLim.x1, 1.1 * axes.dataLim.y1
    axes.set(xlabel="peak GB", ylabel="ms a step", xlim=(0, right or 1), ylim=(0, top))
    figures.legend(axes, columns=1)
    return figure


_PLOTS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (heatmap, resources, progress, roofline, speedup)}
