"""An edit always takes effect, with every cache on, and costs other functions nothing."""

import collections
import dataclasses
import functools
import os
import pickle
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

import toolkit as tk
from toolkit import library, ops

X = torch.ones(4)


def cell(source, scope=None):
    """Run text as a notebook runs a cell."""
    scope = {"tk": tk, "ops": ops, "torch": torch, "__name__": "__main__"} if scope is None else scope
    exec(source, scope)
    return scope


def test_l1_l2_l3_edits_reach_compiled_code():
    unrelated = torch.compile(lambda x: x.sin(), backend=(counter := CompileCounter()))
    unrelated(X)
    scope = cell(
        "SCALE = 2\ndef helper(v): return v * SCALE\nmodel = torch.compile(lambda x: op(x) + 0, fullgraph=True)"
    )
    define = "@tk.pointwise\ndef op(x): return helper(x)\n"
    steps = [
        (define, 2, 2),
        ("SCALE = 3\n" + define, 3, 3),
        ("@op.register_backward\ndef _(grad, x): return grad * 7", 3, 7),
        ("SCALE = 2\n" + define, 2, 2),
    ]
    for source, value, slope in steps:
        counters.clear()
        x = X.clone().requires_grad_()
        y = cell(source, scope)["model"](x)
        assert (y[0], torch.autograd.grad(y.sum(), x)[0][0]) == (value, slope)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1  # going back to a definition finds its old code
    unrelated(X)
    assert counter.frame_count == 1


SCRIPT = """
import sys, numpy, torch, toolkit as tk
from torch._dynamo.utils import counters
from torch._inductor.lowering import make_pointwise
from torch._inductor.virtualized import ops
PATH = sys.argv[1]
read = lambda: numpy.loadtxt(PATH).item()
in_a_branch = tk.pointwise(lambda x: x * read() if x.dtype == torch.float64 else x, name="in_a_branch")
in_the_backward = tk.pointwise(lambda x: x * 2.0, backward=lambda grad, x: grad * read(), name="in_the_backward")
nested = tk.pointwise(lambda x: in_the_backward(x) if x.dtype == torch.float64 else x, name="nested")
unchanged = tk.pointwise(lambda x: x * 2.0, name="unchanged")
raw = torch.library.custom_op("across::raw", lambda x: x * read(), mutates_args=(), schema="(Tensor x) -> Tensor")
raw.register_fake(torch.empty_like)
tk.register(raw, lambda x: make_pointwise(lambda v: ops.mul(v, ops.constant(read(), torch.float64)))(x))
x = torch.ones(4, dtype=torch.float64, requires_grad=True)
for op in (in_the_backward, nested):
    print(int(torch.autograd.grad(torch.compile(op)(x).sum(), x)[0][0]))
for op in (lambda x: in_a_branch(x), lambda x: raw(x), lambda x: unchanged(x)):
    counters.clear()
    print(int(torch.compile(op)(x.detach())[0]))
print(counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"] > 0)
"""


