"""Holding a pass to eager PyTorch in float64: quickly, with its graph run by AOTAutograd alone, or in the emulator."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import toolkit as tk
from toolkit import passes
from toolkit.numerics.closeness import allowed_error
from toolkit.numerics.distances import relative_difference
from toolkit.passes.applying import planned


def randn(*shape, dtype=torch.float64, grad=True):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


class Traced:
    """`fn` after some pre-grad passes, with no code generated. It has the outcomes and graphs of each compilation."""

    def __init__(self, fn, names, dynamic=False):
        self.outcomes, self.graphs = [], []
        aot_eager = torch._dynamo.lookup_backend("aot_eager")

        def backend(module, inputs):
            for each in planned(names):
                parts = [part for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
                self.outcomes += [each(part.graph) for part in reversed(parts)]
            self.graphs.append(module.graph)
            return aot_eager(module, inputs)

        torch._dynamo.reset()
        self.call = torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)

    @property
    def matches(self):
        assert not (problems := [each.problems for each in self.outcomes if each.problems]), problems
        return sum(each.matches for each in self.outcomes)


def results(fn, args, wide=False, ones=False):
    """The outputs and the gradients of a call on copies. Each output is seeded with fixed, uneven values, or ones."""

    def copy(t):
        dtype = torch.float64 if wide and t.is_floating_point() else t.dtype
        memory = t.new_empty(0).set_(t.untyped_storage()).to(dtype, copy=True)
        return memory.as_strided(t.shape, t.stride(), t.storage_offset()).detach().requires_grad_(t.requires_grad)

    args = tree_map_only(torch.Tensor, copy, args)
    outputs = tree_leaves(fn(*args))
    ends, leaves = ([t for t in tree_leaves(each) if getattr(t, "requires_grad", False)] for each in (outputs, args))
    seeds = [(torch.arange(t.numel()) * 7 % 9 - 3).div(4).view(t.shape).to(t) for t in ends]
    seeds = [*map(torch.ones_like, ends)] if ones else seeds
    return [*outputs, *(torch.autograd.grad(ends, leaves, seeds, allow_unused=True) if ends else ())]


def assert_same(got, expected):
    assert [each is None for each in got] == [each is None for each in expected]
    for ours, theirs in zip(got, expected, strict=True):
        if ours is not None:
            torch.testing.assert_close(ours, theirs, equal_nan=True)


def check(name, fn, *args, matches=1, dynamic=False, then=None):
    """The pass matches so often, and changes no output and no gradient. `then` are other arguments for that graph."""
    traced = Traced(fn, [name] if isinstance(name, (str, passes.Pass)) else name, dynamic)
    assert_same(results(traced.call, args), results(fn, args))
    assert traced.matches == matches, traced.outcomes
    if then is not None:
        graphs = len(traced.graphs)
        assert_same(results(traced.call, then), results(fn, then))
        assert len(traced.graphs) == graphs, "it was compiled again"
    return traced


def assert_accurate(got, fn, args, ones=False):
    """The accuracy rule: no result lies much further from float64 than that of eager PyTorch in the same dtypes."""
    exact, plain = results(fn, args, True, ones), results(fn, args, False, ones)
    for position, (ours, theirs, truth) in enumerate(zip(got, plain, exact, strict=True)):
        assert ours.dtype == theirs.dtype, f"result {position}"
        # A single number's error is luck, so it is allowed one rounding to bfloat16.
        floor = 0 if ours.numel() > 1 else 2e-3
        allowed = max(allowed_error(ours.dtype, relative_difference([theirs], [truth]), 0), floor)
        assert relative_difference([ours], [truth]) <= allowed, f"result {position}"


def check_accuracy(name, fn, *args, matches=1):
    traced = Traced(fn, [name])
    assert_accurate(results(traced.call, args), fn, args)
    assert traced.matches == matches


def _as_leaf(t):
    return (
        torch.nn.Parameter(t.detach())
        if isinstance(t, torch.nn.Parameter)
        else t.detach().requires_grad_(t.requires_grad)
    )


def check_emulated(names, fn, *args, dynamic=False):
    """The accuracy rule on the kernels that Inductor generates for an H100. Returns the matches."""
    fast = passes.apply(fn, names)
    copies = tree_map_only(torch.Tensor, _as_leaf, args)
    leaves = [t for t in tree_leaves(copies) if getattr(t, "requires_grad", False)]
    outputs = tree_leaves(tk.emulate(fast, *copies, target="h100", backward=bool(leaves), dynamic=dynamic))
    assert_accurate([*outputs, *(leaf.grad for leaf in leaves)], fn, args, ones=True)
    assert not any(each.problems for each in fast.pass_report.outcomes), fast
    return fast.matches
