"""The graphs that Dynamo hands to Inductor, the wrappers that they become, and the breaks between them."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo import symbolic_convert
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._inductor import async_compile, compile_fx, config, graph, output_code
from torch._inductor.codegen import multi_kernel

from toolkit._seam.inductor.watching.names import users_name
from toolkit.errors import ToolkitError
from toolkit.patching import Patches


def watch_graphs(patches: Patches, around_frame: Callable[[fx.GraphModule], Any]) -> None:
    """The context manager `around_frame(module)` is entered for each of Dynamo's graphs.

    It yields another, `around_graph(aten, is_backward, input_names)`, for the forward and the backward ATen graph.
    That one yields a function that wraps the compiled graph's callable.
    """

    @patches.around(compile_fx, "_compile_fx_main")
    def compile_frame(original: Any, module: Any, inputs: Any, inner_compile: Any, *args: Any, **kwargs: Any) -> Any:
        if config.cpp_wrapper or config.fx_wrapper:
            raise ToolkitError(
                "inspect reads Inductor's Python wrapper. Turn the cpp_wrapper or fx_wrapper option off."
            )
        names = [_users_name(node) for node in module.graph.find_nodes(op="placeholder")]

        def compile_graph(aten: Any, *more: Any, **options: Any) -> Any:
            with around_graph(aten, bool(options.get("is_backward")), _input_names(aten, names)) as wrap:
                output = inner_compile(aten, *more, **options)
            if isinstance(output, output_code.CompiledFxGraph):  # Inductor hands a graph with no ops back as it is
                output.current_callable = wrap(output.current_callable)
            return output

        with around_frame(module) as around_graph:
            return original(module, inputs, compile_graph, *args, **kwargs)


def _users_name(placeholder: Any) -> str:
    """A graph that did not come from Dynamo, such as an exported one, has no sources."""
    source = getattr(placeholder, "_dynamo_source", None) or getattr(placeholder.meta.get("grapharg"), "source", None)
    return users_name(source.name if source is not None else placeholder.name)


def _input_names(aten: Any, names: list[str]) -> dict[str, str]:
    inputs = {node.name: node.meta.get("desc") for node in aten.graph.find_nodes(op="placeholder")}
    return {name: names[at.idx] for name, at in inputs.items() if type(at) is PlainAOTInput and at.idx < len(names)}


def watch_wrappers(patches: Patches, report: Callable[[fx.GraphModule, str, dict[str, Any]], None]) -> None:
    """Reports the graph that was lowered, its wrapper's text, and the loaded wrapper's globals."""

    @patches.around(graph.GraphLowering, "_compile_to_module_lines")
    def load(original: Any, lowering: Any, code: Any) -> Any:
        module = original(lowering, code)
        report(lowering.module, code.value, vars(module))
        return module


def skip_cpp_builds(patches: Patches) -> None:
    """Wrappers load with C++ kernels that do nothing."""
    patches.set(async_compile.AsyncCompile, cpp_pybinding=lambda *args, **kwargs: lambda *buffers: None)


def fastest_alternatives(wrapper_globals: dict[str, Any]) -> set[str]:
    """The kernels that a GPU picked under `triton.multi_kernel`."""
    calls = [value for value in wrapper_globals.values() if isinstance(value, multi_kernel.MultiKernelCall)]
    return {call.kernels[call.picked_kernel].fn.__name__ for call in calls if call.picked_kernel}


def watch_breaks(patches: Patches, report: Callable[[str, str, list[Any]], None]) -> None:
    """Reports each graph break's reason, Dynamo's explanation, and the user's stack."""

    @patches.around(symbolic_convert.InstructionTranslatorBase, "log_graph_break")
    def log(original: Any, *args: Any, **kwargs: Any) -> Any:
        # Several classes of error break a graph, and not all of them have a stack, a type and a message.
        error = inspect.signature(original).bind(*args, **kwargs).arguments["exc"]
        stack = getattr(error, "real_stack", None) or torch._guards.TracingContext.extract_stack()
        text = str(getattr(error, "msg", error))
        explanation = re.search(r"Explanation: (.*)", text)
        reason = getattr(error, "gb_type", None) or text.strip().partition("\n")[0][:200]
        report(reason, explanation[1] if explanation else "", stack)
        return original(*args, **kwargs)
