"""The search over passes and settings with no GPU: real compilations for the CPU, and decisions on plain data."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import toolkit as tk
from tests.autotune.emulated import EmulatedGpu, with_emulated_gpu
from toolkit import passes
from toolkit._seam.profiling import OpHook
from toolkit.autotune.builds import FunctionBuilder
from toolkit.autotune.graph import accuracy
from toolkit.autotune.graph.search import GraphSearch, Measured, StepFailure
from toolkit.autotune.graph.steps import StepTuner
from toolkit.autotune.graph.survey import Survey
from toolkit.autotune.measure.gpu import Gpu
from toolkit.autotune.result import Tuning
from toolkit.compiler.call import Call
from toolkit.compiler.plan import Plan
from toolkit.compiler.state import SavedState
from toolkit.errors import ToolkitWarning
from toolkit.records.target import TARGETS
from toolkit.records.timing import Timing
from toolkit.records.tuning import ChangeTrial, StepTrial, TuningRecord


class CountsProducts(Gpu):
    """The CPU, where a call takes a microsecond for each multiplication of its matmuls."""

    def time_functions(self, calls, before, duration_us=None):
        def products(call):
            counts = [1]

            def run(op, args, kwargs):
                if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                    counts.append(args[-2].numel() * args[-1].size(1))
                return op(*args, **kwargs)

            with OpHook(run):
                call()
            return sum(counts)

        return [Timing.of([products(call)] * 5) for call in calls]

    time_steps = time_functions

    def allocated_bytes(self):
        return 0

    def peak_bytes(self, call):
        return 0


def reassociating(name, is_wanted, product):
    def change(graph):
        found = [(node, call, passes.arguments(call.input, "matmul")) for node, call in passes.calls(graph, "matmul")]
        found = [each for each in found if each[2] and is_wanted(passes.value(each[1].other).size(1))]
        for node, outer, inner in found:
            passes.replace(node, product, inner.input, inner.other, outer.other)
        return len(found)

    return passes.graph_pass(change, stage="pre_grad", name=name)


def chains(x, a, b, wide):
    return x @ a @ b, x.T @ x @ wide


@pytest.fixture(scope="module")
def searched():
    candidates = [
        reassociating("right_first", lambda columns: columns == 2, lambda x, a, b: x @ (a @ b)),
        reassociating("costly", lambda columns: columns > 2, lambda x, a, b: x @ (a @ b)),
        reassociating("transposed", lambda columns: columns == 2, lambda x, a, b: x @ (a.T @ b)),
        passes.graph_pass(lambda graph: 1 / 0, name="raises"),
        passes.BUILT_IN["pad_stem"],
    ]
    torch.manual_seed(0)
    args = tuple(torch.randn(shape, requires_grad=True) for shape in ((64, 16), (16, 16), (16, 2), (16, 48)))
    call, state = Call(chains, args, backward=True), SavedState()
    state.keep(args)
    settings = type("Settings", (), {"passes": candidates, "cuda_graphs": False, "memory_gb": None, "slack": 0.0})
    settings.graph_budget_s, settings.searches_options = math.inf, True
    steps = StepTuner(
        FunctionBuilder(call, CountsProducts(torch.device("cpu")), state), Plan(), settings, TARGETS["h100"]
    )
    winner = steps.search()
    record = TuningRecord("chains", "function", "measured", tk.machine.platform_here(), "", "model", (), backward=True)
    return Tuning(steps.finish(steps.with_changes(record), winner)), args


@pytest.mark.contract
def test_a_pass_is_kept_only_if_it_is_right_and_faster(searched):
    tuning, _ = searched
    rows = tuning.passes.set_index("name")
    statuses = {"right_first": "faster", "costly": "no gain", "transposed": "inaccurate", "raises": "failed"}
    assert dict(rows.status) == statuses | {"pad_stem": "no match"} and list(rows.index[rows.kept]) == ["right_first"]
    assert rows.error["right_first"] < 1e-6 and rows.error["transposed"] > 0.5 and rows.reference["costly"] == "float64"
    # Forward and backward, each matmul is done three times.
    before, after, rest = 64 * 16 * 16 + 64 * 16 * 2, 16 * 16 * 2 + 64 * 16 * 2, 16 * 64 * 16 + 16 * 16 * 48
    assert rows.gain_ms["right_first"] == pytest.approx(3 * (before - after) / 1e3) and rows.gain_ms["costly"] < 0
    assert tuning.speedup == pytest.approx((before + rest) / (after + rest), rel=1e-3)
    assert "x @ a @ b" in rows.lines["right_first"] and "test_graph_search.py:" in repr(tuning)
    assert [step.changes for step in tuning.record.steps] == [(), ("right_first",)]
    assert len(tuning.plot("frontier").axes[0].collections) == 2


def test_a_saved_tuning_finds_the_users_pass_by_its_name(searched, tmp_path):
    tuning, args = searched
    loaded = tk.load(tuning.save(tmp_path / "t.json"))
    fast = loaded.apply(chains)
    torch.testing.assert_close(
        fast(*args), chains(*(t.double() for t in args)), check_dtype=False, atol=1e-3, rtol=1e-4
    )
    assert fast.matches == {"right_first": 1}
    reassociating("right_first", bool, torch.linalg.multi_dot)
    with pytest.warns(ToolkitWarning, match="has changed since it was checked"):
        loaded.apply(chains)
    del passes.definition.DEFINED["right_first"]
    with pytest.raises(tk.ToolkitError, match="Define or import it"):
        loaded.apply(chains)


def verdicts(each, fn, *args):
    """Whether each of the pass's distinct subgraphs passes the accuracy rule, and how many places are like it."""
    survey = Survey([each])

    def backend(module, inputs):
        for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
            survey._keep_input(node.name, given)
        survey._look_at("pre_grad", module.graph)
        return module

    torch._dynamo.reset()
    torch.compile(fn, backend=backend, fullgraph=True)(*args)
    found = survey.candidates[each.name].subgraphs.values()
    return [(accuracy.check(one, None, survey.real_input, 0.0).passed, one.count) for one in found]


