"""Inductor as a backend: its options, heuristics and slots for passes, and the wrappers that it loads."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._dynamo.utils import counters
from torch._functorch import partitioners
from torch._inductor import codecache, compile_fx, config, ir
from torch._inductor.choices import InductorChoices
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V

from toolkit.errors import SeamError, ToolkitError
from toolkit.patching import Patches

_NOTE = "toolkit note "
# A key of a joint graph's `meta`. Under a memory budget, the partitioner saves such a node before any other.
SAVE_FIRST = "toolkit_save_first"
PASS_SLOTS = {
    "pre_grad": "pre_grad_custom_pass",
    "joint": "joint_custom_post_pass",
    "post_grad": "post_grad_custom_post_pass",
}


class Choices(InductorChoices):
    """See `plan.Heuristics`. With `matmuls`, max-autotune has one candidate for a template, and times nothing."""

    def __init__(self, split_scale: float, matmuls: Mapping[Any, Mapping[str, Any]] | None) -> None:
        super().__init__()
        self.split_scale, self.matmuls = split_scale, matmuls

    def reduction_split_factor(self, device: Any, length: int, results: int, *args: Any, **kwargs: Any) -> int:
        factor = super().reduction_split_factor(device, length, results, *args, **kwargs)
        if self.split_scale == 1 or not (factor > 1 or (results <= 1024 and length >= 4096)):
            return factor
        scaled = int(factor * self.split_scale)
        return max(1, min(scaled, length // 64) if self.split_scale > 1 else scaled)

    def get_flex_attention_fwd_configs(self, *args: Any, **kwargs: Any) -> Any:
        with config.patch(max_autotune=config.max_autotune and self.matmuls is None):
            return super().get_flex_attention_fwd_configs(*args, **kwargs)

    def get_flex_attention_bwd_configs(self, *args: Any, **kwargs: Any) -> Any:
        with config.patch(max_autotune=config.max_autotune and self.matmuls is None):
            return super().get_flex_attention_bwd_configs(*args, **kwargs)

    def _finalize_template_configs(self, choices: Any, inputs: Any, *args: Any, **kwargs: Any) -> list[Any]:
        candidates = super()._finalize_template_configs(choices, inputs, *args, **kwargs)
        if self.matmuls is None or not hasattr(inputs, "mnk_hinted"):  # the inputs of a convolution have none
            return candidates
        if picked := self.matmuls.get(tuple(inputs.mnk_hinted())):
            return [c for c in candidates if picked.items() <= c.params.to_kwargs().items()][:1] or candidates
        return [c for c in candidates if c.template.uid.startswith("aten::")][:1] or candidates


def check_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Inductor's options, with "mode" spelled out, or an error that names the one that is wrong."""
    if not isinstance(options, (Mapping, type(None))):
        raise ToolkitError(f"options is a {type(options).__name__}. Pass a dict such as {{'max_autotune': True}}.")
    given = dict(options or {})
    try:
        return dict(torch._TorchCompileInductorWrapper(given.pop("mode", None), given, None).config)
    except (RuntimeError, AttributeError) as error:
        reason = str(error).split(", known options")[0][:200]
        raise ToolkitError(f"{reason}. See torch._inductor.list_options() for what options= takes.") from None


def change_options(patches: Patches, change: Callable[[dict[str, Any], Any, Sequence[Any]], dict[str, Any]]) -> None:
    """Whatever Inductor compiles gets `change(its own options, its graph module, its inputs)` as its options."""
    applying: list[bool] = []

    @patches.around(compile_fx, "compile_fx")
    def changed(original: Any, module: Any, inputs: Any, *args: Any, config_patches: Any = None, **kwargs: Any) -> Any:
        if applying:  # compile_fx calls itself once it has applied the options
            return original(module, inputs, *args, config_patches=config_patches, **kwargs)
        options = change(config_patches or {}, module, inputs)
        applying.append(True)
        try:
            return original(module, inputs, *args, config_patches=options, **kwargs)
        finally:
            applying.pop()


