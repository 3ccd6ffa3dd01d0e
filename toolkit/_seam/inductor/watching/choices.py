"""Inductor's choice among ATen and its templates, for each matmul, convolution and flex attention."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch._inductor import config, ir, select_algorithm

from toolkit._seam.inductor.watching.draft import GraphDraft
from toolkit._seam.inductor.watching.origins import Origins
from toolkit._seam.patching import Patches
from toolkit.records.compilation import Candidate, Choice

_BACKENDS = {"ExternKernelCaller": "ATen", "TritonTemplateCaller": "Triton", "CppTemplateCaller": "C++"}


@dataclass
class Selection:
    op: str
    node: Any
    callers: list[Any]
    templates_on: bool
    timings_ms: dict[Any, float] = field(default_factory=dict)
    settled: Any = None


def watch_choices(patches: Patches, known: Origins, draft: Callable[[], GraphDraft]) -> None:
    selector = select_algorithm.AlgorithmSelectorCache

    def owner(caller: Any) -> Selection | None:
        return next((s for s in reversed(draft().selections) if any(caller is c for c in s.callers)), None)

    @patches.around(selector, "__call__")
    def select(original: Any, self: Any, name: str, choices: Any, *args: Any, **kwargs: Any) -> Any:
        templates_on = bool(config.max_autotune or config.max_autotune_gemm)
        draft().selections.append(Selection(name, known.being_lowered(), list(choices), templates_on))
        return original(self, name, choices, *args, **kwargs)

    @patches.around(selector, "do_autotuning")
    def time(original: Any, *args: Any, **kwargs: Any) -> Any:
        timings = original(*args, **kwargs)
        if timings and (selection := owner(next(iter(timings)))):
            selection.timings_ms.update(timings)
        return timings

    @patches.around(ir.MultiTemplateBuffer, "finalize_as_triton_caller")
    def settle(original: Any, buffer: Any, caller: Any) -> None:
        if selection := owner(caller):  # with an epilogue, another template than the fastest may win
            selection.settled = caller
        original(buffer, caller)


def choice_record(selection: Selection, known: Origins, graph: str, timed: bool) -> Choice:
    callers, timings = selection.callers, selection.timings_ms
    winner = selection.settled or min(timings, key=timings.__getitem__, default=callers[0])

    def candidate(number: int, caller: Any) -> Candidate:
        kind = next((_BACKENDS[c.__name__] for c in type(caller).__mro__ if c.__name__ in _BACKENDS), None)
        backend = kind or type(caller).__name__.removesuffix("Caller").removesuffix("Template")
        time_ms = timings.get(caller, math.inf) if timed else math.inf
        name = caller.name if backend == "ATen" else f"{backend.lower()} {number}"  # Inductor counts per process
        return Candidate(name, backend, caller.description or "", time_ms * 1000 if math.isfinite(time_ms) else None)

    candidates = tuple(candidate(number, caller) for number, caller in enumerate(callers))
    chosen = candidates[next(number for number, caller in enumerate(callers) if caller is winner)]
    only_aten = all(c.backend == "ATen" for c in candidates)
    guessed = bool(timings) and not timed and len(callers) > 1
    if only_aten and not selection.templates_on:
        reason = "templates are candidates only with options={'max_autotune': True}"
    elif only_aten:
        reason = "fell back to ATen: no template of the enabled backends takes this shape, dtype, layout or GPU"
    elif len(callers) == 1:
        reason = "it is the only candidate"
    elif guessed:
        reason = "guessed: it is the first candidate, and a GPU would time them all"
    else:
        reason = "it was the fastest on the GPU" if timings else "chosen without timing, in deterministic mode"
    origin = known.known.get(selection.node)
    return Choice(
        selection.op, graph, origin, candidates, chosen, reason, guessed, only_aten and selection.templates_on
    )
