"""How a tuning shows itself: as text, HTML, tables and code."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from toolkit.records import display
from toolkit.records.tuning import DEFAULT, Config, KernelTuning, PinReport, Trial, TuningRecord
from toolkit.views import layout, plain, tuning_changes

SHOWN_KERNELS, SHOWN_TRIALS = 12, 12
_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_FIGURES = ("median_us", "registers", "spills", "shared_bytes", "occupancy", "load_bytes")


def origin(record: TuningRecord) -> str:
    """Where the figures come from."""
    return {
        "measured": f"Measured on {record.platform}",
        "recorded": f"Recorded on {record.platform} ({record.date})",
        "replayed": f"Replayed from times recorded on {record.platform}",
        "compiled": f"Compiled for {record.platform}; nothing was timed",
    }[record.basis]


def config_text(config: Config | None, beside: Sequence[Config] = ()) -> str:
    """'XBLOCK=256 num_warps=4', without the parameters that are the same in all of `beside`."""
    settings = config or {}
    varied = {name: value for name, value in settings.items() if any(other.get(name) != value for other in beside)}
    return " ".join(f"{name}={value}" for name, value in (varied or settings).items())


def short_name(name: str, width: int = 44) -> str:
    """A kernel's name, which lists every op in it, cut in the middle."""
    return name if len(name) <= width else f"{name[: width - 12]}…{name[-11:]}"


def time_us(kernel: KernelTuning) -> float:
    """What a call spent in the kernel before tuning; 0 where that is not known."""
    return kernel.launches * kernel.baseline.timing.median_us if kernel.baseline else 0.0


def kernel_rows(record: TuningRecord, kernels: Sequence[KernelTuning]) -> list[dict[str, Any]]:
    rows = []
    for kernel in kernels:
        winner, baseline = kernel.winner, kernel.baseline
        rivals = [trial.config for trial in kernel.trials if winner and trial.variant == winner.variant]
        verdict = (
            "not searched"
            if not kernel.trials
            else "no winner"
            if winner is None
            else "default"
            if winner is baseline
            else config_text(winner.config, rivals)
        )
        rows.append(
            {
                "kernel": kernel.name,
                "kind": kernel.kind,
                "launches": kernel.launches if any(k.launches > 1 for k in kernels) else None,
                "trials": len(kernel.trials),
                "default_us": baseline and baseline.timing.median_us,
                "best_us": winner and winner.timing.median_us,
                "speedup": kernel.speedup,
                "winner": None if record.basis == "compiled" else verdict,
                "variant": winner.variant if winner and winner.variant != DEFAULT else None,
                "ties": len(kernel.ties) or None,
            }
        )
    return rows


def trial_row(trial: Trial, parameters: Sequence[str]) -> dict[str, Any]:
    """A parameter that is named like one of the other columns gets a `config.` in front."""
    own = {"status": trial.status, **{name: getattr(trial, name) for name in _FIGURES}, "reason": trial.reason}
    taken = {*own, "kernel", "variant", "is_default", "is_winner", "from_store"}
    return {**{f"config.{name}" if name in taken else name: trial.config.get(name) for name in parameters}, **own}


def trials_frame(record: TuningRecord) -> "display.DataFrame":
    parameters = list(dict.fromkeys(name for kernel in record.kernels for t in kernel.trials for name in t.config))

    def row(kernel: KernelTuning, trial: Trial) -> dict[str, Any]:
        tried, winner = (trial.variant, trial.config), kernel.winner
        return {
            "kernel": kernel.name,
            "variant": trial.variant,
            **trial_row(trial, parameters),
            "is_default": tried == (DEFAULT, kernel.default),
            "is_winner": winner is not None and tried == (winner.variant, winner.config),
            "from_store": trial.from_store,
        }

    rows = [row(kernel, trial) for kernel in record.kernels for trial in kernel.trials]
    columns = list(row(KernelTuning("", "", "", ()), Trial({}, "pruned")))  # also where there are no trials
    frame = display.frame(rows, columns=columns).astype({"median_us": float, "occupancy": float})
    gappy = [
        name for name in columns if frame[name].isna().any() and {type(row[name]) for row in rows} == {int, type(None)}
    ]
    return frame.astype(dict.fromkeys(gappy, "Int64"))


def config_as_code(config: Config) -> str:
    options = "".join(f", {name}={config[name]!r}" for name in _LAUNCH_OPTIONS if name in config)
    return f"triton.Config({ {k: v for k, v in config.items() if k not in _LAUNCH_OPTIONS}!r}{options})"


