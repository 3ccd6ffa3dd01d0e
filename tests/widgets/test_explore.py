"""The explorers' Python side: what it refuses, what it says of a real graph, and the cell magic."""

import json
import re
import runpy
import sys
from dataclasses import replace

import pytest
import torch

import toolkit as tk
from tests.course import WIDGET
from tests.widgets import results
from toolkit._seam.inductor.preamble import IMPORTS
from toolkit.codegen import configs
from toolkit.views import fusion, stages
from toolkit.widgets import compilations, pasting
from toolkit.widgets.compilations import ExplorableCompilation
from toolkit.widgets.explorable import answers


def twice(x, first, second):
    hidden = (x @ first).relu()
    return (hidden @ second).relu(), x.sum(0), hidden @ second.T


@pytest.fixture(scope="module")
def compilation():
    x, first, second = (torch.empty(64, 64, device="meta") for _ in range(3))
    return tk.inspect(twice, x, first, second, target="h100")


def test_arrows_follow_the_data(compilation):
    boxes = fusion.boxes(compilation.record.graphs[0], compilation.record.kernels)
    names = [[*box.ops.values()][-1][-1] for box in boxes]  # the last node of each
    arrows = {(names[earlier], names[at]) for at, box in enumerate(boxes) for earlier in box.after}
    assert arrows == {("mm", "relu"), ("relu", "mm_1"), ("mm_1", "relu_1"), ("relu", "mm_2")}
    assert "sum_1" in names


def test_the_graphs_stages_link_to_the_same_nodes(compilation):
    graph = compilation.graphs[0]
    for stage, words in {"python": "x.sum(0)", "fx": "aten.sum", "ir": "ops.reduction", "wrapper": "sum_"}.items():
        rows = stages.graph_rows(graph.record, [k.record for k in graph.kernels], stage)
        linked = [row.text for row in rows if "sum_1" in (row.link or ())]
        assert any(words in text for text in linked) and not any("extern_kernels" in text for text in linked), stage


def test_many_kernels_are_compiled_as_they_are_shown(compilation, monkeypatch):
    monkeypatch.setattr(compilations, "MOST_COMPILED_AT_ONCE", 1)
    subject, view = ExplorableCompilation(compilation), {"kernel": 0}
    json.dumps(answers(subject, subject.opening(view)))
    assert [k.record.binary is not None for k in compilation.kernels] == [True] + [False] * (
        len(compilation.kernels) - 1
    )
    assert subject.answer("overview")["uncompiled"] == len(compilation.kernels) - 1 > 0
    subject.act("complete", view, None)
    assert subject.answer("overview")["uncompiled"] == 0


def test_a_config_that_does_not_fit_the_new_target_is_dropped_with_the_reason(compilation):
    subject, view = ExplorableCompilation(compilation), {"kernel": 0}
    subject.act("configure", view, {"num_warps": "32"})
    subject.act("retarget", view, "mi300x")  # its warps have 64 threads
    (notice,) = subject.answer("overview")["notices"]
    assert notice.startswith("Your num_warps=32 for") and "is dropped" in notice and "1,024 threads" in notice


@pytest.mark.contract
def test_the_sums_of_a_mix_order_reduction_lead_to_the_line_of_a_torch_layer():
    with torch.device("meta"):
        model, x = torch.nn.Sequential(torch.nn.LayerNorm(768)), torch.empty(65536, 768, requires_grad=True)
    (kernel,) = tk.inspect(model, x, target="h100", backward=True).graphs[1].kernels
    origins = [line.origin for line in kernel.listing().lines if re.search(r"accum\d|tl\.sum\(.*, 0\)", line.text)]
    assert len(origins) > 4 and len({origin.node for origin in origins}) == 2  # the gradients of weight and bias
    assert {(origin.op, origin.place.file) for origin in origins} == {("aten.sum.dim_IntList", "normalization.py")}


@pytest.mark.contract
def test_pasted_code_imports_what_a_generated_module_does(compilation):
    ours, theirs = {}, {}
    exec("\n".join(IMPORTS.values()), ours)
    exec("\n".join(re.findall(r"(?m)^(?:import|from) .*", compilation.kernels[0].module)), theirs)
    assert all(ours[name] is theirs[name] for name in IMPORTS.keys() - {"math", "torch"})


def test_the_launch_of_a_pasted_winner_covers_every_axis(tmp_path):
    x, y = torch.randn(70, 130), torch.randn(130, 70)
    (kernel,) = tk.inspect(lambda x, y: x.exp() + y.T, x, y, target="h100").kernels
    tuning, config = tk.load(results.RMS_NORM).record, {"XBLOCK": 32, "YBLOCK": 16, "num_warps": 4}
    winner = replace(tuning.kernels[0].winner, config=config)
    code = pasting.winner_code(tuning, replace(tuning.kernels[0], source=kernel.source, finalists=(winner,)))
    (tmp_path / "pasted.py").write_text(code)
    launch, out = runpy.run_path(str(tmp_path / "pasted.py"))["launch"], torch.zeros(70, 130)
    tk.emulate(torch.compiler.disable(launch), x, y, out)
    torch.testing.assert_close(out, (x.double().exp() + y.T).float())


