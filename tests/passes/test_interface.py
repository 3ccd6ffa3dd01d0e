"""Writing a pass: its stages, counts, cache keys and diff, and what becomes of a faulty one.

Most functions here are a lone matmul, which Inductor compiles quickly. The passes swap its operands.
"""

import copy
import pickle
import re
import warnings

import pytest
import torch
from torch._inductor import pattern_matcher

import toolkit as tk
from tests.passes.harness import Traced, check, randn
from toolkit import passes
from toolkit.errors import ToolkitWarning

aten = torch.ops.aten
A, B = torch.arange(4.0).view(2, 2), torch.tensor([[1.0, 5.0], [2.0, -1.0]])
STAGES = ["pre_grad", "joint", "post_grad"]
ORDER = [1, 0]


def product(a, b):
    return torch.mm(a, b)


def swap(graph):
    found = [node for node, _ in passes.calls(graph, "mm")]
    for node in found:
        node.args = tuple(node.args[k] for k in ORDER)
    return len(found)


def cache_hits():
    return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]


@pytest.mark.contract
@pytest.mark.parametrize("stage", STAGES)
def test_an_edit_reaches_warm_caches_and_a_hit_is_still_counted(stage, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    swapping, hits = passes.graph_pass(swap, stage=stage), []
    for order, expected in (([1, 0], B @ A), ([1, 0], B @ A), ([0, 0], A @ A)):
        fast, before = passes.apply(product, [swapping]), cache_hits()
        monkeypatch.setitem(globals(), "ORDER", order)
        assert torch.equal(fast(A, B), expected) and fast.matches == {"swap": 1}
        assert [place.text for place in fast.pass_report["swap"].places] == ["return torch.mm(a, b)"]
        hits.append(cache_hits() - before)
    assert hits == [0, 1, 0] and torch.equal(torch.compile(product)(A, B), A @ B)
    assert not [key for key in torch._dynamo.utils.counters["inductor"] if "toolkit" in key]


def test_a_digest_follows_code_and_closures():
    def digest(factor):
        return passes.graph_pass(lambda graph: factor).digest

    assert digest(1) == digest(1) != digest(2) != passes.graph_pass(lambda graph: 2).digest


@pytest.mark.contract
def test_inductors_pattern_matcher_works_and_is_never_stale():
    patterns = pattern_matcher.PatternMatcherPass()
    matching = passes.graph_pass(lambda graph: patterns.apply(graph), name="matching")
    assert torch.equal(passes.apply(product, [matching])(A, B), A @ B)
    pattern = pattern_matcher.CallFunction(aten.mm.default, pattern_matcher.Arg(), pattern_matcher.Arg())

    @pattern_matcher.register_graph_pattern(pattern, pass_dict=patterns)
    def swapped(match, a, b):
        match.replace_by_example(lambda a, b: b @ a, [a, b])

    fast = passes.apply(product, [matching])
    assert torch.equal(fast(A, B), B @ A) and fast.matches == {"matching": 1}


@pytest.mark.contract
def test_counts_add_up_over_graph_breaks_and_backward_graphs_but_not_over_recompiles():
    def broken(a, b):
        c = a @ b
        torch._dynamo.graph_break()
        return c @ b

    counting = passes.graph_pass(lambda graph: len([*passes.calls(graph, "mm")]), name="matmuls")
    fast = passes.apply(broken, [counting], dynamic=False)
    for rows in (2, 3):
        result = fast(torch.ones(rows, 2, requires_grad=True), B)
        assert fast.matches == {"matmuls": 2}
        result.sum().backward()
        assert fast.matches == {"matmuls": 4}


def raising(graph):
    swap(graph)
    (node,) = (node for node, _ in passes.calls(graph, "mm"))
    node.replace_all_uses_with(node.args[0])
    graph.erase_node(node)
    raise ValueError("half done")


def replacing_by(function):
    return lambda graph: len([passes.replace(node, function, node) for node, _ in passes.calls(graph, "mm")])


def narrowing_by_hand(graph):
    for node, _ in passes.calls(graph, "mm"):
        with graph.inserting_after(node):
            new = graph.call_function(aten.slice.Tensor, (node, 0, 0, 1))
        new.meta.update(node.meta)
        node.replace_all_uses_with(new, lambda user, new=new: user is not new)
    return 1


@pytest.mark.contract
@pytest.mark.parametrize("stage", STAGES)
def test_a_faulty_pass_is_named_and_left_out_and_the_others_run(stage):
    faults = {
        "raises": (raising, r"it raised ValueError: half done \(test_interface.py, line \d+: raise"),
        "casts": (replacing_by(lambda x: x.double()), r".* is float64\[2, 2\] on cpu, where it was float32"),
        "narrows": (narrowing_by_hand, r"it made float32\[1, 2\] on cpu of float32\[2, 2\]"),
        "returns": (lambda graph: swap(graph) and graph, "it returned a Graph"),
    }
    given = [passes.graph_pass(function, stage=stage, name=name) for name, (function, _) in faults.items()]
    fast = passes.apply(product, [*given, passes.graph_pass(swap, stage=stage)])
    with pytest.warns(ToolkitWarning) as caught:
        assert torch.equal(fast(A, B), B @ A)
    assert fast.matches == {**dict.fromkeys(faults, 0), "swap": 1}
    ours = [str(each.message) for each in caught if each.category is ToolkitWarning]
    for message, (name, (_, reason)) in zip(ours, faults.items(), strict=True):
        assert re.match(f"The pass {name} is left out of a graph: {reason}", message) and message in repr(fast)
    with warnings.catch_warnings(action="error", category=ToolkitWarning):
        fast(A, B)


@pytest.mark.contract
def test_the_users_own_passes_still_run_and_come_first():
    seen = []
    own = lambda graph: seen.append([node.name for node, _ in passes.calls(graph, "mm") for node in node.args])
    in_options = torch.compile(product, options={"post_grad_custom_post_pass": own})
    assert torch.equal(passes.apply(in_options, [passes.graph_pass(swap)])(A, B), B @ A)
    fast = passes.apply(product, [passes.graph_pass(swap)])
    with torch._inductor.config.patch(post_grad_custom_post_pass=own):
        assert torch.equal(fast(A, B), B @ A)
    assert seen == [["arg0_1", "arg1_1"]] * 2


def sine_to_cosine(graph):
    return len([passes.replace(node, torch.cos, call.input) for node, call in passes.calls(graph, "sin")])


@pytest.mark.contract
def test_tools_take_a_function_with_passes_and_substitutions():
    waves, x = lambda x: x.sin() + x.tanh(), torch.linspace(0, 1, 8).requires_grad_()
    given = [passes.graph_pass(sine_to_cosine, stage=stage, name=stage) for stage in STAGES]
    fast = tk.substitute(passes.apply(waves, given), {torch.tanh: torch.sin})
    torch.testing.assert_close(tk.emulate(fast, x.detach()), 2 * x.detach().cos())
    assert fast.matches == {torch.tanh: 1, "pre_grad": 1, "joint": 1, "post_grad": 0}
    fast = passes.apply(lambda x: x.sin() * x.cos(), given[::2])  # the gradient of the cosine is a sine
    found = {
        each.name: each for graph in tk.inspect(fast, x, target="h100", backward=True).graphs for each in graph.passes
    }
    assert fast.matches["pre_grad"] == 1 and fast.matches["post_grad"] >= 1
    for name in ("pre_grad", "post_grad"):
        assert re.search(r"(?m)^-.*\bsin\b", str(found[name].diff)) and re.search(
            r"(?m)^\+.*cos", str(found[name].diff)
        )


def test_replace_keeps_what_later_code_relies_on():
    @passes.graph_pass(stage="pre_grad")
    def transposing(graph):
        return len(
            [
                passes.replace(node, lambda x: x.t().contiguous().exp().t(), call.input)
                for node, call in passes.calls(graph, "exp")
            ]
        )

    check(
        transposing,
        lambda x: (x.exp().view(-1), x.exp().as_strided((2,), (1,)), x.exp().t().sum(0)),
        randn(3, 4),
        matches=3,
    )

    @passes.graph_pass(stage="pre_grad")
    def no_copy(graph):
        return len(
            [passes.replace(node, lambda x: x, call.input) for node, call in passes.calls(graph, "clone", "relu")]
        )

    check(no_copy, lambda x: x.clone().add_(1) * x, randn(3))
    traced = Traced(lambda x: x.relu_() * 2, [no_copy])
    assert traced.call(-torch.ones(1)) == 0 and "writes in place" in traced.outcomes[0].problems[0]


def test_a_module_stays_a_module_and_survives_a_copy():
    layer = torch.nn.Linear(2, 2, bias=False).requires_grad_(False)
    fast = passes.apply(layer)
    assert "Passes run at the first call" in repr(fast) and "<table" in fast._repr_html_()
    for each in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert torch.equal(each(A), layer(A)) and each.matches == dict.fromkeys(passes.BUILT_IN, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: passes.apply(product, ["attention"]), "They are: .*attention_masks, fused_attention"),
        (lambda: passes.apply(product, "attention_masks"), "Give a list"),
        (lambda: passes.apply(product, [swap]), "Decorate a function"),
        (lambda: passes.apply(["attention_masks"], product), "a function or module first"),
        (lambda: passes.apply(product, backend="eager"), "has no backend="),
        (lambda: passes.apply(torch.compile(product, backend="eager")), "other than Inductor"),
        (lambda: passes.graph_pass(stage="late"), "Use 'pre_grad'"),
        (lambda: passes.graph_pass("joint"), "stage='joint'"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(tk.ToolkitError, match=message):
        call()


@pytest.mark.contract
def test_a_view_of_a_padded_buffer_reads_the_layout_that_was_written():
    def stacked(q, k, v):
        for step in range(1, 9):
            q = q * (1 + step / 64) + step
        return torch.stack([q, k, v]).permute(1, 3, 0, 2, 4).reshape(-1, 288) * 2

    args = [torch.randn(4, 49, 3, 32).transpose(1, 2) for _ in range(3)]
    idle = passes.graph_pass(lambda graph: 0, name="idle")
    got = tk.emulate(passes.apply(stacked, [idle]), *(each.bfloat16() for each in args), target="h100")
    torch.testing.assert_close(got, stacked(*(each.bfloat16().double() for each in args)).bfloat16())
