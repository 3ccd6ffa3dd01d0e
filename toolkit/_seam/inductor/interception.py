"""Putting a `Backend` under compilations that someone else starts: a trainer's `torch.compile`, or AOTInductor."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch._inductor import async_compile, codecache, compile_fx
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.virtualized import V

from toolkit._seam.inductor.backend import Backend, Wrapper, hides_launches, saving_first
from toolkit.patching import Patches


class _Compiling(threading.local):
    """`hits` has the wrappers that came out of a cache, while this thread is inside `compile_fx`."""

    hits: list[Wrapper] | None = None


_compiling = _Compiling()


def intercept(
    patches: Patches, backend_for: Callable[[Mapping[str, Any]], Backend | None], refuse: Callable[[str], None]
) -> None:
    """Each graph compiles with `backend_for(its own options)`, whose digest must cover the passes of every stage.

    AOTAutograd's cache stays on, as it saves most of a warm start. `refuse` is told why a graph was left as it is.
    """

    @patches.around(CompiledFxGraph, "after_deserialization")
    def note_hit(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        path = original(graph, *args, **kwargs)
        if _compiling.hits is not None:
            module = next(each for each in reversed(codecache.PyCodeCache.modules) if each.key == graph.cache_key)
            _compiling.hits.append(Wrapper(vars(module), bool(graph.fx_kwargs.get("is_backward"))))
        return path

    @patches.around(compile_fx, "compile_fx")
    def with_backend(original: Any, graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs |= dict(zip(("inner_compile", "config_patches", "decompositions"), args, strict=False))
        inner, own = kwargs.get("inner_compile"), kwargs.get("config_patches") or {}
        if _compiling.hits is not None:  # compile_fx calls itself once it has applied the options
            return original(graph, inputs, **kwargs)
        _compiling.hits = []
        try:
            if getattr(getattr(inner, "__self__", None), "on_wrapper", None):
                backend = None  # a Backend that replaces kernels by a plan of its own
            elif option := hides_launches(own):
                backend = None
                refuse(f"with {option} on, launches do not pass through Python")
            else:
                backend = backend_for(own)
            if backend is None:
                return original(graph, inputs, **kwargs)
            run = _ahead_of_time if V.aot_compilation else _just_in_time
            return run(replace(backend, inner=inner), lambda **ours: original(graph, inputs, **(kwargs | ours)))
        finally:
            _compiling.hits = None


def allow_in_cache(node: torch.fx.Node) -> None:
    """AOTAutograd caches no graph that calls an unknown function. The backend's digest must cover this one's code."""
    node.meta.update(is_wrapped=True, user_cache_hash="in the backend's digest")


def _just_in_time(backend: Backend, compile: Callable[..., Any]) -> Any:
    hits, settings = _compiling.hits, torch.compiler.config
    assert hits is not None and backend.on_wrapper

    def lower(*args: Any, **kwargs: Any) -> Any:
        known = len(hits)
        compiled = backend.lower(*args, **kwargs)
        del hits[known:]  # a hit in Inductor's own cache, which the backend has seen
        return compiled

    with settings.patch(cache_key_tag=settings.cache_key_tag + backend.digest), saving_first():  # type: ignore[attr-defined]
        compiled = compile(inner_compile=lower, config_patches=backend.options())
    for wrapper in hits:
        backend.on_wrapper(wrapper)
    return compiled


def _ahead_of_time(backend: Backend, compile: Callable[..., Any]) -> Any:
    assert backend.on_wrapper
    with Patches() as patches:
        on_autotune_block(patches, backend.on_wrapper)
        options = {**backend.options(), "triton.cudagraphs": False}
        if torch.cuda.is_available():
            options["triton.autotune_at_compile_time"] = True
        compiled = compile(inner_compile=replace(backend, on_wrapper=None).lower, config_patches=options)
    backend.on_wrapper(Wrapper({}, False))  # a graph with no Triton kernel has no such block
    return compiled


def on_autotune_block(patches: Patches, on_wrapper: Callable[[Wrapper], None]) -> None:
    """AOTInductor launches each kernel once from a block of Python, and packages the binary and grid that ran."""

    @patches.around(PythonWrapperCodegen, "generate_and_run_autotune_block")
    def run_block(original: Any, *args: Any) -> None:
        with Patches() as inside:

            @inside.around(async_compile.AsyncCompile, "wait")
            def kernels_defined(wait: Any, compiler: Any, names: dict[str, Any]) -> None:
                wait(compiler, names)
                on_wrapper(Wrapper(names, False))

            original(*args)
