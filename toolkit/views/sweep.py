"""How a sweep over shapes shows itself."""

from typing import Any

from toolkit.errors import ToolkitError
from toolkit.records.tuning import DEFAULT, Finalist, SweepRecord
from toolkit.views import figures, layout, plain
from toolkit.views.tuning import config_text, origin, short_name, time_us


def _label(finalist: Finalist) -> str:
    config = {name: value for name, value in finalist.config.items() if (name, value) != ("num_stages", 1)}
    return config_text(config) + ("" if finalist.variant == DEFAULT else f" ({finalist.variant})")


def rows(sweep: SweepRecord) -> list[dict[str, Any]]:
    """A row for each kernel and shape, in the order of the shapes."""
    found: list[dict[str, Any]] = []
    previous: dict[str, str | None] = {}
    for shape, tuning in sweep.tunings.items():
        for kernel in tuning.used:
            winner = _label(kernel.winner) if kernel.winner else None
            found.append(
                {
                    "shape": shape,
                    "kernel": kernel.name,
                    "trials": len(kernel.trials),
                    "winner": winner,
                    "best_us": kernel.winner and kernel.winner.timing.median_us,
                    "speedup": kernel.speedup,
                    "changed": None if winner is None else previous.get(kernel.name, winner) != winner,
                }
            )
            previous[kernel.name] = winner
    return found


def title(sweep: SweepRecord) -> str:
    return f"{next(iter(sweep.tunings.values())).name} on {plain.count(len(sweep.tunings), 'shape')}"


@layout.register
def _sweep(sweep: SweepRecord) -> layout.Layout:
    first = next(iter(sweep.tunings.values()))
    lines = [row | {"kernel": short_name(row["kernel"])} for row in rows(sweep)[:60]]
    return title(sweep), [layout.paragraph(origin(first)), layout.table(*plain.filled_columns(lines))]


def plot(sweep: SweepRecord, name: str | None) -> Any:
    """For each config that won somewhere, how far it lies behind the winner on each shape where it was timed.

    With no `name`, each shape's slowest kernel is followed: Inductor may generate another kind as the shape grows.
    """
    kernels = [
        max((k for k in tuning.used if k.winner and name in (None, k.name)), key=time_us, default=None)
        for tuning in sweep.tunings.values()
    ]
    winners = {_label(k.winner): k.winner for k in kernels if k and k.winner}
    if not winners:
        raise ToolkitError("Nothing won here, so there is nothing to plot. Name a kernel from .table() that was timed.")
    first = next(iter(sweep.tunings.values()))
    figure, axes = figures.new_figure(f"{first.name}: winners across shapes", origin(first), (8.5, 4))
    for place, (label, config) in enumerate(winners.items()):
        points = []
        for shape, kernel in enumerate(kernels):
            if kernel and kernel.winner:
                timed = [(f.variant, f.config, f.timing.median_us) for f in kernel.finalists]
                timed += [(t.variant, t.config, t.median_us) for t in kernel.trials if t.median_us]
                same = [us for variant, tried, us in timed if (variant, tried) == (config.variant, config.config)]
                points += [(shape, same[0] / kernel.winner.timing.median_us)] if same else []
        colour = figures.COLOURS[place % len(figures.COLOURS)]
        axes.plot(*zip(*points, strict=True), "o-", color=colour, label=figures.literal(label), markersize=4)
        won = [shape for shape, k in enumerate(kernels) if k and k.winner and _label(k.winner) == label]
        axes.scatter(won, [1] * len(won), marker="*", s=200, color=colour, edgecolors="black", zorder=3)
    axes.set_xticks(range(len(kernels)), [figures.literal(label) for label in sweep.tunings])
    axes.set(xlabel="shape", ylabel="time over that shape's winner (★)", yscale="log")
    axes.margins(0.08)
    figures.plain_log(axes.yaxis)
    axes.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return figure
