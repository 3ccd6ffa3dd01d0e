"""Profiles with no GPU: what a step does, where each part of it is from, and what it holds in memory."""

import copy
import json
from functools import cache

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import toolkit as tk
from tests.profiler import models
from toolkit.benchmarks import efficiencies, estimates
from toolkit.benchmarks.workloads import WORKLOADS
from toolkit.compiler.call import Call
from toolkit.compiler.plan import Plan
from toolkit.profiler.profiling import out_of_memory
from toolkit.records.roofline import EFFICIENCIES
from toolkit.records.target import lookup

META = {"device": "meta", "dtype": torch.bfloat16}


@cache
def stack(**options):
    return tk.profile(*models.on_meta(**options), target="h100", backward=True)


def parameter_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def bytes_of(p, role):
    return p.memory().query("role == @role").bytes.sum()


@pytest.mark.contract
def test_each_call_has_its_module_and_line_in_both_passes():
    for phase, times in (("forward", 1), ("backward", 2)):
        products = [c for c in stack().calls if c.work.kind == "matmul" and c.site.phase == phase]
        expected = [f"layers.{n}.{name}" for n in range(3) for name in ("up", "down")] * times
        assert sorted(call.site.module for call in products) == sorted(expected)
        assert all(f"self.{call.site.module.split('.')[-1]}(" in call.site.place.text for call in products)
    assert all(call.site.module and call.site.place for call in stack().calls if call.graph)
    gelus = [call for call in stack().calls if "aten.gelu_backward" in call.ops and call.work.kind == "pointwise"]
    assert [call.site.module for call in gelus] == ["layers.2", "layers.1", "layers.0"]
    assert "Scheduled" not in stack().compilation.graphs[0].wrapper


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.softmax, self.head = nn.Embedding(512, 64), nn.Softmax(-1), nn.Linear(64, 512, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        position = torch.arange(64, device=ids.device)
        bias = (position % 3 - position // 5 + position * 7).float()
        return self.head(self.softmax(self.embed(ids) + bias)).square().sum()


@pytest.mark.contract
def test_neither_a_fused_constant_nor_a_sum_of_gradients_takes_a_call_from_its_module():
    p = tk.profile(Tied().to("meta"), torch.zeros(256, dtype=torch.long, device="meta"), target="h100", backward=True)
    assert [call.site.module for call in p.calls if call.work.flops] == ["head"] * 3
    assert p.calls[0].site.module == "softmax" and "aten.arange" not in p.calls[0].ops


def test_flops_are_those_that_torch_counts_in_eager():
    model, x = models.on_meta()
    with FlopCounterMode(display=False) as counter:
        model(x).backward()
    assert stack().table().flops.sum() == counter.get_total_flops()
    assert sum(call.flops for call in stack().compilation.extern_calls) == counter.get_total_flops()
    assert (32768, 1024) in stack().compilation.extern_calls[0].shapes


@pytest.mark.parametrize("by", ["kernel", "module", "line", "kind", "phase"])
def test_rows_add_up_however_they_are_summed(by):
    table = stack().table(by)
    assert table.query("kind != 'wait'").time_ms.sum() == pytest.approx(stack().gpu_ms)
    assert table.time_ms.sum() == pytest.approx(stack().step_ms) and table.lost_ms.is_monotonic_decreasing
    assert set(table.basis) == {"estimated"}


def test_repeated_layers_fold_into_one_row():
    row = stack().table("module").set_index("name").loc["layers.*.up"]
    assert row.flops == 3 * 3 * 2 * 32768 * 1024 * 4096


def test_only_layers_that_repeat_are_folded():
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4))
    p = tk.profile(model, torch.ones(4, 8), target="h100", compile=False)
    assert [call.site.layer for call in p.calls] == [f"Sequential.{index}" for index in ("0", "{1,2}", "{1,2}", "3")]
    assert [call.site.module for call in p.calls] == ["0", "1", "2", "3"] and "Sequential.{1,2} and 2 more" in repr(p)