def replacing(op, replacement):
    def change(graph):
        return len([passes.replace(node, replacement, *node.args) for node, _ in passes.calls(graph, op)])

    return passes.graph_pass(change, stage="pre_grad", name="replacing")


class HalfGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sin())
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


@pytest.mark.parametrize(
    ("op", "replacement", "fn", "expected"),
    [
        ("sin", lambda x: (x - math.pi / 2).cos(), lambda x: x.sin().exp().sin()[:4].sin(), [(True, 2), (True, 1)]),
        ("sin", lambda x: x.half().sin().float(), torch.sin, [(False, 1)]),
        ("sin", HalfGradient.apply, torch.sin, [(False, 1)]),
        ("abs", torch.clone, lambda x: x.exp().abs(), [(True, 1)]),
        ("abs", torch.clone, lambda x: x.sin().abs(), [(False, 1)]),
        ("rsqrt", lambda x: 1.01 / x.sqrt(), lambda x: (x * x + 1).rsqrt(), [(False, 1)]),
    ],
    ids=["equal", "less precise", "wrong gradient", "right after exp", "wrong after sin", "wrong where it is defined"],
)
def test_the_accuracy_rule(op, replacement, fn, expected):
    torch.manual_seed(0)
    assert verdicts(replacing(op, replacement), lambda x: fn(x), torch.randn(8, 32, requires_grad=True)) == expected


def test_attention_is_checked_with_its_real_mask_under_autocast_and_without_dropout():
    def layers(x, weight):
        mask = torch.ones(24, 24, dtype=torch.bool).tril()
        with torch.autocast("cpu", torch.bfloat16):
            for _ in range(3):
                x = F.scaled_dot_product_attention(x @ weight, x @ weight.T, x.bfloat16() * 2, mask, dropout_p=0.5)
        return x

    torch.manual_seed(0)
    args = torch.randn(2, 2, 24, 16, requires_grad=True), torch.randn(16, 16) / 4
    assert verdicts(passes.BUILT_IN["attention_masks"], layers, *args) == [(True, 3)]
    unmasked = replacing("scaled_dot_product_attention", lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v))
    assert verdicts(unmasked, layers, *args) == [(False, 3)]


