"""Children, and the user's process: what survives a crash, an interrupt and an inspection."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import toolkit as tk
from toolkit._seam.dynamo import isolation
from toolkit.codegen import inspecting
from toolkit.compiler.call import Call
from toolkit.compiler.fake_gpu import mirror
from toolkit.compiler.places import OwnDevice
from toolkit.processes import Child, isolated, isolated_map
from toolkit.processes.failures import ChildCrashed


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(") ")[2][0] != "Z"


def test_a_crash_is_an_error_here():
    with pytest.raises(ChildCrashed, match="SIGABRT"):
        isolated(os.abort)
    with pytest.raises(ChildCrashed, match="stopped after 0.2 s"):
        isolated(lambda: time.sleep(60), timeout_s=0.2)


def test_one_item_that_fails_or_crashes_loses_no_other():
    results = isolated_map(lambda n: os.abort() if n == 1 else 6 // (n - 2), range(6))
    assert [type(r).__name__ if isinstance(r, Exception) else r for r in results] == [
        -3,
        "ChildCrashed",
        "CompileFailed",
        6,
        3,
        2,
    ]


def test_a_spawned_child_answers_like_a_forked_one_and_has_none_of_this_process():
    sys.modules["only_in_the_parent"] = sys
    handler = lambda: lambda n: ("only_in_the_parent" in sys.modules, 6 // n) if n != 7 else os.abort()
    try:
        for spawn in (False, True):
            with Child(handler, spawn=spawn) as child:
                with pytest.raises(tk.ToolkitError, match="ZeroDivisionError"):
                    child.ask(0)
                assert child.ask(2) == (not spawn, 3)
                with pytest.raises(ChildCrashed, match="SIGABRT"):
                    child.ask(7)
    finally:
        del sys.modules["only_in_the_parent"]


@pytest.mark.contract
def test_inspection_waits_for_another_threads_compilation():
    inside = threading.Event()

    def slow(graph, inputs):
        inside.set()
        time.sleep(1)
        return graph

    # Torch 2.11 crashes at its next compilation if the process's first one was in a thread that has ended.
    torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(8))
    other = threading.Thread(target=torch.compile(lambda x: x.cos(), backend=slow), args=[torch.ones(8)])
    other.start()
    inside.wait()
    assert isolated(lambda: torch.compile(lambda x: x + 1, backend="eager")(torch.ones(())).item(), timeout_s=60) == 2
    other.join()


def test_prints_come_back(capsys):
    assert isolated(lambda: print("from the child") or 7) == 7
    assert capsys.readouterr().out == "from the child\n"


def test_an_interrupt_leaves_no_process(tmp_path):
    pids = tmp_path / "pids"

    @torch.compiler.disable
    def dawdle():
        (tmp_path / "draft").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '100']).pid}")
        (tmp_path / "draft").rename(pids)
        time.sleep(100)

    def interrupt():
        deadline = time.time() + 90
        while not pids.exists() and time.time() < deadline:
            time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        tk.inspect(lambda x: (dawdle(), x + 1), torch.ones(4), target="h100")
    time.sleep(0.3)
    assert not any(map(is_running, pids.read_text().split()))


@pytest.mark.contract
def test_backward_in_a_fork_of_a_process_whose_autograd_has_threads():
    """The shim gives autograd devices, as a GPU does. It starts their threads once, so this needs a new process."""
    code = """
import os, torch
from toolkit.compiler.fake_gpu import shim
from toolkit.processes import isolated
shim.install_shim(False, 0)
x = torch.ones(2, requires_grad=True)
gradient = lambda: torch.autograd.grad((x * 3).sum(), x)[0].tolist()
gradient()
if os.fork() == 0:
    try:
        gradient()
    except RuntimeError:
        print("a plain fork is refused", flush=True)
    os._exit(0)
os.wait()
print(isolated(gradient, timeout_s=60))
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout == "a plain fork is refused\n[3.0, 3.0]\n", run.stderr


@pytest.mark.contract
def test_mirrored_tensors_keep_their_layout_and_get_values_when_asked():
    def work():
        base = torch.arange(4000.0).reshape(40, 100).requires_grad_()
        view, expected = base[1:, ::2], base[1:, ::2].tolist()
        held = mirror.Mirror("cpu")
        held.move_to_host(held.read)
        before = view.sum().item()
        held.fetch(view)
        return before, view.tolist() == expected, base[1, 0].item(), view.stride(), view.requires_grad

    assert isolated(work) == (0, True, 100, (100, 2), True)


@pytest.mark.contract
def test_capturing_in_this_process_leaves_dynamo_and_tensors_as_they_were():
    """A real GPU takes this path. Matmuls alone keep it quick on the CPU, since they need no C++."""

    def step(x, w):
        y = x @ w
        torch.compiler.disable(torch.Tensor.mul_)(x, 2)
        return y @ w

    x, w = torch.ones(4, 4), torch.ones(4, 4, requires_grad=True)
    compiled = torch.compile(step)
    compiled(x.clone(), w)
    environment, version = dict(os.environ), x._version
    for fn in [step, compiled] * 5:  # more than Dynamo's limit on recompiles
        record = inspecting._Inspection(Call(fn, (x, w)), "step", None, False).record(OwnDevice(torch.device("cpu")))
        assert [[call.name for call in graph.extern_calls] for graph in record.graphs] == [["extern_kernels.mm"]] * 2
    assert x.eq(1).all() and x._version == version and dict(os.environ) == environment
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x.clone(), w)
        OwnDevice(torch.device("cpu")).run(isolation.as_compiled_before()(lambda _: compiled(x.clone(), w)))
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        assert compiled(x.double(), w.double()).eq(16).all()


def test_a_block_keeps_its_effects_here_and_has_none_from_a_child():
    x, compiled, results = torch.ones(4, 4), torch.compile(lambda x: x @ x), []
    c = inspecting.inspect_block(lambda: results.append(compiled(x.mul_(2))), "cell", [x])
    assert (c.record.function, c.target, len(c.extern_calls)) == ("cell", None, 1) and results[0].eq(16).all()
    assert "cuda" in c.retarget("l4").graphs[0].wrapper and len(results) == 1 and x.eq(2).all()
