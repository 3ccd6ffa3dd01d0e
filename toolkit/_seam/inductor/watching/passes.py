"""Inductor's graph passes, through the observer that it puts around each, and the patterns that match in them."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch._inductor import compile_fx, pattern_matcher
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

from toolkit._seam.inductor import backend
from toolkit.patching import Patches

_STAGES = {
    "_recursive_pre_grad_passes": "pre-grad",
    "_recursive_joint_graph_passes": "joint",
    "_recursive_post_grad_passes": "post-grad",
}


def watch_passes(
    patches: Patches,
    around_stage: Callable[[Any, fx.GraphModule], Any],
    before_pass: Callable[[fx.GraphModule], None],
    after_pass: Callable[[fx.GraphModule, str], None],
    on_pattern: Callable[[Any, str], None],
) -> None:
    """`around_stage(stage, module)` is a context manager. The last two callbacks get a module and a name."""
    for function, stage in _STAGES.items():

        @patches.around(compile_fx, function)
        def run_stage(original: Any, module: Any, *args: Any, stage: str = stage, **kwargs: Any) -> Any:
            with around_stage(stage, module):
                return original(module, *args, **kwargs)

    @patches.around(GraphTransformObserver, "__enter__")
    def enter(original: Any, observer: Any) -> Any:
        before_pass(observer.gm)
        return original(observer)

    @patches.around(GraphTransformObserver, "__exit__")
    def leave(original: Any, observer: Any, *exception: Any) -> Any:
        after_pass(observer.gm, observer.passname)
        return original(observer, *exception)

    @patches.around(backend.SlotPasses, "run")
    def run_one(original: Any, passes: Any, each: backend.NamedPass, graph: Any) -> None:
        """Inductor takes a whole slot for one pass. Here that one pauses for each of a plan's passes."""
        after_pass(graph.owning_module, backend.PASS_SLOTS[each.stage])
        before_pass(graph.owning_module)
        original(passes, each, graph)
        after_pass(graph.owning_module, each.name)
        before_pass(graph.owning_module)

    for kind in ("LoweringPatternEntry", "GraphPatternEntry", "ReplacementPatternEntry"):

        @patches.around(getattr(pattern_matcher, kind), "apply")
        def apply(original: Any, entry: Any, match: Any, graph: fx.Graph, node: fx.Node) -> Any:
            on_pattern(graph.owning_module, _pattern_name(entry))
            return original(entry, match, graph, node)


def _pattern_name(entry: Any) -> str:
    if not isinstance(entry, pattern_matcher.ReplacementPatternEntry):
        return getattr(entry.handler, "__name__", "pattern")
    # A replacement is known to the closure that checks it. Only newer versions also give the entry a name.
    check = entry.extra_check
    held = dict(zip(check.__code__.co_freevars, check.__closure__ or (), strict=True))
    replacement = held["replace_fn"].cell_contents if "replace_fn" in held else None
    name = getattr(replacement, "__name__", None) or getattr(entry, "pattern_name", None) or "replacement"
    is_padding = getattr(replacement, "__module__", "").endswith("pad_mm")
    return f"pad_{name.removesuffix('_replace')}" if is_padding else name