def winner_as_code(record: TuningRecord, kernel: KernelTuning) -> str:
    if (winner := kernel.winner) is None:
        return ""
    rewritten = "" if winner.variant == DEFAULT else f", rewritten by {winner.variant}"
    comment = f"{kernel.name}{rewritten}: {winner.timing.median_us:.1f} us on {record.platform.card}"
    return f"# {' '.join(comment.split())}\n{config_as_code(winner.config)}"


def winners_as_code(record: TuningRecord) -> str:
    return "\n".join(winner_as_code(record, kernel) for kernel in record.used if kernel.winner)


def default_name(record: TuningRecord) -> str:
    return "Inductor's choice" if record.subject == "function" else "first config"


def headline(record: TuningRecord) -> str:
    rival = "the default compilation" if record.subject == "function" else "its first config"
    if record.clock == "wall" and record.tuned:
        return f"{record.name}: {tuning_changes.result(record)}"
    if record.speedup is None:
        return f"{record.name}: {plain.count(sum(len(k.trials) for k in record.kernels), 'config')}"
    times = (
        f" ({record.default.median_us:.1f} to {record.tuned.median_us:.1f} µs)"
        if record.default and record.tuned
        else ""
    )
    return f"{record.name}: {record.speedup:.2f}x {rival}{times}"


def _remarks(record: TuningRecord) -> list[str]:
    statuses = Counter(trial.status for kernel in record.kernels for trial in kernel.trials)
    tally = ", ".join(
        f"{number:,} {status}" for status, number in sorted(statuses.items(), key=lambda s: (-s[1], s[0]))
    )
    ending = {"finished": "", "budget": ", until the budget was spent", "interrupt": ", until it was interrupted"}
    size = sum(kernel.space_size for kernel in record.kernels)
    stored = sum(trial.from_store for kernel in record.kernels for trial in kernel.trials if record.basis != "compiled")
    search = (
        f"The {record.strategy} search tried {statuses.total():,} of {size:,} configs{ending[record.ended]}: {tally}."
    )
    remarks = [search + (f" {stored:,} came from the store." if stored else "")] * bool(statuses)
    remarks += [f"{record.explanation}."] if record.explanation else []
    for kernel in _shown(record):
        if kernel.explanation and kernel.winner:
            own = kernel.baseline and kernel.baseline.error
            errors = f" Distance from float64: {kernel.winner.error:.1e}" if kernel.winner.error is not None else ""
            errors += f", and Inductor's {own:.1e}." if errors and own is not None else "." * bool(errors)
            remarks.append(f"{short_name(kernel.name)}: {kernel.explanation}{errors}")
    return remarks + list(record.notes)


def _shown(record: TuningRecord) -> list[KernelTuning]:
    return sorted(record.used, key=time_us, reverse=True)[: SHOWN_KERNELS // (2 if record.steps else 1)]


def _rows(record: TuningRecord) -> tuple[list[dict[str, Any]], str]:
    """The table's rows, and what was left out."""
    shown = _shown(record)
    if record.basis == "compiled" and len(shown) == 1:
        trials = shown[0].trials
        varied = [
            n for n in dict.fromkeys(n for t in trials for n in t.config) if len({t.config.get(n) for t in trials}) > 1
        ]
        several = len({trial.variant for trial in trials}) > 1
        rows = [{"variant": t.variant if several else None, **trial_row(t, varied)} for t in trials[:SHOWN_TRIALS]]
        more = len(trials) - len(rows)
        return rows, f"{more:,} more are in .trials." if more else ""
    rows = [row | {"kernel": short_name(row["kernel"])} for row in kernel_rows(record, shown)]
    more = len(record.used) - len(rows)
    return rows, f"{more:,} more are in .table()." if more else ""


@layout.register
def _tuning(record: TuningRecord) -> layout.Layout:
    rows, more = _rows(record)
    table = layout.table(*plain.filled_columns(rows))
    parts = [layout.paragraph(origin(record)), *tuning_changes.review(record), *[table] * bool(rows)]
    return headline(record), [*parts, *map(layout.note, [more, *_remarks(record)])]


@layout.register
def _pins(report: PinReport) -> layout.Layout:
    rows = [
        {
            "kernel": short_name(pin.kernel),
            "launches": config_text(pin.config) or "default",
            "variant": None if pin.variant == DEFAULT else pin.variant,
            "because": pin.reason,
        }
        for pin in report.pins
    ]
    title = f"{len(report.pinned)} of {plain.count(len(rows), 'kernel')} pinned" if rows else "Nothing is compiled yet"
    return title, [layout.table(*plain.filled_columns(rows))]
