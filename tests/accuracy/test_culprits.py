"""Each kind of culprit is told from the others, and has its line."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import decomposition

import toolkit as tk
from tests.accuracy.support import assert_clean, run_alone, ties
from toolkit.benchmarks import planted_faults
from toolkit.compiler import callables
from toolkit.compiler.plan import Plan

aten = torch.ops.aten
needs_the_fault = pytest.mark.skipif(not torch.__version__.startswith("2.14"), reason="a fault of torch 2.14")


@needs_the_fault
def test_argmax_of_a_scaled_channels_last_tensor(peak_report, tmp_path):
    culprit = peak_report.culprit
    assert not peak_report.ok and (culprit.stage, culprit.kind) == ("kernel", "wrong")
    assert culprit.place.text == "where = scores.argmax()" and peak_report.table().name[culprit.row] == culprit.name
    script = peak_report.reproducer(tmp_path / "bug.py")
    assert script.read_text().count("aten.") == 2  # the product and the argmax
    cured = tmp_path / "cured.py"
    cured.write_text(script.read_text().replace("torch.compile(f", "torch.compile(backend='aot_eager', model=f"))
    run = run_alone(cured, script)
    assert f"passed: {cured}" in run.stdout and run.returncode == 1 and "differs from eager's" in run.stderr


@needs_the_fault
def test_ties_with_a_rounded_maximum():
    culprit = tk.accuracy(*ties(), target="h100").culprit
    assert (culprit.kind, culprit.place.text) == ("rounding", "ties = (scores == top).sum(-1)")
    assert_clean(tk.accuracy(*ties(), target="h100", options=culprit.options))


def test_a_dropped_cast_names_the_option_that_keeps_it():
    def f(x, w):
        x = x @ w
        x = x.bfloat16().float()
        return (x @ w).relu()

    args = torch.randn(4, 8), torch.randn(8, 8)
    culprit = tk.accuracy(f, *args, target="h100").culprit
    assert culprit.kind == "rounding" and "emulate_precision_casts" in culprit.message
    assert culprit.place.text == "x = x.bfloat16().float()"
    assert_clean(tk.accuracy(f, *args, target="h100", options=culprit.options))


@pytest.mark.parametrize(("kind", "seed"), [("wrong_gradient", 1)])
def test_planted_faults_in_kernels(kind, seed):
    is_right, culprit = planted_faults.find(kind, seed)
    assert is_right, culprit


def test_a_store_that_has_lost_its_mask():
    def f(x):
        return x.tanh()

    x = torch.randn(100)
    fault = next(planted_faults.edits(r", xmask\)\n$", ", None)\n", f, (x.requires_grad_(),), "forward"))
    culprit = tk.accuracy(fault.fn, x).culprit
    assert fault.is_culprit(culprit) and "out of bounds" in culprit.message


def layers(x, w):
    x = torch.sigmoid(x @ w)
    x = torch.tanh(x @ w)
    return F.silu(x @ w)


def operands():
    return torch.randn(5, 12, requires_grad=True), torch.randn(12, 12)


@pytest.mark.contract
@pytest.mark.parametrize("stage", ["pre_grad", "joint", "post_grad"])
def test_the_wrong_pass_is_named_among_right_ones(stage):
    tanh, sigmoid = (torch.tanh, torch.sigmoid) if stage == "pre_grad" else (aten.tanh.default, aten.sigmoid.default)
    wrong = planted_faults.PlantedPass(stage, tanh, torch.sin if stage == "pre_grad" else aten.sin.default, "wrong")
    right = planted_faults.PlantedPass(stage, sigmoid, sigmoid, "right")
    report = tk.accuracy(callables.apply(layers, Plan(passes=(right, wrong, right))), *operands(), backward=True)
    assert (report.culprit.stage, report.culprit.name) == ("graph", "wrong")
    assert report.culprit.place.text == "x = torch.tanh(x @ w)" and len(report.culprits) == 1


def test_a_substitution_with_a_wrong_gradient(tmp_path):
    def straight_through(x):
        return x + (torch.tanh(x) - x).detach()

    fast = tk.substitute(layers, {torch.tanh: straight_through})
    report = tk.accuracy(fast, *operands(), backward=True)
    assert report.culprit.stage == "graph" and "substitution" in report.culprit.message
    assert "the gradient of x" in report.culprit.message and "tanh" in report.culprit.place.text
    run = run_alone(report.reproducer(tmp_path / "bug.py"))
    assert run.returncode == 1 and "differs from eager's" in run.stderr


@pytest.mark.contract
def test_a_wrong_decomposition(monkeypatch):
    table = {**decomposition.select_decomp_table(), aten.silu.default: lambda x: x * torch.sigmoid(1.1 * x)}
    monkeypatch.setattr(decomposition, "fast_random_decomps", lambda: table)
    culprit = tk.accuracy(layers, *operands()).culprit
    assert (culprit.stage, culprit.name, culprit.place.text) == ("graph", "aten.silu", "return F.silu(x @ w)")


def test_a_wrong_lowering_of_a_mutated_integer_argument():
    def f(counts, x):
        counts.add_(torch.sign(x).long())
        return x * 2

    def unsigned(x):
        return x

    counts = torch.zeros(20, dtype=torch.int64)
    with tk.register(aten.sign, unsigned):
        report = tk.accuracy(f, counts, 3 * torch.randn(20))
    assert report.culprit.stage == "kernel" and "own: aten.sign" in report.culprit.message
    assert "torch.sign" in report.culprit.place.text and not counts.any()
    with pytest.raises(tk.ToolkitError, match="not torch's own"):
        report.reproducer("bug.py")


def test_the_strides_of_an_output():
    def f(x):
        return x.t() * 2

    x = torch.randn(6, 10)
    assert_clean(tk.accuracy(f, x))

    def contiguous(graph):
        (result,) = graph.output_node().args[0]
        result.meta["val"] = result.meta["val"].contiguous()
        graph.output_node().meta["original_output_strides"] = [(6, 1)]

    culprit = tk.accuracy(f, x, options={"post_grad_custom_post_pass": contiguous}).culprit
    assert "strides (6, 1), where eager gives (1, 10)" in culprit.message
    inner = torch.compiler.disable(torch.clone)
    assert_clean(
        tk.accuracy(
            lambda x: inner(f(x), memory_format=torch.contiguous_format),
            x,
            options={"post_grad_custom_post_pass": contiguous},
        )
    )


def test_a_nan_in_an_input():
    x, w = operands()
    w[3, 3] = torch.nan
    report = tk.accuracy(layers, x, w, backward=True)
    assert (report.culprit.stage, report.culprit.name, report.culprit.row) == ("input", "w", 0)
    assert report.table().nonfinite[0] == "NaN" and set(report.table().status) == {"ok"}


def test_an_overflow_is_blamed_and_a_mask_is_not():
    def f(x, w):
        x = x.masked_fill(x < -1, -torch.inf).softmax(-1)
        x = x @ w
        x = x.exp()
        return (x @ w).softmax(-1)

    culprit = tk.accuracy(f, torch.randn(4, 16).half(), 30 * torch.randn(16, 16).half()).culprit
    assert (culprit.stage, culprit.name, culprit.place.text) == ("input", "aten.exp", "x = x.exp()")


def test_a_model_that_amplifies_rounding_is_clean():
    def chaotic(x, w):
        for _ in range(8):
            x = torch.sin(3 * (x @ w))
        return x

    report = tk.accuracy(chaotic, torch.randn(8, 16), torch.randn(16, 16))
    assert_clean(report)
    table = report.table()
    assert "amplifies rounding" in repr(report) and table.own_error.max() < 1e-5 and table.error.iloc[-1] > 1e-2


def test_what_dynamo_captures_wrongly():
    def f(x):
        return x + 1 if torch.compiler.is_compiling() else x - 1

    assert tk.accuracy(f, torch.randn(8)).culprit.name == "Dynamo or AOTAutograd"


def test_a_module_has_its_path_and_its_fault_reaches_the_gradients():
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Tanh()), nn.Linear(8, 8))
    with tk.register(aten.tanh, lambda x: x):
        report = tk.accuracy(model, torch.randn(1, 8), backward=True)
    backward = report.table().query("graph == 'backward 0'")
    assert report.culprit.module == "1.0" and backward.error.max() > 0.01 and backward.own_error.max() < 1e-6