class Table:
    """Steps whose time and peak are 100 ms and 10 GB plus each change's own. A budget trades 6 GB for 30 ms."""

    def __init__(self, effects, compilations=99, gpu_gb=math.inf):
        self.effects, self.left, self.gpu_gb, self.compiled = effects, compilations, gpu_gb, []

    def trial(self, changes):
        shares = [float(name.partition("=")[2]) for name in changes if "=" in name]
        effects = [self.effects[name] for name in changes if "=" not in name] + [
            (30 * (1 - s), 6 * (s - 1)) for s in shares
        ]
        timing = Timing.of([1e3 * (100 + sum(effect[0] for effect in effects))] * 5)
        return StepTrial(changes, timing, timing, round(1e9 * (10 + sum(effect[1] for effect in effects))))

    def measure(self, changes, rival):
        self.left -= 1
        self.compiled.append(changes)
        if any(self.effects.get(name, 0) is None for name in changes):
            return StepFailure("inaccurate", "a result moved")
        if self.trial(changes).peak_bytes > 1e9 * self.gpu_gb:
            return StepFailure("too large", "the GPU ran out of memory")
        return Measured(self.trial(changes), None if rival is None else self.trial(rival), {}, 5 * 10**9)

    def has_time(self):
        return self.left > 0


def search(table, gains_ms, limit_gb=math.inf, settings=(), savers=()):
    rows = [
        ChangeTrial(
            name, "pass", "not tried", 1, gain_us=1e3 * gain, subgraphs_us=2e4, saved_bytes=10**9 * (name in savers)
        )
        for name, gain in gains_ms.items()
    ]
    default = Measured(table.trial(()), activation_bytes=5 * 10**9) if table.gpu_gb >= 10 else None
    found = GraphSearch(table, default, rows, 1e9 * limit_gb, host_counts=True)
    found.run(lambda step: settings)
    return found, {row.name: row.status for row in found.review()}


def test_winners_share_one_compilation_and_the_rest_are_tried_while_there_is_time():
    effects = {"a": (-5, 0), "b": (-9, 0), "tie": (-2, 0), "loser": (5, 0), "pdl": (1, 0)}
    gains = {"a": 5, "b": 9, "tie": -0.5, "loser": -5}
    found, statuses = search(table := Table(effects), gains, settings=["pdl"])
    assert table.compiled == [("b", "a"), ("b", "a", "pdl"), ("b", "a", "tie")] and found.kept == ("b", "a", "tie")
    assert (statuses["pdl"], statuses["loser"], statuses["tie"]) == ("no gain", "no gain", "faster")
    found, statuses = search(Table(effects, compilations=0), gains, settings=["pdl"])
    assert found.kept == ("b", "a") and statuses["pdl"] == "not tried"


@pytest.mark.parametrize(("effect", "status"), [((20, 0), "no gain"), (None, "inaccurate")])
def test_a_pass_that_spoils_the_step_is_found_among_the_winners(effect, status):
    found, statuses = search(Table({"a": (-5, 0), "bad": effect}), {"a": 5, "bad": 9})
    assert found.kept == ("a",) and statuses == {"a": "faster", "bad": status}
    found, statuses = search(Table({"a": (-5, 0), "bad": effect}, compilations=0), {"a": 9, "bad": 5})
    assert found.kept == ("a",) and statuses == {"a": "faster", "bad": status if effect else "not tried"}


@pytest.mark.parametrize(
    ("limit_gb", "kept"),
    [
        (11, ("a",)),
        (9.6, ("a", "activation_memory_budget=0.90")),
        (6.5, ("chunks", "a")),
        (4, ("chunks", "a", "activation_memory_budget=0.55")),
    ],
)
def test_the_fastest_step_under_the_limit_wins(limit_gb, kept):
    table = Table({"a": (-10, 0), "chunks": (6, -4), "pdl": (-3, 5)})
    found, statuses = search(table, {"a": 10, "chunks": -6}, limit_gb, ["pdl"], savers=["chunks"])
    assert found.kept == kept and found.best.trial.peak_bytes <= 1e9 * limit_gb and statuses["pdl"] == "too large"
    assert {statuses[name] for name in kept if name != "a"} <= {"saves memory"}