def test_a_profile_and_an_inspection_differ_in_the_settings_that_were_given():
    profiled = stack().record.compilation
    inspected = tk.inspect(torch.sin, torch.empty(8, device="meta", requires_grad=True), target="h100", backward=True)
    dynamic = tk.profile(torch.sin, torch.empty(8, device="meta"), target="h100", compile=False, dynamic=True)
    assert not tk.diff(profiled, inspected).context
    assert {change.what for change in tk.diff(stack(), dynamic).context} == {"backward", "dynamic"}


def test_the_peak_is_told_apart_by_role():
    p, (model, x) = stack(), models.on_meta()
    assert bytes_of(p, "weight") == parameter_bytes(model) and bytes_of(p, "input") == x.nbytes
    assert p.memory().bytes.sum() == pytest.approx(1e9 * p.peak_gb)
    # Each block saves its GELU's input and output, which are four times as wide as x.
    assert 2 * 2 * 4 * x.nbytes < bytes_of(p, "activation") <= 3 * (2 * 4 + 2) * x.nbytes + 1e6
    at_the_end = [each for each in p.record.allocations if each.end == len(p.calls) and each.role == "gradient"]
    assert sum(each.bytes for each in at_the_end) == parameter_bytes(model)


def test_checkpointing_shows_as_a_lower_peak_and_more_flops():
    plain, checkpointed = stack(), stack(checkpointed=True)
    assert checkpointed.peak_gb < 0.7 * plain.peak_gb and checkpointed.gpu_ms > plain.gpu_ms
    changed = {change.what: change for change in tk.diff(plain, checkpointed).structure}
    assert float(changed["peak_gb"].after) == pytest.approx(checkpointed.peak_gb, abs=0.01)
    assert "ms in layers.*.up" in changed and not tk.diff(plain, plain)


def test_a_public_models_peak_is_what_an_h200_measured():
    pytest.importorskip("timm")
    assert estimates.CASES["mobilenet_infer"]()["over_recorded_peak_x"] == pytest.approx(1, abs=0.05)


def test_estimated_times_are_near_those_that_an_h100_recorded():
    for name, recorded_us in (("swiglu", 93.8), ("bias_gelu", 98.4)):
        fn, args = WORKLOADS[name]("meta")
        assert 1e3 * tk.profile(fn, *args, target="h100").gpu_ms == pytest.approx(recorded_us, rel=0.2)


@pytest.mark.contract
@pytest.mark.parametrize(("device", "compile"), [("cpu", True), ("meta", False)])
def test_a_whole_step_has_its_optimizer_and_leaves_all_as_it_was(device, compile):
    step, x, model, optimizer = models.training_step(device, width=1024, rows=2048)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    p = tk.profile(step, x, target="h100", compile=compile)
    assert not optimizer.state and torch.equal(generator, torch.get_rng_state())
    assert device == "meta" or all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert bytes_of(p, "optimizer state") == pytest.approx(2 * parameter_bytes(model), rel=1e-3)
    assert bytes_of(p, "weight") == parameter_bytes(model)
    updates = [call for call in p.calls if call.site.phase == "optimizer"]
    assert {(call.site.module, call.site.place.text) for call in updates} == {("AdamW.step", "optimizer.step()")}
    assert sum(call.work.bytes for call in updates) >= 7 * parameter_bytes(model)
    backward = [call.site for call in p.calls if call.site.phase == "backward" and call.work.kind == "matmul"]
    assert sorted(site.module.rpartition(".")[2] for site in backward) == ["down", "down", "up", "up"]
    assert [call.site.place.text for call in p.calls if call.syncs] == ["return loss.item()"]
    assert any("loss.item()" in guess and "not computed" in guess for guess in p.guesses)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.full, self.padded = nn.Linear(4096, 4096), nn.Linear(4096, 4096)

    def forward(self, x, lengths):
        x = self.full(x)
        return self.full(x) if (lengths + 1 > 4).all() else self.padded(x)


def test_a_branch_follows_cheap_values_and_large_tensors_are_never_computed():
    x = torch.empty(1, 4096).expand(1 << 22, 4096)  # each result takes 69 GB
    p = tk.profile(Branching().requires_grad_(False), x, torch.tensor([4, 5]), target="h100")
    assert [call.site.module for call in p.calls if call.work.flops] == ["full", "full"] and not p.guesses
    assert p.findings[0].code == "out-of-memory" and p.peak_gb > 2 * 68.7


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        x = self.first(x)
        print(end="")
        return self.second(x)