def lay_over(patches: Patches, options: Mapping[str, Any]) -> None:
    """Whatever Inductor compiles gets `options` on top of its own. A plan's passes include those of `options`."""

    def with_options(own: dict[str, Any], module: Any, inputs: Sequence[Any]) -> dict[str, Any]:
        passes = {name: value for name, value in own.items() if isinstance(value, SlotPasses)}
        return {**own, **options, **passes}

    change_options(patches, with_options)


class NamedPass(NamedTuple):
    stage: str
    name: str
    run: Callable[[torch.fx.Graph], None]


class SlotPasses(CustomGraphPass):
    """The user's own passes in a slot, then a plan's. `digest()` is asked for whenever Inductor makes a key."""

    def __init__(self, users: Sequence[Any], ours: Sequence[NamedPass], digest: Callable[[], str]) -> None:
        self.users, self.ours, self.digest = users, ours, digest

    def __call__(self, graph: torch.fx.Graph) -> None:
        for each in self.users:
            each(graph)
        for each in self.ours:
            self.run(each, graph)

    def run(self, each: NamedPass, graph: torch.fx.Graph) -> None:
        """A method of its own, so that `tk.inspect` can watch each pass."""
        each.run(graph)

    def uuid(self) -> Any:
        """None turns the caches off, as a pass of the user's does if it has no identity."""
        known = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.users]
        return None if None in known else repr([*known, self.digest()])

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.digest(),)  # Inductor pickles its options into a cache key

    def __deepcopy__(self, memo: Any) -> "SlotPasses":
        return self


def with_passes(options: Mapping[str, Any], passes: Sequence[NamedPass], digest: Callable[[], str]) -> dict[str, Any]:
    """The options with each pass in Inductor's slot for its stage.

    Only the last stage lies behind Inductor's graph cache, so only its slot puts `digest()` in the keys. Passes of the
    last two stages need a `Backend`: a hit in AOTAutograd's cache would skip them.
    """
    options = dict(options)
    for stage, slot in PASS_SLOTS.items():
        if ours := [each for each in passes if each.stage == stage]:
            users = options.get(slot, getattr(config, slot)) or ()
            users = users if isinstance(users, (tuple, list)) else (users,)
            options[slot] = SlotPasses(users, ours, digest if stage == "post_grad" else str)
            if stage == "pre_grad" and hasattr(config, "pre_grad_pass_timing"):  # else it always runs before the caches
                options["pre_grad_pass_timing"] = "early"
    return options


def keep_viewed_layouts(patches: Patches) -> None:
    """Inductor takes a view's strides from a padded buffer that it may yet lay out in another order.

    The view then reads wrong elements, or past the end. Passes change layouts, and must not run into that.
    """

    @patches.around(ir.View, "create")
    def create(original: Any, *args: Any, **kwargs: Any) -> Any:
        view = original(*args, **kwargs)
        buffer = getattr(view.data, "data", None) if isinstance(view, ir.ReinterpretView) else None
        if isinstance(buffer, ir.ComputedBuffer) and isinstance(buffer.layout, ir.FlexibleLayout):
            buffer.freeze_layout()
        return view


@contextmanager
def saving_first() -> Iterator[None]:
    """Gives `SAVE_FIRST` its meaning. torch's own `MUST_SAVE` would not count towards the budget."""
    with Patches() as patches:

        @patches.around(partitioners, "estimate_runtime")
        def weighted(original: Any, node: Any) -> float:
            return original(node) * (1000 if node.meta.get(SAVE_FIRST) else 1)

        yield


def note_in_cache(text: str) -> None:
    """From a post-grad pass: keep text with the graph, for `Backend.on_note` to get now and at each cache hit.

    Inductor stores with a graph what its counters gained while it was compiled.
    """
    counters["inductor"][f"{_NOTE}{uuid.uuid4().hex} {text}"] += 1


