"""Graphs, passes, IR, fusion and choices: the stages above a kernel."""

import pytest
import torch
import torch.nn.functional as F

import toolkit as tk
from tests.codegen import raw_ops
from tests.codegen.support import meta, on_h100

BF16 = torch.bfloat16


def branching(x):
    y = x.sin()
    if y.sum() > 0:
        return y.cos()
    return y.tanh()


@pytest.mark.contract
def test_graph_break_and_backward_give_labelled_pairs_in_order():
    c = on_h100(branching, torch.ones(256, requires_grad=True), backward=True)
    assert [graph.name for graph in c.graphs] == ["forward 0", "backward 0", "forward 1", "backward 1"]
    marks = "aten.sin", "aten.cos", "aten.cos", "aten.sin"
    assert all(mark in graph.fx and graph.kernels for mark, graph in zip(marks, c.graphs, strict=True))
    assert all(kernel.name in graph.wrapper for graph in c.graphs for kernel in graph.kernels)
    (found,) = c.graph_breaks
    assert (found.place.file, found.place.text) == ("test_graphs.py", "if y.sum() > 0:")
    assert c.graphs[3].nodes[0].place.text == "return y.cos()"


def test_the_branch_after_a_break_follows_the_real_values():
    c = on_h100(branching, -torch.ones(256, requires_grad=True))
    assert [graph.name for graph in c.graphs] == ["forward 0", "forward 1"] and "aten.tanh" in c.graphs[1].fx
    with pytest.raises(tk.ToolkitError, match="(?s)y.sum.*pass CPU tensors|pass CPU tensors.*y.sum"):
        on_h100(branching, meta(256))


def test_values_are_filled_in_when_a_hook_runs_a_graph_before_the_break():
    class Branching(torch.nn.Module):
        def forward(self, x):
            return branching(x)

    module = Branching()
    module.register_forward_pre_hook(lambda module, args: (args[0] + 1,))
    assert "aten.cos" in on_h100(module, torch.zeros(256)).graphs[-1].fx


def test_two_identical_graphs_stay_two():
    def twice(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.sin()

    first, second = on_h100(twice, meta(256)).graphs
    assert first.kernels[0].source == second.kernels[0].source and (first.number, second.number) == (0, 1)


@pytest.mark.contract
def test_cond_subgraphs_and_runtime_assertions_are_visible():
    def guarded(x, n):
        count = n.item()
        torch._check(count >= 4)
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)), x.new_ones(count)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        (graph,) = on_h100(guarded, meta(64), meta(dtype=torch.int64)).graphs
    assert "aten.sin" in graph.fx.partition("def true_graph_0")[2].partition("def false_graph_0")[0]
    assert ">= 4" in graph.fx.grep("_assert_scalar") and graph.wrapper.grep("raise RuntimeError")
    branches = [[origin.node for origin in k.origins] for k in graph.kernels if "sin" in k.name or "cos" in k.name]
    assert sorted(branches) == [["false_graph_0.cos"], ["true_graph_0.sin"]]


@pytest.mark.contract
def test_passes_of_all_three_stages_with_before_and_after():
    def model(x, w):
        rejoined = torch.cat(torch.split(x, 256, 1), 1)
        return (rejoined @ w).softmax(-1)

    options = {"pre_grad_fusion_options": {"normalization_pass": {}, "split_cat_pass": {}}}
    c = on_h100(model, meta(2048, 1024, dtype=BF16), meta(1024, 1001, dtype=BF16), options=options)
    passes = c.graphs[0].passes
    split = next(p for p in passes if p.name == "split_cat_pass")
    assert split.stage == "pre-grad" and "torch.cat" in split.before and "torch.cat" not in split.after
    padding = next(p for p in passes if "pad_mm" in p.patterns)
    assert padding.stage == "joint" and "1008" in padding.after and "1008" not in padding.before
    assert any("prepare_softmax_online" in p.diff.grep("+") for p in passes if p.stage == "post-grad")
    assert all(p.before != p.after and p.seconds > 0 for p in passes)
    assert "2048 x 1024 x 1001 matmul is padded" in c.guesses[0]


def test_attention_written_out_is_matched_as_on_a_gpu():
    def attend(q, k, v):
        return torch.matmul(q, k.transpose(-2, -1)).div(8.0).softmax(dim=-1).matmul(v)

    c = on_h100(attend, *(meta(2, 4, 64, 64, dtype=torch.float16) for _ in range(3)))
    assert any("sfdp" in name for p in c.graphs[0].passes for name in p.patterns)
    assert "attention" in c.extern_calls[0].name


@pytest.mark.contract
def test_ir_before_and_after_fusion_with_the_refusals():
    (graph,) = on_h100(lambda x: (x.sum(1), x.amax(1), x.sum(0)), meta(256, 512)).graphs
    assert graph.ir_before.count("ops.reduction(") >= 3 and "with fused" not in graph.ir_before
    assert "with fused(op0, op1):" in graph.ir_after
    refusal = next(r for r in graph.refusals if r.first == ("op0", "op1") and r.shared == ("x",))
    assert refusal.reason in graph.ir and refusal.shared_bytes == 256 * 512 * 4