def test_a_small_cut_is_first_tried_without_the_passes_that_cost_time():
    table = Table({"a": (-10, 0), "chunks": (20, -4)}, compilations=0)
    found, _ = search(table, {"a": 10, "chunks": -20}, 9, savers=["chunks"])
    assert table.compiled == [("a",), found.kept] and found.kept == ("a", "activation_memory_budget=0.75")


def test_no_more_passes_that_cost_time_are_added_than_the_limit_needs():
    table = Table({"dear": (9, -1), "cheap": (2, -1)}, compilations=0)
    found, _ = search(table, {"dear": -9, "cheap": -2}, 7, savers=["dear", "cheap"])
    assert found.kept[0] == "cheap" and not any("dear" in changes for changes in table.compiled)


def test_a_superseded_pass_does_not_take_its_places_back_for_a_limit():
    class SamePlaces(Table):
        def measure(self, changes, rival):
            later = [name for name in changes if name in ("blocks", "masks")][1:]
            step = super().measure(tuple(name for name in changes if name not in later), rival)
            return replace(step, trial=replace(step.trial, changes=changes), matches=dict.fromkeys(later, 0))

    table = SamePlaces({"blocks": (-20, -1), "masks": (-8, -1)}, compilations=0)
    found, statuses = search(table, {"blocks": 20, "masks": 8}, 8.5, savers=["blocks", "masks"])
    assert found.kept[0] == "blocks" and statuses["masks"] == "superseded"


def test_passes_whose_gains_overlap_say_so():
    found, _ = search(Table({"a": (-9, 0), "b": (-1, 0)}), {"a": 9, "b": 8})
    assert "together with b it took 10 ms off the step" in found.review()[0].reason
    found, _ = search(Table({"a": (-9, 0), "b": (-8, 0)}), {"a": 9, "b": 8})
    assert not any(row.reason for row in found.review())


def test_a_pass_whose_subgraph_could_not_run_is_tried_for_a_limit():
    table, row = Table({"chunks": (3, -7)}, compilations=0), ChangeTrial("chunks", "pass", "not tried", 1)
    found = GraphSearch(table, Measured(table.trial(())), [row], 4e9, host_counts=True)
    found.run(lambda step: ())
    assert found.kept == ("chunks",)


def test_a_limit_that_cannot_be_met_names_the_lowest_peak():
    with pytest.raises(tk.ToolkitError, match=r"lowest peak reached is 4\.6 GB, with activation_memory_budget=0\.10"):
        search(Table({}), {}, limit_gb=2)


def test_a_step_whose_default_runs_out_of_memory_is_made_to_fit():
    found, _ = search(Table({"a": (-10, 0)}, gpu_gb=8), {"a": 10}, limit_gb=7.5)
    assert found.kept == ("a", "activation_memory_budget=0.50")


@pytest.mark.contract
def test_the_memory_budget_reaches_the_partitioner():
    def saved_bytes(names):
        sizes = []
        fast = passes.apply(lambda x, w: x @ w @ w @ w @ w, names)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            fast(torch.ones(64, 8, requires_grad=True), torch.ones(8, 8, requires_grad=True))
        return sum(sizes)

    assert saved_bytes(["activation_memory_budget=0.1"]) <= saved_bytes([]) - 2 * 64 * 8 * 4


@pytest.mark.contract
def test_the_memory_budget_does_not_go_on_computing_the_logits_again():
    def loss(x, first, head):
        for _ in range(4):
            x = (x @ first).sin()
        return (x[:, :4] @ head).logsumexp(-1).sum()  # the cheapest matmul for its size

    shapes, fast = [], passes.apply(loss, ["activation_memory_budget=0.55"])
    args = (torch.ones(shape, requires_grad=True) for shape in ((64, 16), (16, 16), (4, 48)))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
        fast(*args)
    assert (64, 48) in shapes and shapes.count((64, 16)) < 4


