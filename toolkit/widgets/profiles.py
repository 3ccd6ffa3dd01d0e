"""A profile, as the explorer asks about it. What is asked about code goes to the explorer of its compilation."""

from collections.abc import Iterator
from typing import Any

from toolkit.profiler import Profile
from toolkit.records.profile import StepCall
from toolkit.views import profile as views
from toolkit.views import profile_rows
from toolkit.views.compilation import short_name
from toolkit.views.plain import cell, module_name, size
from toolkit.widgets.compilations import ExplorableCompilation
from toolkit.widgets.explorable import View


class ExplorableProfile:
    kind = "profile"

    def __init__(self, profile: Profile) -> None:
        self.result, self._code = profile, ExplorableCompilation(profile.compilation)
        self._graphs = {graph.name: place for place, graph in enumerate(profile.record.compilation.graphs)}
        self.kernel_at, self.act = self._code.kernel_at, self._code.act

    def title(self) -> str:
        return views.title(self.result.record)

    def summary_html(self) -> str:
        return self.result._repr_html_() or ""

    def place_of(self, kernel: int | str | None) -> int:
        if kernel is not None:
            return self._code.place_of(kernel)
        rows = profile_rows.time_rows(self.result.record, "kernel")
        return next((call.kernel for row in rows for call in row.calls if call.kernel is not None), -1)

    def answer(self, question: str) -> Any:
        p = self.result.record
        if question == "profile":
            return self._profile()
        if question == "overview":
            own = {"title": self.title(), "totals": views.totals(p), "note": views.method(p)}
            edited = ["The times are those of the original configs. A config that you edit is compiled, and not timed."]
            return self._code.answer(question) | own | {"notices": edited if self._code.edits() else []}
        return self._code.answer(question)

    def opening(self, view: View) -> Iterator[str]:
        yield "profile"
        yield from self._code.opening(view)

    def everything(self, sass: bool) -> Iterator[str]:
        yield "profile"
        yield from self._code.everything(sass)

    def _profile(self) -> dict[str, Any]:
        p = self.result.record
        whole = profile_rows.summed(p, "All modules", [call for call in p.calls if call.spans])
        modules = [self._row(whole) | {"rows": list(map(self._row, profile_rows.time_rows(p, "kernel")))}]
        for module in profile_rows.time_rows(p, "module"):
            if module.calls:
                rows = profile_rows.grouped_rows(p, module.calls, "kernel")
                modules.append(self._row(module) | {"rows": list(map(self._row, rows))})
        findings = [
            {"code": f.code, "stake": f.at_stake, "cause": f.cause, "advice": f.advice, "place": str(f.place or "")}
            | {"kernel": f.kernel or "", "graph": self._graphs.get(f.graph or "", -1)}
            for f in p.findings
        ]
        return {"unit": "estimated ms" if p.basis == "estimated" else "ms", "modules": modules, "findings": findings}

    def _row(self, row: profile_rows.TimeRow) -> dict[str, Any]:
        """It leads to the slowest of its calls."""
        call = max(row.calls, key=lambda call: call.time_us, default=None)
        figures = [cell(row.time_ms), cell(row.floor_ms), cell(row.lost_ms), cell(row.launches or None)]
        return {
            "name": row.name,
            "short": row.name if call is None or call.kernel is None or row.name != call.name else short_name(row.name),
            "figures": figures,
            "kernel": -1 if call is None or call.kernel is None else call.kernel,
            "graph": self._graphs.get(call.graph, -1) if call else -1,
            "place": str(call.site.place or "") if call else row.line,
            "facts": _facts(call) if call else [row.module] * bool(row.module),
        }


def _facts(call: StepCall) -> list[str]:
    work = call.work
    kernels = [span.name[:100] for span in call.spans if span.name != call.name]
    facts = [module_name(call.site.module), call.site.phase, f"{work.kind} {work.form}".strip()]
    facts += [f"{size(work.bytes)} a call"]
    facts += [f"{work.flops / 1e9:.3g} GFLOP"] * bool(work.flops)
    facts += [", ".join(dict.fromkeys(map(str, work.operands[:8])))]
    return list(filter(None, [*facts, *dict.fromkeys(kernels)]))