class Wrapper:
    """The module that runs one graph. It calls `kernel.run(...)` on its globals, which `launch` can replace.

    Kernels are shared between compilations, but each load of a wrapper makes a new module, from the disk cache too.
    So a replacement holds for this compilation alone, and adds nothing to a call.
    """

    def __init__(self, names: dict[str, Any], is_backward: bool) -> None:
        self._names, self.is_backward = names, is_backward
        self.kernels = {name: value for name, value in names.items() if isinstance(value, CachingAutotuner)}

    @property
    def launched(self) -> dict[str, Any]:
        """What stands in the place of each of Inductor's `kernels` now."""
        return {name: self._names[name] for name in self.kernels}

    def launch(self, kernels: Mapping[str, Any]) -> None:
        self._names.update(kernels)


def hides_launches(options: Mapping[str, Any]) -> str:
    """The option by which no Python launches the kernels, if one is on. AOTInductor launches each once from Python."""
    on = (name for name in ("cpp_wrapper", "fx_wrapper") if options.get(name, getattr(config, name)))
    return "" if V.aot_compilation else next(on, "")


@dataclass(eq=False)
class Backend:
    """Inductor, with `on_inputs` told of each forward graph's real inputs and `on_wrapper` of each wrapper.

    `options()` is asked for each graph, so that it sees the passes that the user has put in Inductor's config by then.
    `choices` replaces Inductor's heuristics, and `digest` then enters the cache keys. `on_note` is for `note_in_cache`.
    """

    options: Callable[[], dict[str, Any]]
    choices: Any
    digest: str
    on_note: Callable[[str], None]
    on_inputs: Callable[[Sequence[Any]], None] | None = None
    on_wrapper: Callable[[Wrapper], None] | None = None
    inner: Callable[..., Any] | None = None  # the `inner_compile` of a caller that brings its own
    compiler_name = __name__ = "toolkit"

    def __post_init__(self) -> None:
        if self.on_wrapper and (option := hides_launches(self.options())):
            raise ToolkitError(f"With {option} on, launches do not pass through Python. Turn it off to tune.")

    def __call__(self, graph: Any, inputs: Sequence[Any]) -> Any:
        if self.on_inputs:
            self.on_inputs(inputs)
        # A hit in this cache would skip `lower`. Inductor's own graph cache lies inside it, and stays on.
        with (
            torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
            saving_first(),
        ):
            return compile_fx.compile_fx(graph, inputs, inner_compile=self.lower, config_patches=self.options())

    def reset(self) -> None:
        """`torch.compiler.reset()` frees the CUDA graphs of each backend."""
        torch._TorchCompileInductorWrapper(None, self.options(), None).reset()

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        """Inductor's `inner_compile`: from a forward or backward graph to its loaded wrapper."""
        loaded_before = {id(module) for module in codecache.PyCodeCache.modules}
        with Patches() as stack:
            keep_viewed_layouts(stack)
            if self.choices:  # a thread reads the option `inductor_choices_class` only once
                stack.enter_context(V.set_choices_handler(self.choices))
                settings: Any = torch.compiler.config
                stack.enter_context(settings.patch(cache_key_tag=settings.cache_key_tag + self.digest))
            compiled = (self.inner or compile_fx.compile_fx_inner)(*args, **kwargs)
        for note in [key for key in getattr(compiled, "counter_deltas", ()) if key.startswith(_NOTE)]:
            del counters["inductor"][note]
            self.on_note(note.removeprefix(_NOTE).partition(" ")[2])
        if self.on_wrapper is None:
            return compiled
        if not isinstance(compiled, CompiledFxGraph):
            if any(node.op.startswith("call_") for node in args[0].graph.nodes):
                raise SeamError(f"Inductor gave a {type(compiled).__name__} for this graph. Use a supported torch.")
            return compiled  # a graph with nothing to compute has no wrapper
        new = [m for m in codecache.PyCodeCache.modules if id(m) not in loaded_before and m.key == compiled.cache_key]
        if not new:
            raise SeamError("Inductor loaded no new wrapper for this graph, so its kernels cannot be replaced.")
        self.on_wrapper(Wrapper(vars(new[-1]), bool(kwargs.get("is_backward"))))
        return compiled
