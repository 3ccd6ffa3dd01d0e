"""Inductor's choice among ATen and its templates, for each matmul, convolution and flex attention."""

from collections.abc import Callable
from typing import Any

from torch._inductor import config, ir, select_algorithm

from toolkit._seam.inductor.watching.origins import Origins
from toolkit.patching import Patches
from toolkit.records.compilation import Candidate
from toolkit.records.drafts import ChoiceDraft, GraphDraft

_BACKENDS = {"ExternKernelCaller": "ATen", "TritonTemplateCaller": "Triton", "CppTemplateCaller": "C++"}


def watch_choices(patches: Patches, origins: Origins, draft: Callable[[], GraphDraft]) -> None:
    """Add a ChoiceDraft to the current graph for each choice."""
    selector = select_algorithm.AlgorithmSelectorCache
    places: dict[Any, tuple[ChoiceDraft, int]] = {}

    @patches.around(selector, "__call__")
    def select(original: Any, self: Any, name: str, choices: Any, *args: Any, **kwargs: Any) -> Any:
        candidates = [_candidate(number, caller) for number, caller in enumerate(choices)]
        templates_on = bool(config.max_autotune or config.max_autotune_gemm)
        draft().choices.append(choice := ChoiceDraft(name, origins.being_lowered(), candidates, templates_on))
        places.update({caller: (choice, number) for number, caller in enumerate(choices)})
        return original(self, name, choices, *args, **kwargs)

    @patches.around(selector, "do_autotuning")
    def time(original: Any, *args: Any, **kwargs: Any) -> Any:
        timings = original(*args, **kwargs)
        for caller in filter(places.__contains__, timings):
            choice, number = places[caller]
            choice.timings_ms[number] = timings[caller]
        return timings

    @patches.around(ir.MultiTemplateBuffer, "finalize_as_triton_caller")
    def settle(original: Any, buffer: Any, caller: Any) -> None:
        if caller in places:  # with an epilogue, another template than the fastest may win
            choice, number = places[caller]
            choice.settled = number
        original(buffer, caller)


def _candidate(number: int, caller: Any) -> Candidate:
    kind = next((_BACKENDS[c.__name__] for c in type(caller).__mro__ if c.__name__ in _BACKENDS), None)
    backend = kind or type(caller).__name__.removesuffix("Caller").removesuffix("Template")
    name = caller.name if backend == "ATen" else f"{backend.lower()} {number}"  # Inductor counts per process
    return Candidate(name, backend, caller.description or "")
