"""A job's own compiled calls are captured, and a script that is not edited is profiled, tuned and run."""

import contextlib
import io
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import toolkit as tk
from tests.autotune.emulated import EmulatedGpu, _InThisThread, with_emulated_gpu
from toolkit import machine, passes, shipping
from toolkit.__main__ import main
from toolkit.autotune import executors
from toolkit.benchmarks.strategies import landscapes
from toolkit.processes import isolated
from toolkit.records.tuning import ChangeTrial

A = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
# Like a trainer, it passes keywords, and differentiates one of two outputs.
SCRIPT = """
import sys
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.linspace(1, 2, 2048))

    def forward(self, x, *, labels):
        y = (x * self.scale).sin()
        return {"loss": torch.dot(y, labels), "logits": y}

model = Model()
compiled = torch.compile(model)
for step in range(int(sys.argv[1])):
    out = compiled(torch.linspace(0, step + 1, int(sys.argv[2])), labels=torch.ones(2048))
    out["loss"].backward()
    print(f"step {step} {out['loss'].item():.1f} {model.scale.grad.sum().item():.1f}")
"""


class Layer(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2, bias=False)

    def forward(self, x):
        return torch.mm(x, self.weight)


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        return main(arguments), out.getvalue(), err.getvalue()


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


def test_a_script_is_tuned_at_a_step_and_then_runs_with_the_winners(script):
    gpu = EmulatedGpu("bias_gelu")

    def work(tune):
        executors.LocalExecutor = lambda: _InThisThread(gpu)
        settings = "--set", "trials=2", "--set", "variants=False", "--set", "store=False"
        tuned = command("tune", "--step", "2", *settings, "train.py", "9", "2048")
        gpu.launches.clear()
        ran, launches = command("run", "--strict", "tuning.json", "train.py", "2", "2048"), [*gpu.launches]
        return tuned, ran, launches, command("run", "--strict", "tuning.json", "train.py", "1", "1")

    (status, out, _), ran, launches, other_shape = with_emulated_gpu(gpu, work)
    tuning = tk.load("tuning.json")
    assert status == 0 and "Saved in tuning.json" in out and "step 1" in out and "step 2" not in out
    assert tuning.record.backward and tuning.record.name == "Model"
    eager = isolated(
        lambda: torch.compiler.set_stance("force_eager") and command("run", "tuning.json", "train.py", "2", "2048")
    )
    assert ran[:2] == eager[:2] == (0, out[: len(ran[1])])
    assert ran[2].count("\n") == 1 and "Model covers 100%" in ran[2]
    assert launches == [kernel.winner.config for kernel in tuning.kernels] * 2
    assert other_shape[0] == 2 and "strict=True" in other_shape[2] and "Traceback" not in other_shape[2]


def test_a_script_is_profiled_with_no_gpu(script):
    arguments = "profile", "--target", "h100", "--step", "1", "train.py", "1", "2048"
    # Not in a fork: the script compiles C++, and a fork lacks the threads that an earlier test started for that.
    status = subprocess.run([sys.executable, "-m", "toolkit", *arguments], capture_output=True).returncode
    graphs = tk.load("profile.json").record.compilation.graphs
    assert status == 0 and [graph.direction for graph in graphs] == ["forward", "backward"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "tuning.json", "absent.py"], "no script absent.py"),
        (["run", "train.py", "train.py"], "train.py"),
        (["run", "--edit", "absent.py", "tuning.json", "train.py"], "Cannot read absent.py"),
        (["tune", "--set", "budget=3", "train.py"], "no option 'budget'"),
        (["tune", "--out", "absent/t.json", "train.py"], "Cannot write"),
        (["tune", "--step", "0", "train.py"], "count from 1"),
    ],
)
def test_a_wrong_command_is_refused_before_the_script_runs(script, arguments, message):
    status, out, err = command(*arguments)
    assert (status, out) == (2, "") and message in err


@pytest.mark.contract
def test_each_call_of_a_step_is_replayed_apart_and_as_the_job_made_it():
    first, second = torch.compile(lambda a: torch.mm(a, a), dynamic=True), Layer()
    second.compile()
    steps = []

    def job():
        for step in range(5):
            with torch.no_grad():
                hidden = first(A * step)
            second(hidden).sum().backward()
            steps.append(step)

    step = shipping.capture(job, step=2)
    assert steps == [0, 1] and step.backward and torch._dynamo.config.assume_static_by_default
    outputs = step.run(lambda fn, *args, **settings: fn(*args))
    assert torch.equal(outputs[0], A @ A) and not outputs[0].requires_grad and torch.equal(outputs[1], second(A @ A))
    graphs = step.run(tk.inspect, target="h100").graphs
    assert sorted(graph.direction for graph in graphs) == ["backward", "forward", "forward"]


def test_autocast_and_sizes_that_vary_are_captured():
    compiled = torch.compile(lambda a: a.t())

    def job():
        for rows in (2, 3, 4):
            with torch.autocast("cpu", torch.bfloat16):
                compiled(torch.ones(rows, 2))

    def tool(fn, *args, **settings):
        return settings["dynamic"], settings["backward"]

    steps = [shipping.capture(job, step) for step in (1, 3)]
    assert [step.run(tool) for step in steps] == [(False, False), (True, False)]
    with steps[0].calls[0].enter():
        assert torch.mm(A, A).dtype == torch.bfloat16
    wrong_jobs = {"after 3 of 4 steps": job, "nothing that Inductor compiles": list, "no brackets": 3}
    for message, wrong in (wrong_jobs | {"passes.apply": lambda: passes.apply(torch.t)(A)}).items():
        with pytest.raises(tk.ToolkitError, match=message):
            shipping.capture(wrong, step=4)


def test_a_tool_runs_inside_the_jobs_own_blocks_and_its_error_is_not_the_jobs_to_catch():
    compiled, state = torch.compile(lambda a: a.t()), []

    def job():
        state.append("open")
        try:
            with contextlib.suppress(Exception):
                compiled(A), compiled(A)
        finally:
            state.append("closed")

    assert shipping.capture(job, 1, then=lambda step: state[-1]) == "open" and state[-1] == "closed"
    with pytest.raises(ZeroDivisionError):
        shipping.capture(job, 1, then=lambda step: 1 / 0)


def test_a_saved_tuning_brings_a_pass_of_ones_own_into_a_script(script):
    (script.parent / "mine.py").write_text(
        "import torch\nfrom toolkit import passes\n\n"
        "@passes.graph_pass(stage='pre_grad')\ndef flip(graph):\n"
        "    (node,) = graph.find_nodes(op='call_function', target=torch.mm)\n"
        "    node.args = node.args[::-1]\n    return 1\n"
    )
    script.write_text(
        "import torch\na, b = torch.eye(2)[[1, 0]], torch.arange(4.0).view(2, 2)\n"
        "print(torch.compile(lambda a, b: torch.mm(a, b))(a, b).equal(b @ a))\n"
    )
    kept = {"passes": ("flip",), "changes": (ChangeTrial("flip", "pass", "faster", digest=""),), "kernels": ()}
    replace(landscapes()["rope"].record, platform=machine.platform_here(), **kept).save("tuning.json")
    status, _, err = command("run", "tuning.json", "train.py")
    assert status == 2 and "your pass 'flip'" in err
    assert isolated(lambda: command("run", "--define", "mine.py", "tuning.json", "train.py"))[:2] == (0, "True\n")