def test_the_memory_budget_keeps_the_sums_of_skip_connections():
    def loss(x, up, down):
        for _ in range(4):
            x = x + (x @ up).sin() @ down
        return x.square().sum()

    torch.manual_seed(0)
    args = [(torch.randn(shape) / 8).requires_grad_() for shape in ((64, 8), (8, 32), (32, 8))]
    shapes, exact = [], [each.detach().double().requires_grad_() for each in args]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
        ours = passes.apply(loss, ["activation_memory_budget=0.05"])(*args)
    assert shapes.count((64, 8)) >= 4 and (64, 32) not in shapes
    gradients = torch.autograd.grad(ours, args), torch.autograd.grad(loss(*exact), exact)
    torch.testing.assert_close(*gradients, check_dtype=False, atol=1e-5, rtol=1e-4)


def test_the_graph_that_is_tuned_is_that_of_the_calls_after_a_cache_is_filled():
    cache = {}

    def scaled(x):
        if "scale" not in cache:
            cache["scale"] = torch.arange(64.0, device=x.device).cos()
        return x * cache["scale"]

    def work(tune):
        tuning = tune(scaled, torch.randn(64, 64), space={"XBLOCK": [128, 1024], "num_warps": [4]}, passes=False)
        return tuning.record

    [kernel] = with_emulated_gpu(EmulatedGpu("bias_gelu"), work).kernels
    assert kernel.winner and "cos" not in kernel.source


@pytest.mark.parametrize("has_time", [True, False])
def test_a_model_is_tuned_in_batches_while_there_is_time(monkeypatch, has_time):
    monkeypatch.setattr("toolkit.autotune.session._MOST_BEYOND_BUDGET_S", 300 if has_time else -300)
    monkeypatch.setattr(StepTuner, "room_bytes", 100_000)
    monkeypatch.setattr("toolkit.autotune.graph.steps.MODEL_LAUNCHES", 3)

    def model(x, y):
        for _ in range(2):
            x = x.sin().view(64, 64).mm(y).flatten()
        return x[:64].exp()

    def work(tune):
        args = torch.randn(4096), torch.randn(64, 64) / 64
        tuning = tune(model, *args, space={"XBLOCK": [128, 1024], "num_warps": [4]}, passes=False)
        torch.testing.assert_close(
            tuning.compiled(*args), model(*(t.double() for t in args)), check_dtype=False, atol=1e-4, rtol=1e-4
        )
        return tuning.record

    record = with_emulated_gpu(EmulatedGpu("bias_gelu"), work)
    assert record.clock == "wall" and record.speedup >= 1
    searched = sum(bool(kernel.winner) for kernel in record.kernels)
    assert searched > 0 and len(record.kernels) > 1
    assert (searched == len(record.kernels)) == has_time == (record.ended == "finished")


def test_no_kernel_is_searched_after_an_interrupt_of_the_graph_search(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("toolkit.autotune.graph.steps.MODEL_LAUNCHES", 1)
    monkeypatch.setattr(GraphSearch, "run", interrupt)

    def work(tune):
        return tune(torch.sin, torch.randn(4096), space={"XBLOCK": [128, 1024], "num_warps": [4]}).record

    record = with_emulated_gpu(EmulatedGpu("bias_gelu"), work)
    assert record.ended == "interrupt" and record.kernels and not any(kernel.trials for kernel in record.kernels)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"passes": "pad_stem"}, "Pass True, False or a list"),
        ({"passes": ["pad_stems"]}, "No built-in pass is named"),
        ({"passes": [passes.graph_pass(len, name="pad_stem")]}, "Rename yours"),
        ({"memory_gb": -1}, "above zero"),
        ({"memory_gb": 8}, "needs a GPU"),
        ({"cuda_graphs": "yes"}, "True or False"),
    ],
)
def test_bad_options_are_refused(given, words):
    with pytest.raises(tk.ToolkitError, match=words):
        tk.tune(torch.sin, torch.ones(8), target="h100", **given)


def test_with_no_gpu_passes_are_listed_and_a_functions_own_keyword_stays_its_own():
    def head(x, weight, passes=1):
        return F.linear(x, weight)[:, :passes].sin()

    tuning = tk.tune(head, torch.ones(64, 32), torch.ones(33, 32), passes=3, target="h100", trials=1, progress=False)
    rows = tuning.passes.query("places > 0")
    assert (list(rows.name), list(rows.status)) == (["pad_matmuls"], ["not tried"]) and rows.step_ms.isna().all()
    assert "xnumel = 192" in tuning.kernels[0].source