@pytest.mark.contract
def test_what_became_of_each_op():
    c = on_h100(lambda x, w: raw_ops.opaque(raw_ops.tanh_approx(F.gelu(x @ w))), meta(64, 64), meta(64, 64))
    ops = c.graphs[0].ops.set_index("op")
    assert ops.fate["aten.gelu.default"] == "decomposed" and "aten.erf.default" in ops.into["aten.gelu.default"]
    assert (ops.fate["aten.erf.default"], ops.by["aten.erf.default"]) == ("lowered", "Inductor")
    assert ops.by["inspected.tanh_approx.default"].startswith("one_instruction (raw_ops.py, line ")
    assert ops.fate["inspected.opaque.default"] == ops.fate["aten.mm.default"] == "extern"
    assert [call.kind for call in c.extern_calls] == ["library", "fallback"]
    assert "tanh.approx.f32" in c.kernels[0].ptx
    (choice,) = c.choices
    assert choice.chosen.backend == "ATen" and not choice.guessed and not choice.fell_back


def test_a_toolkit_op_is_put_down_to_the_toolkit_and_to_its_callers_line():
    @tk.pointwise
    def triple(x):
        return x * 3

    def model(x):
        return triple(x)

    (node,) = on_h100(model, meta(64)).graphs[0].nodes
    assert (node.fate, node.place.text) == ("lowered", "return triple(x)") and node.by != "Inductor"


@pytest.mark.contract
def test_matmul_candidates_the_guess_and_the_fall_back():
    def products(a, b, c):
        return (a @ b).relu(), c @ c

    args = meta(64, 64, dtype=BF16), meta(64, 32, dtype=BF16), meta(8, 8, dtype=torch.float64)
    c = on_h100(products, *args, options={"max_autotune_gemm": True})
    tuned, fallen = c.choices
    assert tuned.guessed and {candidate.backend for candidate in tuned.candidates} == {"ATen", "Triton"}
    assert all(candidate.time_us is None for candidate in tuned.candidates) and "1 mm call" in c.guesses[0]
    assert fallen.fell_back and not fallen.guessed and "fell back to ATen" in fallen.reason


def test_a_template_is_marked_as_guessed():
    options = {"mode": "max-autotune", "max_autotune_gemm_backends": "TRITON"}
    (k,) = on_h100(
        lambda a, b: (a @ b).relu(), meta(64, 64, dtype=BF16), meta(64, 32, dtype=BF16), options=options
    ).kernels
    assert (k.kind, k.guessed) == ("template", ("the template for mm",))
    assert k.bytes_moved == 2 * (64 * 64 + 2 * 64 * 32) and k.grid[0] >= 1


def test_a_compiled_function_keeps_its_own_settings():
    compiled = torch.compile(lambda x: x * 2, dynamic=True, options={"triton.divisible_by_16": False})
    signature = on_h100(compiled, meta(64)).kernels[0].signature.set_index("name")
    assert not signature.divisible_by_16.any() and "(now 64)" in signature.value["xnumel"]


def test_a_training_step_shows_its_backward_and_its_optimizer():
    model = torch.nn.Linear(32, 32)
    optimizer, before = torch.optim.Adam(model.parameters()), model.weight.clone()

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()

    c = on_h100(step, torch.ones(8, 32))
    assert [graph.direction for graph in c.graphs] == ["forward", "backward", "forward"]
    assert {k.kind for k in c.graphs[2].kernels} == {"foreach"}
    assert torch.equal(model.weight, before) and model.weight.grad is None and not optimizer.state


def test_steps_follow_the_data():
    (graph,) = on_h100(lambda x, w: (x.sin() @ w).cos() + x.amax(0), meta(64, 64), meta(64, 64)).graphs
    at = {node: place for place, step in enumerate(graph.steps) for node in step.nodes}
    assert graph.steps[at["mm"]].call == "extern_kernels.mm" and graph.steps[at["mm"]].after == (at["sin"],)
    assert set(graph.steps[at["add"]].after) == {at["mm"], at["amax"]} and not graph.steps[at["sin"]].after
    assert {s.operations for s in graph.steps if not s.call} == {k.launches[0].operations for k in graph.kernels}


def test_only_an_op_that_needs_a_gpu_gets_made_up_values_before_a_graph_break():
    gpu_only = torch.library.custom_op(
        "graphs::gpu_only", lambda x: x + 1, mutates_args=(), device_types="cuda", schema="(Tensor x) -> Tensor"
    )
    gpu_only.register_fake(torch.empty_like)

    def attend(q):
        out = gpu_only(torch.nn.functional.scaled_dot_product_attention(q, q, q, dropout_p=0.1))
        print(end="")
        return out.sin()

    c = on_h100(attend, torch.randn(1, 2, 16, 16))
    (made_up,) = (guess for guess in c.guesses if "wrong values" in guess)
    assert len(c.graphs) == 2 and "gpu_only" in made_up