@pytest.mark.contract
def test_layers_that_share_their_graphs_keep_their_own_names():
    model = nn.Sequential(Broken(), Broken()).to("meta")
    p = tk.profile(model, torch.empty(64, 64, device="meta", requires_grad=True), target="h100", backward=True)
    order = ["0.first", "0.second", "1.first", "1.second"]
    products = [call.site.module for call in p.calls if call.work.flops]
    assert products == order + [name for name in reversed(order) for _ in range(2)]
    assert sum(each.role == "gradient" for each in p.record.allocations) == 8 + 1  # the weights, and the input
    (found,) = (finding for finding in p.findings if finding.code == "graph-break")
    assert found.place.text == 'print(end="")' and found.at_stake_ms > 0


def test_cuda_graphs_take_the_launches_off_the_host():
    def chain(x):
        for _ in range(30):
            x = x @ x
        return x

    x = torch.empty(64, 64, **META)
    plain, graphed = (
        tk.profile(torch.compile(chain, mode=mode), x, target="h100") for mode in (None, "reduce-overhead")
    )
    assert plain.findings[0].code == "host-bound" and "reduce-overhead" in plain.findings[0].advice
    assert graphed.gpu_ms == pytest.approx(plain.gpu_ms) and graphed.step_ms < plain.step_ms / 4


@pytest.mark.contract
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_eager_attention_gets_the_backend_of_the_target(device):
    q = torch.empty(2, 8, 4096, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    attend = lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True)
    p = tk.profile(attend, q, target="a100", backward=True, compile=False)
    forward, backward = (call.work for call in p.calls if call.work.flops)
    assert forward.form == "flash" and backward.flops == 2.5 * forward.flops and p.peak_gb < 0.2
    assert forward.flops == pytest.approx(2 * 2 * 16 * 4096**2 * 64 / 2, rel=1e-3)


@pytest.mark.contract
def test_a_checkpoint_runs_its_random_attention_twice():
    def attend(q):
        return F.scaled_dot_product_attention(q.sin(), q, q, dropout_p=0.5).cos()

    q = torch.empty(2, 8, 1024, 64, **META, requires_grad=True)
    p = tk.profile(lambda q: checkpoint(attend, q, use_reentrant=False), q, target="h100", backward=True)
    first, again, backward = (call for call in p.calls if call.work.kind == "attention")
    assert first.work.flops == again.work.flops == backward.work.flops / 2.5 and again.site.phase == "backward"


@triton.jit
def add_one(source, target, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets) + 1)


