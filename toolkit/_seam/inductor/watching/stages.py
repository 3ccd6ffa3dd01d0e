"""A graph on its way to Inductor's lowering: traced without decompositions, and between passes that share a slot."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import aot_autograd
from torch._inductor import compile_fx, decomposition, pattern_matcher
from torch._inductor.virtualized import V

from toolkit._seam.inductor import backend
from toolkit._seam.inductor.watching.passes import _pattern_name
from toolkit.patching import Patches

# The pass after which a graph is no longer functional.
FIRST_MUTATING_PASS = "reinplace_inplaceable_ops"


class _Traced(BaseException):
    """Stops AOTAutograd once it has a graph."""


def watch_frames(patches: Patches, compiled: Callable[[Sequence[Any]], None]) -> None:
    """`compiled(example_inputs)` is called after each of Dynamo's graphs, while `trace_joint` can be used."""

    @patches.around(compile_fx, "_compile_fx_main")
    def compile_frame(original: Any, module: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(module, inputs, *args, **kwargs)
        compiled(inputs)
        return result


def compile_backward_with_forward(patches: Patches) -> None:
    patches.enter_context(torch._functorch.config.patch(force_non_lazy_backward_lowering=True))


def trace_joint(
    module: fx.GraphModule, inputs: Sequence[Any], decomposes: Callable[[Any], bool]
) -> tuple[fx.GraphModule, int]:
    """Dynamo's graph in ATen ops with its backward pass, and the number of forward outputs.

    Its inputs and outputs are those of the joint graph that Inductor gets. Only the ops that `decomposes` names are.
    """

    def stop(joint: Any, *args: Any, num_fwd_outputs: int | None = None, **kwargs: Any) -> Any:
        raise _Traced(joint, len(joint.graph.output_node().args[0]) if num_fwd_outputs is None else num_fwd_outputs)

    table = {op: rule for op, rule in decomposition.select_decomp_table().items() if decomposes(op)}
    mode = torch._guards.detect_fake_mode(inputs)
    context = torch._guards.TracingContext(mode)  # AOTAutograd leaves facts there that the real graphs go by
    context.tensor_to_context = torch._guards.TracingContext.get().tensor_to_context
    try:
        with (
            torch._guards.tracing(context),
            enable_python_dispatcher(),
            V.set_fake_mode(mode),
        ):
            aot_autograd.aot_module_simplified(
                module, inputs, stop, partition_fn=stop, decompositions=table, keep_inference_input_mutations=True
            )
    except _Traced as traced:
        return traced.args
    raise AssertionError("AOTAutograd compiled nothing")


def watch_slots(patches: Patches, after_pass: Callable[[fx.Graph, Any], None]) -> None:
    """`after_pass(graph, the NamedPass)` follows each pass of a plan."""

    @patches.around(backend.SlotPasses, "run")
    def run(original: Any, passes: Any, each: backend.NamedPass, graph: fx.Graph) -> None:
        original(passes, each, graph)
        after_pass(graph, each)


def watch_patterns(patches: Patches, matched: Callable[[list[fx.Node], str], None]) -> None:
    """Reports the nodes and the name of each pattern, before it is applied.

    A pattern may leave a node that calls a lowering. Its `meta["toolkit_function"]` then computes the same in ATen ops.
    """
    for kind in ("LoweringPatternEntry", "GraphPatternEntry", "ReplacementPatternEntry"):

        @patches.around(getattr(pattern_matcher, kind), "apply")
        def apply(original: Any, entry: Any, match: Any, graph: fx.Graph, node: fx.Node) -> Any:
            matched(list(match.nodes), _pattern_name(entry))
            if not isinstance(entry, pattern_matcher.LoweringPatternEntry):
                return original(entry, match, graph, node)
            function, following = _matched_function(match, node), node.next
            original(entry, match, graph, node)
            following.prev.meta["toolkit_function"] = function


def _matched_function(match: Any, root: fx.Node) -> fx.GraphModule:
    """The matched nodes, as a function of the nodes among the match's arguments."""
    graph = fx.Graph()
    arguments: list[fx.Node] = []
    fx.node.map_arg((match.args, match.kwargs), arguments.append)
    copies = {node: graph.placeholder(f"x{number}") for number, node in enumerate(arguments)}

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    graph.output(copy(root))
    return fx.GraphModule({}, graph)


def schema_of(target: Any) -> Any:
    """None for what is no op of the dispatcher."""
    return getattr(target, "_schema", None)


def has_cpu_kernel(op: Any) -> bool:
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU")


def decomposition_of(op: Any) -> Any:
    """The function that Inductor traces in the place of an op, or None."""
    return decomposition.select_decomp_table().get(op)
