"""Tunings that were never timed, whose effect a test can see in the values."""

import torch

from toolkit import machine, passes
from toolkit.autotune.shippable import Shippable
from toolkit.compiler.plan import Plan, TunedPlan
from toolkit.passes.applying import planned


class Planned(Shippable):
    """A tuning of this machine that holds these passes and options, and no kernel."""

    def __init__(self, *chosen, name="model", **options):
        self.tuned = TunedPlan(Plan(options, passes=planned(chosen)), machine.platform_here(), frozenset(), True, name)

    def tuned_plan(self):
        return self.tuned


def replacing(stage, before, after):
    """A pass that puts one op in the place of another."""

    @passes.graph_pass(stage=stage, name=f"{before.__name__} to {after.__name__}")
    def replace(graph):
        nodes = graph.find_nodes(op="call_function", target=before)
        for node in nodes:
            node.target = after
        return len(nodes)

    return replace


@passes.graph_pass(stage="pre_grad")
def transpose_first(graph):
    """`mm(a, b)` becomes `mm(a.t(), b)`. It is easy to tell, and needs no C++ compiler."""
    nodes = graph.find_nodes(op="call_function", target=torch.mm)
    for node in nodes:
        with graph.inserting_before(node):
            node.update_arg(0, graph.call_function(torch.t, node.args[:1]))
    return len(nodes)