@pytest.mark.contract
@pytest.mark.parametrize("compile", [False, True])
def test_a_hand_written_kernel_has_its_line_and_its_time_is_a_guess(compile):
    def launch(x):
        y = torch.empty_like(x)
        add_one[(len(x) // 1024,)](x, y, 1024)
        return y

    p = tk.profile(launch, torch.empty(1 << 26, **META), target="h100", compile=compile)
    (call,) = p.calls
    assert call.site.place.text.startswith("add_one[") and call.work.bytes == 1 << 28 == round(1e9 * p.peak_gb)
    assert "def add_one" in p.compilation.kernels[call.kernel].source and "bytes alone" in p.guesses[-1]


def test_a_template_has_the_flops_of_its_matmul():
    a, options = torch.empty(512, 512, **META), {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    (call,) = tk.profile(lambda a: (a @ a).relu(), a, target="h100", options=options).calls
    assert call.kernel == 0 and (call.work.kind, call.work.flops) == ("matmul", 2 * 512**3)


@pytest.mark.parametrize(
    "convolution",
    [
        lambda x, w: F.conv2d(x, w, stride=2, padding=1),
        lambda x, w: F.conv2d(x, w[:, :1], groups=8),
        lambda x, w: F.conv_transpose2d(x, w, stride=2),
    ],
)
def test_a_convolution_has_the_flops_that_torch_counts(convolution):
    x, w = torch.empty(2, 8, 16, 16, device="meta", requires_grad=True), torch.empty(8, 8, 3, 3, device="meta")
    with FlopCounterMode(display=False) as counter:
        convolution(x, w).sum().backward()
    p = tk.profile(convolution, x, w, target="h100", backward=True, compile=False)
    assert p.table().flops.sum() == counter.get_total_flops()


@pytest.mark.parametrize("key", [key for key in efficiencies.PROGRAMS if key[0] in ("matmul", "convolution")], ids=str)
def test_a_microbenchmark_makes_the_call_that_it_is_for(key):
    fn, args = next(efficiencies.PROGRAMS[key]("meta"))
    p = tk.profile(fn, *args, target="h100", backward=True, compile=False)
    assert key in EFFICIENCIES and key in {(call.work.kind, call.work.form) for call in p.calls}


def test_a_step_that_does_not_fit_gets_an_error_with_the_estimate():
    call = Call(lambda x: x.repeat(64, 1), (torch.empty(1 << 16, 1 << 14, **META),), needs_compiling=False)
    error = out_of_memory(call, Plan(), lookup("h100"), 10**9)
    assert "ran out of memory" in str(error) and "out-of-memory" in str(error) and isinstance(error, tk.ToolkitError)
    assert error.profile.peak_gb == pytest.approx(65 * 2**31 / 1e9) and not error.profile.measured


def test_every_view_says_that_it_is_estimated(tmp_path):
    p = tk.load(stack().save(tmp_path / "p.json"))
    assert not p.measured and repr(p) == repr(stack()) and p.table().equals(stack().table())
    assert "estimated" in repr(p) and "estimated" in p._repr_html_() and len(repr(p).splitlines()) < 20
    assert "estimated" in repr(p.findings[0]) and "estimated" in p.findings[0]._repr_html_()
    for what in ("time", "memory", "roofline"):
        assert "Estimated" in p.plot(what).get_supxlabel() and p.plot(what)._repr_png_()
    events = json.loads(p.export_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    assert "Estimated" in events[0]["args"]["name"]
    assert sum(e["dur"] for e in events if e["ph"] == "X" and e["tid"] == 2) == pytest.approx(1e3 * p.gpu_ms)
    assert max(e["args"]["GB"] for e in events if e["ph"] == "C") == p.peak_gb


def test_a_modules_name_stays_text():
    model = nn.Sequential()
    model.add_module("<script>$x^$", nn.Linear(2048, 2048, device="meta"))
    p = tk.profile(model, torch.empty(2048, 2048, device="meta"), target="h100", compile=False)
    assert "&lt;script&gt;" in p._repr_html_() and "<script" not in p._repr_html_() and p.plot()._repr_png_()


def calls_backward(x):
    loss = x.sin().sum()
    loss.backward()
    return loss


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tk.profile(3, x, target="h100"), "needs a function"),
        (lambda x: tk.profile(lambda x: x, x, target="h10"), "did you mean"),
        (lambda x: tk.profile(lambda x: x, x, target="h100", backwards=True), "fit neither"),
        (lambda x: tk.profile(lambda x: x, x), "target="),
        (lambda x: tk.profile(lambda x: x.t(), x, target="h100", compile=False), "no work"),
        (lambda x: tk.profile(lambda x: x + 1, x, target="h100", backward=True, compile=False), "requires a gradient"),
        (
            lambda x: tk.profile(calls_backward, x.requires_grad_(), target="h100", backward=True, compile=False),
            "itself",
        ),
        (lambda x: tk.profile(lambda x: x.nonzero(), x.to("meta"), target="h100", compile=False), "meta tensors"),
        (lambda x: tk.profile(lambda x: x @ x[:3], x, target="h100", compile=False), "mat1 and mat2"),
        (lambda x: stack().table(by="layer"), "kernel, module"),
        (lambda x: stack().plot("flame"), "time, memory"),
        (lambda x: tk.diff(stack(), stack().compilation), "two of tk.profile"),
    ],
)
def test_bad_input_gets_a_short_error(call, message):
    with pytest.raises(tk.ToolkitError, match=message) as caught:
        call(torch.ones(4, 4))
    assert len(str(caught.value)) < 400
