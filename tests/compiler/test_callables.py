"""What one tool returns keeps the original's signature and settings, and stacks with what another returns."""

import copy
import inspect
import types
from dataclasses import dataclass, replace

import pytest
import torch

import toolkit as tk
from tests.support import on_target
from toolkit import machine
from toolkit.autotune.result import Tuning
from toolkit.benchmarks.strategies import landscapes
from toolkit.compiler.callables import apply, split
from toolkit.compiler.plan import Heuristics, Plan
from toolkit.errors import ToolkitWarning
from toolkit.records.passes import PassOutcome

pytestmark = [pytest.mark.contract, pytest.mark.filterwarnings("ignore::toolkit.errors.ToolkitWarning")]

# A transposed matmul in the place of a matmul: it is easy to tell, and needs no C++ compiler.
SWAP = {torch.mm: lambda a, b: torch.mm(a.t(), b)}
A = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
ELSEWHERE = landscapes()["bias_gelu"]
HERE = Tuning(replace(ELSEWHERE.record, platform=machine.platform_here()))
WRAPPERS = {"substitute": lambda fn: tk.substitute(fn, SWAP), "apply": HERE.apply, "not applied": ELSEWHERE.apply}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


class Model(torch.nn.Module):
    def forward(self, ids, attention_mask=None, *, position_ids=None):
        """Multiplies."""
        return torch.mm(ids, ids)


@each_wrapper
def test_the_signature_is_kept(wrap):
    model = Model()
    for original in (model.forward, Model.forward):
        assert inspect.signature(wrap(original)) == inspect.signature(original)
        assert (wrap(original).__name__, wrap(original).__doc__) == ("forward", "Multiplies.")
    assert inspect.signature(wrap(model).forward) == inspect.signature(model.forward)
    assert wrap(model)._orig_mod is model and not wrap(model).eval().training and not model.training


@each_wrapper
def test_the_settings_of_a_compiled_function_are_kept(wrap):
    def broken(x):
        torch._dynamo.graph_break()
        return x.t()

    plan = split(wrap(torch.compile(broken, mode="max-autotune", dynamic=True)))[1]
    assert plan.options["max_autotune"] and plan.dynamic
    with pytest.raises(torch._dynamo.exc.Unsupported):
        wrap(torch.compile(broken, fullgraph=True))(A)


def test_every_way_to_compile_gives_up_its_original():
    model, fn = Model(), lambda x: x
    assert split(torch.compile(model, dynamic=True)) == (model, Plan(dynamic=True))
    assert split(torch.compile(fn, mode="reduce-overhead")) == (fn, Plan({"triton.cudagraphs": True}))
    assert split(types.MethodType(torch.compile(Model.forward), model))[0] == model.forward
    assert split(disabled := torch.compiler.disable(fn)) == (disabled, Plan())
    model.compile(options={"max_autotune": True})
    assert split(model) == (model, Plan({"max_autotune": True}))
    with pytest.raises(tk.ToolkitError, match="other than Inductor"):
        HERE.apply(torch.compile(fn, backend="eager"))


def test_wrappers_stack_in_either_order_and_survive_a_copy_and_an_enclosing_compile():
    swapped, model = A.t() @ A, Model()
    for fast in (HERE.apply(tk.substitute(model, SWAP)), tk.substitute(HERE.apply(model), SWAP)):
        assert torch.equal(fast(A), swapped) and fast.matches == {torch.mm: 1} and split(fast)[1].tuned
    assert torch.equal(copy.deepcopy(fast)(A), swapped) and copy.deepcopy(fast)._orig_mod is not model
    assert torch.equal(torch.compile(lambda x: fast(x), backend="eager")(A), swapped)
    patched = type("Patched", (Model,), {"forward": tk.substitute(Model.forward, SWAP)})
    assert torch.equal(patched()(A), swapped)


def test_export_refuses_to_drop_a_swap():
    with pytest.raises(tk.ToolkitError, match="without its substitutions"):
        torch.export.export(tk.substitute(Model(), SWAP), (A,))
    assert torch.equal(torch.export.export(HERE.apply(Model()), (A,)).module()(A), A @ A)


def test_tools_count_matches_wherever_the_function_is_called():
    tools = {
        "inspect": lambda fast: tk.inspect(fast, A, target="h100"),
        "nested": lambda fast: tk.inspect(lambda x: fast(x).sin(), A, target="h100"),
        "emulate": lambda fast: torch.testing.assert_close(tk.emulate(fast, A), A.t() @ A),
    }
    for name, tool in tools.items():
        tool(fast := tk.substitute(Model(), SWAP))
        assert fast.matches == {torch.mm: 1}, name


@pytest.mark.parametrize("tuning", [ELSEWHERE, HERE], ids=["another GPU", "other kernels"])
def test_no_size_runs_eagerly_under_a_tuning_that_does_not_apply(tuning):
    fn = lambda x: (x.t(), torch.compiler.is_compiling())
    fast = tuning.apply(fn)
    assert all(fast(torch.zeros(size, 2))[1] for size in range(2, 14))
    assert torch._dynamo.eval_frame._debug_get_cache_entry_list(fn.__code__) == []


def test_a_tuning_from_another_gpu_says_so():
    with pytest.warns(ToolkitWarning, match="made on NVIDIA H200"):
        ELSEWHERE.apply(Model())


@dataclass(frozen=True)
class Replace:
    """A graph pass that puts one ATen op in the place of sine."""

    digest: str
    name, stage = "replace", "post_grad"

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = getattr(torch.ops.aten, self.digest).default
        return PassOutcome(self.name, self.stage)


def test_passes_and_heuristics_are_in_the_cache_keys_and_an_unchanged_plan_hits(tmp_path, monkeypatch):
    launched = []

    def work():
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        counters, found = torch._dynamo.utils.counters, []
        plans = [Plan(passes=(Replace(op),)) for op in ("cos", "exp", "cos")]
        with torch._inductor.config.patch(fx_graph_cache=True):
            for plan in [*plans, *(Plan(heuristics=Heuristics(split_scale=scale)) for scale in (4, 1 / 4, 4))]:
                hits = counters["inductor"]["fxgraph_cache_hit"]
                apply(lambda x: x.sin().sum(), plan)(torch.ones(1 << 16))
                found.append((counters["inductor"]["fxgraph_cache_hit"] > hits, "".join(launched)))
                launched.clear()
        return found

    hits, sources = zip(*on_target("h100", work, on_launch=lambda k, _: launched.append(k.fn.src)), strict=True)
    assert hits == (False, False, True) * 2
    assert ".cos(" in sources[0] and ".exp(" in sources[1] and sources[3] != sources[4] and sources[3] == sources[5]