@pytest.mark.contract
def test_l1_edits_reach_a_new_process_and_other_graphs_still_hit(outside):
    def run(factor):
        command = [sys.executable, "-c", SCRIPT, outside(factor)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()

    assert run(2)[:5] == ["2", "2", "2", "2", "2"]
    assert run(3) == ["3", "3", "3", "3", "2", "True"]


@dataclasses.dataclass
class Settings:
    scale: int


READERS = {
    "a global": ("K = {}", "K"),
    "a helper": ("def helper(): return {}", "helper()"),
    "a helper's default": ("def helper(k={}): return k", "helper()"),
    "a closure": ("get = (lambda k: lambda: k)({})", "get()"),
    "a nested container": ("TABLE = dict(a=[{}])", "TABLE['a'][0]"),
    "a partial": ("get = functools.partial(abs, {})", "get()"),
    "a cached helper": ("get = functools.cache(lambda: {})", "get()"),
    "an attribute": ("settings = Settings({})", "settings.scale"),
    "a class attribute": ("class Config:\n    scale = {}", "Config.scale"),
    "a method": ("class Config:\n    def get(self): return {}\nconfig = Config()", "config.get()"),
    "a module": ("module = types.ModuleType('mine')\nmodule.table = [{}]", "module.table[0]"),
    "a module through a helper": (
        "module = types.ModuleType('mine')\nmodule.settings = Settings({})\nget = lambda m: m.settings.scale",
        "(lambda m: get(m))(module)",
    ),
    "a computed name": ("module = types.ModuleType('mine')\nmodule.ab = [{}]", "getattr(module, 'AB'.lower())[0]"),
    "a tensor": ("held = torch.tensor([{}]).numpy()", "held[0]"),
    "another op": ("inner = tk.pointwise(lambda x: x * {})", "inner(x)"),
    "a comprehension": ("K = {}", "sum([K for _ in range(1)])"),
}


@pytest.mark.parametrize(("setup", "reading"), READERS.values(), ids=READERS)
def test_l2_identity_follows_what_is_read(setup, reading):
    def define(k):
        scope = cell(
            "import functools, types", {"tk": tk, "torch": torch, "Settings": Settings, "__name__": "__main__"}
        )
        return cell(f"{setup.format(k)}\nop = tk.pointwise(lambda x: x * {reading})", scope)["op"]

    two, three, again = define(2), define(3), define(2)
    assert (two(X)[0], three(X)[0]) == (2, 3)
    assert two.overload is again.overload and two.overload is not three.overload


def test_an_op_keeps_the_values_that_it_was_defined_with():
    class Config:
        scale = 2

    table, settings, module = [2], Settings(2), types.ModuleType("mine")
    module.scale = 2
    op = tk.pointwise(lambda x: x * table[0] * settings.scale * Config.scale * module.scale)
    table[0] = settings.scale = Config.scale = module.scale = 5
    assert op(X)[0] == 16


OUTSIDE = {
    "open": lambda path: float(open(path).read()),  # noqa: SIM115
    "pathlib": lambda path: float(Path(path).read_text()),
    "numpy": lambda path: np.loadtxt(path).item(),
    "the environment": lambda path: float(os.environ["TOOLKIT_TEST_FACTOR"]),
    "an attribute of a library": lambda path: np.toolkit_test_factor,
}


@pytest.fixture
def outside(tmp_path, monkeypatch):
    """Stores a factor where no snapshot can copy it, and gives the path of its file."""

    def store(factor):
        (tmp_path / "factor").write_text(str(factor))
        monkeypatch.setenv("TOOLKIT_TEST_FACTOR", str(factor))
        monkeypatch.setattr(np, "toolkit_test_factor", factor, raising=False)
        return str(tmp_path / "factor")

    return store


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["as first traced", "in another branch"])
@pytest.mark.parametrize("read", OUTSIDE.values(), ids=OUTSIDE)
def test_an_edit_outside_the_process_reaches_an_op(read, dtype, outside):
    for factor in (2.0, 3.0):
        path, x = outside(factor), X.to(dtype, copy=True).requires_grad_()
        op = tk.pointwise(lambda x: x * read(path) if x.dtype == dtype else x)  # noqa: B023
        for form in (op, torch.compile(op, backend="aot_eager", fullgraph=True)):
            y = form(x)
            assert (y[0], torch.autograd.grad(y.sum(), x)[0][0]) == (factor, factor)


def test_a_change_outside_with_no_new_definition_gets_a_warning(outside):
    path = outside(2.0)
    op = tk.pointwise(lambda x: x * np.loadtxt(path).item())
    outside(3.0)
    with pytest.warns(UserWarning, match="Define the op again"):
        op(X)


def test_ops_that_hold_different_uncopied_objects_stay_apart():
    def make(queue):
        return tk.pointwise(lambda x: x * queue[0] if x.dtype == torch.float64 else x)

    two, three = make(collections.deque([2])), make(collections.deque([3]))
    assert (two(X.double())[0], three(X.double())[0]) == (2, 3)


def test_a_helper_may_come_later_in_the_file():
    scope = cell("@tk.pointwise\ndef op(x): return later(x)\ndef later(v): return v * 4")
    assert scope["op"](X)[0] == 4


def test_l3_l5_a_name_may_be_defined_again_with_another_schema():
    def make(source):
        return cell(f"@tk.define\ndef op{source}")["op"]

    first = make("(x): return tk.compute(2, lambda i: x[i])")
    second = make("(x, n: int): return tk.compute(n, lambda i: (x[i], i))")
    backend = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    assert backend(first)(X).shape == (2,)
    assert backend(second)(X, 3)[1].tolist() == [0, 1, 2]


@pytest.mark.contract
def test_l21_many_edits_and_many_ops_stay_compiled():
    counter = CompileCounter()
    scope = cell("def model(x): return op(x)")
    model = torch.compile(scope["model"], backend=counter, fullgraph=True)
    for k in range(20):
        cell(f"@tk.pointwise\ndef op(x): return x * {k}", scope)
        assert model(X)[0] == k
    for k in range(20):
        op = cell(f"@tk.pointwise\ndef op{k}(x): return x + {k}")[f"op{k}"]
        assert torch.compile(op, backend=counter, fullgraph=True)(X)[0] == k + 1
        assert torch.compile(lambda x: op(x), backend=counter, fullgraph=True)(X)[0] == k + 1  # noqa: B023
    assert counter.frame_count == 60


def test_ops_survive_pickling():
    op = tk.pointwise(lambda x: x * 3, backward=lambda grad, x: grad * 5)
    copies = pickle.loads(pickle.dumps([op, library.softcap, library.tanh_approx]))
    x = X.clone().requires_grad_()
    assert copies[0](x)[0] == 3 and torch.autograd.grad(copies[0](x).sum(), x)[0][0] == 5
    assert copies[1] is library.softcap and torch.equal(copies[2](X), X.tanh())