def test_outside_a_jupyter_server_the_output_is_a_widget_and_its_summary(monkeypatch):
    pytest.importorskip("anywidget")
    monkeypatch.delenv("JPY_SESSION_NAME", raising=False)
    data, _ = tk.explore(results.RMS_NORM)._repr_mimebundle_()
    assert WIDGET in data and data["text/html"] == tk.load(results.RMS_NORM)._repr_html_()


def test_a_block_past_inductors_largest_is_taken_where_it_cannot_overrun(compilation):
    kernel = next(k for k in compilation.kernels if "xindex < xnumel" in k.source and "sum" in k.name)
    assert configs.why_wrong(replace(kernel.record, config={**kernel.config, "XBLOCK": 8192})) == ""
    unmasked = compilation.kernel("relu_0").record
    for size, is_wrong in [(4096, True), (16384, False), (12288, True)]:
        record = replace(unmasked, config={**unmasked.config, "XBLOCK": 8192}, sizes={"xnumel": size})
        assert ("past the end" in configs.why_wrong(record)) == is_wrong


def test_a_typed_setting_is_never_run(compilation, tmp_path):
    typed = f"open({str(tmp_path / 'ran')!r}, 'w')"
    with pytest.raises(tk.ToolkitError, match="is no setting"):
        ExplorableCompilation(compilation).act("configure", {"kernel": 0}, {"XBLOCK": typed})
    assert not (tmp_path / "ran").exists()


def test_a_loaded_compilation_is_not_recompiled():
    subject = ExplorableCompilation(tk.load(results.ADD_RELU))
    assert not subject.answer("overview")["targets"] and not subject.answer("kernel/0")["configurable"]
    for action, value in [("configure", {"XBLOCK": "64"}), ("retarget", "a100")]:
        with pytest.raises(tk.ToolkitError, match="file|loaded"):
            subject.act(action, {"kernel": 0}, value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tk.explore(torch.ones(1)), "not a Tensor"),
        (lambda: tk.explore("absent.json"), "no such file"),
        (lambda: tk.explore(results.ADD_RELU, kernel=1), "0 of the 1 kernels"),
        (lambda: tk.explore(results.ADD_RELU, stages=("ptx", "asm")), "must be two of"),
        (lambda: tk.explore(results.RMS_NORM, stages=("ptx", "sass")), "Only a compilation"),
        (lambda: tk.explore(results.RMS_NORM).save("rms.json"), r"End the name in \.html"),
        (lambda: tk.explore(results.RMS_NORM).save("absent/rms.html"), "Cannot write"),
    ],
)
def test_bad_input_is_refused(call, message):
    pytest.importorskip("anywidget")
    with pytest.raises(tk.ToolkitError, match=message):
        call()


@pytest.fixture
def shell(tmp_path):
    interactive = pytest.importorskip("IPython.core.interactiveshell")
    from traitlets.config import Config

    main = sys.modules["__main__"]
    config = Config({"HistoryManager": {"enabled": False}})
    made = interactive.InteractiveShell.instance(ipython_dir=str(tmp_path), config=config)
    made.run_cell("%load_ext toolkit\nimport torch", store_history=True).raise_error()
    yield made
    interactive.InteractiveShell.clear_instance()
    sys.modules["__main__"] = main


def test_with_no_target_the_magic_runs_the_cell_for_real(shell):
    cell = "%%inspect -o c\nx = torch.ones(8)\n@torch.compile\ndef f(x):\n    return x.mul_(3)\ny = f(x)"
    shell.run_cell(cell, store_history=True).raise_error()
    (kernel,) = shell.user_ns["c"].kernels
    assert shell.user_ns["x"].tolist() == shell.user_ns["y"].tolist() == [3] * 8
    assert {str(origin.place) for origin in kernel.origins} == {"In[2], line 5: return x.mul_(3)"}


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%inspect h1000\npass", "did you mean 'h100'"),
        ("%%inspect torch\npass", "torch is a module, and no GPU. Write %%inspect [TARGET]"),
        ("%%inspect --backward\npass", "TARGET is cpu, "),
        ("%%inspect h100 a100\npass", "[-o NAME] [-e]"),
        ("%%inspect 'h100\npass", "[-o NAME] [-e]"),
        ("%edit_kernel", "such as c.kernels[0]"),
        ("%%inspect -o 1x\npass", "name of a variable"),
        ("%%inspect\ntorch.ones(1)", "torch.compile"),
        ("%%inspect\n1 / 0", "division by zero"),
        ("%%inspect\n(", "never closed"),
    ],
)
def test_the_magic_says_what_is_wrong(shell, cell, message):
    assert message in str(shell.run_cell(cell, store_history=True).error_in_exec)


def test_a_kernel_opens_in_a_cell_and_that_cell_edits_it(shell):
    shell.run_cell("c = __import__('toolkit').inspect(torch.sin, torch.ones(8), target='h100')").raise_error()
    shell.run_cell("%edit_kernel c.kernels[0] -o faster").raise_error()
    cell = shell.rl_next_input
    assert "+    new0 = libdevice.sin(" in repr(shell.run_cell(cell.replace("tl_math.", "libdevice.")).result)
    assert "libdevice.sin(" in shell.user_ns["faster"].source
    line = cell[: cell.index("tl_math.")].count("\n") + 1
    assert f"at line {line}:" in str(shell.run_cell(cell.replace("tl_math.", "absent.")).error_in_exec)
    assert "is no kernel" in str(shell.run_cell("%%edit_kernel c\npass").error_in_exec)
