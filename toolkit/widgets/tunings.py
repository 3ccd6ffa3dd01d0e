"""A tuning or a sweep, as the explorer asks about it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from toolkit.autotune.result import Tuning
from toolkit.errors import ToolkitError
from toolkit.records.tuning import DEFAULT, Config, KernelTuning, SweepRecord, Trial
from toolkit.views import stages, sweep
from toolkit.views import tuning as views
from toolkit.widgets import pasting
from toolkit.widgets.explorable import View, find_kernel


@dataclass(frozen=True)
class _Entry:
    """One kernel. `shape` is its label in a sweep."""

    shape: str
    tuning: Tuning
    kernel: KernelTuning

    def place(self, variant: str, config: Config | None) -> int:
        trials = enumerate(self.kernel.trials)
        return next((at for at, trial in trials if (trial.variant, trial.config) == (variant, config)), -1)

    @property
    def winner(self) -> int:
        return self.place(won.variant, won.config) if (won := self.kernel.winner) else -1

    @property
    def default(self) -> int:
        return self.place(DEFAULT, self.kernel.default)

    @property
    def reference(self) -> int:
        """The trial that others are shown against: the winner, or with no times the default."""
        return next((at for at in (self.winner, self.default) if at >= 0), 0)

    @property
    def variants(self) -> list[str]:
        return list(dict.fromkeys(trial.variant for trial in self.kernel.trials))

    def source(self, variant: str) -> str:
        k = self.kernel
        if variant == DEFAULT:
            return k.source
        return k.winning_source if k.winner and k.winner.variant == variant else k.variant_sources.get(variant, "")


class ExplorableTuning:
    kind = "tuning"

    def __init__(self, result: Any, tunings: Mapping[str, Tuning]) -> None:
        self.result = result
        self._entries = [_Entry(shape, t, k) for shape, t in tunings.items() for k in t.kernels if k.trials]
        if not self._entries:
            raise ToolkitError("This tuning has no trials, so there is nothing to explore. Show it to see why.")
        self._assembly: dict[tuple[int, int, str], list[stages.StageRow]] = {}

    def title(self) -> str:
        record = self.result.record
        return sweep.title(record) if isinstance(record, SweepRecord) else views.headline(record)

    def summary_html(self) -> str:
        return self.result._repr_html_() or ""

    def place_of(self, kernel: int | str | None) -> int:
        if kernel is not None:
            return find_kernel([entry.kernel.name for entry in self._entries], kernel)
        weights = [(views.time_us(e.kernel), e.kernel.launches * e.kernel.bytes_moved) for e in self._entries]
        return weights.index(max(weights))

    def kernel_at(self, place: int) -> KernelTuning:
        return self._entries[place].kernel

    def answer(self, question: str) -> Any:
        match question.split("/"):
            case ["overview"]:
                return {"title": self.title(), "kernels": [_label(entry) for entry in self._entries]}
            case ["kernel", place]:
                return _trials(self._entries[int(place)])
            case ["source", place, variant]:
                return _sources(self._entries[int(place)], int(variant))
            case ["ptx" | "sass" as stage, place, trial]:
                ours, theirs = (
                    self._rows(int(place), at, stage) for at in (int(trial), self._entries[int(place)].reference)
                )
                return {"rows": stages.aligned(ours, theirs, True), "counts": stages.instruction_counts(ours, theirs)}
        raise ToolkitError(f"A tuning has no {question!r:.40}.")

    def opening(self, view: View) -> Iterator[str]:
        yield "overview"
        yield from self._about(view["kernel"])

    def everything(self, sass: bool) -> Iterator[str]:
        yield "overview"
        for place in range(len(self._entries)):
            yield from self._about(place)

    def act(self, action: str, view: View, value: Any) -> View:
        raise ToolkitError("A tuning cannot be changed. Tune again.")

    def _about(self, place: int) -> list[str]:
        return [f"kernel/{place}", *(f"source/{place}/{at}" for at in range(len(self._entries[place].variants)))]

    def _rows(self, place: int, trial: int, stage: str) -> list[stages.StageRow]:
        if (place, trial, stage) not in self._assembly:
            entry = self._entries[place]
            text = _assemble(entry, entry.kernel.trials[trial], stage)
            self._assembly[place, trial, stage] = stages.without_debug_info(stages.numbered(text))
        return self._assembly[place, trial, stage]


def _label(entry: _Entry) -> dict[str, str]:
    k = entry.kernel
    parts = [entry.shape, views.short_name(k.name, 56), f"{k.speedup:.2f}x" if k.speedup else ""]
    if k.launches and k.baseline:
        parts += [f"{k.launches} launches of " * (k.launches > 1) + f"{k.baseline.timing.median_us:.1f} µs before"]
    parts += ["" if k.launches else f"unused ({k.code_shape})"]
    return {"name": k.name, "label": " · ".join(filter(None, parts))}


def _json(value: Any) -> Any:
    """Numbers that JavaScript holds exactly stay numbers. The rest read as they do in Python."""
    exact = (type(value) is int and abs(value) < 2**53) or (type(value) is float and math.isfinite(value))
    return value if exact or value is None else str(value)


def _trials(entry: _Entry) -> dict[str, Any]:
    k, record = entry.kernel, entry.tuning.record
    parameters = list(dict.fromkeys(name for trial in k.trials for name in trial.config))
    rows = [{**views.trial_row(trial, parameters), "variant": trial.variant} for trial in k.trials]
    finals = [(entry.place(f.variant, f.config), f) for f in k.finalists]
    kept = dict.fromkeys([*record.passes, *(change.name for change in record.changes if change.kept)])
    changes = f"The whole step's figures include the passes and settings that it keeps: {', '.join(kept)}."
    return {
        "origin": f"{views.origin(record)}.",
        "notes": [k.explanation, *[changes] * bool(kept), *record.notes],
        "columns": list(rows[0]),
        "parameters": list(rows[0])[: len(parameters)],
        "rows": [[_json(value) for value in row.values()] for row in rows],
        "variants": entry.variants,
        "winner": entry.winner,
        "default": entry.default,
        "reference": entry.reference,
        "defaultName": views.default_name(record),
        "finalists": [[at, f.timing.median_us, f.timing.spread_us, f in k.ties] for at, f in finals],
        "winnerCode": pasting.winner_code(record, k),
        "assembly": record.basis in ("measured", "compiled"),
    }


def _sources(entry: _Entry, variant: int) -> dict[str, Any]:
    names = entry.variants[variant], entry.kernel.trials[entry.reference].variant
    if missing := [name for name in names if not entry.source(name)]:
        return {"rows": [], "note": f"This tuning does not hold the source of the variant {missing[0]}."}
    left, right = (stages.numbered(entry.source(name)) for name in names)
    return {"rows": stages.aligned(left, right), "copies": [pasting.definitions(entry.source(name)) for name in names]}


def _assemble(entry: _Entry, trial: Trial, stage: str) -> str:
    """In a child, since a config that failed in the search may abort the compiler again."""
    from toolkit._seam.triton.binaries import output_of
    from toolkit.kernels import binaries
    from toolkit.processes import isolated

    def work() -> str:
        if (compiled := entry.tuning.binary(entry.kernel, trial)) is None:
            why = "a file holds none" if trial.registers is not None else trial.reason or trial.status
            raise ToolkitError(f"This config has no binary:\n{why}")
        return (binaries.assembly if stage == "ptx" else binaries.sass)(output_of(compiled))

    return isolated(work)
