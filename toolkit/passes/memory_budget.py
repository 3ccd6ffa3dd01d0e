"""The partitioner's activation memory budget as a pass, so that a plan and a saved tuning can hold it."""

import re

from torch.fx import Graph

from toolkit.passes.definition import Pass

_NAME = "activation_memory_budget"


def budget_name(share: float) -> str:
    """The name of the pass that keeps this share of the saved activations, and computes the rest again."""
    return f"{_NAME}={share:.2f}"


def budget_named(name: str) -> Pass | None:
    if not (found := re.fullmatch(rf"{_NAME}=(0(\.\d+)?|1(\.0+)?)", name)):
        return None
    share = float(found[1])

    def set_budget(graph: Graph) -> int:
        if not any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder")):
            return 0
        graph.output_node().meta["memory_budget"] = share  # the partitioner prefers it to its config
        return 1

    return Pass(set_budget, "joint", name)
