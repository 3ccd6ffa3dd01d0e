"""The explorers and the cell magic in a real JupyterLab. It is one long visit, since each start takes many seconds."""

import json
import os
import secrets
import subprocess
import sys
import time

import pytest

from tests.course import ROOT, WIDGET
from tests.widgets.driving import Reader, expect, open_file
from tests.widgets.results import CROSS_ENTROPY

nbformat = pytest.importorskip("nbformat")
pytest.importorskip("jupyterlab")

CELLS = [
    """%load_ext toolkit
import torch
import toolkit as tk

scale = 2

def layer(x, weight):
    hidden = torch.rsqrt(x * scale)
    return (hidden @ weight).relu()

x, weight = torch.empty(4096, 4096, device="meta"), torch.empty(4096, 1023, device="meta")
c = tk.inspect(layer, x[:4095], weight, target="h100")
space = {"XBLOCK": [128, 1024], "num_warps": [4]}
compiled = tk.tune(lambda x: x + 1, x, target="h100", space=space, variants=False, store=False, progress=False)""",
    "first = tk.explore(c, kernel=0)\nfirst",
    f"tk.explore({str(CROSS_ENTROPY)!r})",
    "tk.explore(compiled)",
    "%%inspect a100 --explore -o caught\n\nkept = torch.compile(lambda x: x.abs())(x)",
    f"tk.explore({str(ROOT / 'tests' / 'samples' / 'profile.v1.json')!r})",
    "%%inspect --fast\npass",
]
# Two rows of the 4,096 that the winner was tuned on.
CHECK_THE_PASTED_KERNEL = """
logits, labels, loss = torch.randn(2, 50257).bfloat16(), torch.tensor([7, 50256]), torch.zeros(2)
pasted = next(value for name, value in globals().items() if name.startswith("triton_red"))
tk.emulate(pasted, loss, logits, labels, 4096, 50257, grid=(2,), **CONFIG.all_kwargs())
expected = torch.nn.functional.cross_entropy(logits.double(), labels, reduction="none")
"""


@pytest.fixture
def lab(tmp_path):
    """The address of a notebook of CELLS, on a server with no settings of the user's."""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS)], metadata=kernel)
    nbformat.write(notebook, tmp_path / "visit.ipynb")
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    token = secrets.token_hex()
    env = {**os.environ, **{name: str(tmp_path / name) for name in folders}, "JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command += ["--LabApp.expose_app_in_browser=True", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command += ["--LanguageServerManager.autodetect=False"]
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=log, stderr=log)
    try:
        about = tmp_path / "JUPYTER_RUNTIME_DIR" / f"jpserver-{server.pid}.json"
        while not (about.exists() and about.read_text().endswith("}")):
            assert server.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{json.loads(about.read_text())['port']}/lab/tree/visit.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(60)


def python(page, expression):
    """What an expression is in the notebook's kernel."""
    script = """async (code) => {
        const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
        const reply = await kernel.requestExecute({ code: "", silent: true, user_expressions: { code } }).done;
        return reply.content.user_expressions.code;
    }"""
    reply = page.evaluate(script, f"__import__('json').dumps({expression})")
    assert reply["status"] == "ok", reply
    return json.loads(reply["data"]["text/plain"][1:-1])


def command(page, name, **arguments):
    page.evaluate("([name, args]) => jupyterapp.commands.execute(name, args)", [name, arguments])


def run_cell(page, code):
    script = """async (code) => {
        const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
        return (await kernel.requestExecute({ code }).done).content;
    }"""
    reply = page.evaluate(script, code)
    assert reply["status"] == "ok", reply


def output(page, cell):
    page.evaluate("(cell) => jupyterapp.shell.currentWidget.content.scrollToItem(cell)", cell)
    return page.locator(f".jp-Cell[data-windowed-list-index='{cell}'] .jp-OutputArea")


def explorer(page, cell):
    return Reader(output(page, cell).locator(".tkx"))


def wait_for_the_kernel(page):
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'")


def test_a_visit(lab, window, tmp_path):
    page = window()
    page.goto(lab)
    wait_for_the_kernel(page)
    command(page, "notebook:run-all-cells")
    expect(output(page, 6)).to_contain_text("Write %%inspect [TARGET] [-o NAME] [-e]. TARGET is cpu, ")
    assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 1

    first = explorer(page, 1)
    lines_light_their_counterparts(first)
    enter_compiles_a_config_in_place_and_keeps_the_focus(first, page)
    a_block_that_overruns_an_unmasked_kernel_is_refused(first)
    a_finding_jumps_to_its_line(first)
    a_target_recompiles_in_place_and_keeps_the_edited_config(first, page)
    the_saved_page_opens_where_the_reader_was(first, page, window("second"), tmp_path)
    a_rebound_variable_is_pointed_out(first, page)
    a_rewritten_winner_runs_as_it_is_pasted(explorer(page, 2), page)
    a_live_tuning_shows_assembly(explorer(page, 3))
    the_magic(explorer(page, 4), page)
    nothing_is_cut_off_at_1280_pixels(page)
    assert "relu" in explorer(page, 1).chosen("Kernel"), "another explorer's clicks moved this one"
    the_theme_is_followed(first, page)
    a_notebook_that_reopens_on_its_kernel_has_live_explorers(page)
    a_restart_is_announced(page)
    a_notebook_that_reopens_without_its_kernel_has_the_summaries(page, tmp_path)


def lines_light_their_counterparts(e):
    assert e(".tkx-op").all_text_contents() == ["mul", "rsqrt", "mm", "relu"]
    e.click(".tkx-left .tkx-line", "torch.rsqrt(x * scale)")
    assert "rsqrt(" in e.lit("right") and "program_id" not in e.lit("right")
    e.click(".tkx-right .tkx-line", "rsqrt(")
    assert e.lit("left") == "hidden = torch.rsqrt(x * scale)" and e(".tkx-op.tkx-lit").all_text_contents() == ["rsqrt"]
    assert "rsqrt.approx" in e.stage("right", "PTX").lit("right") and "ld.global" not in e.lit("right")
    assert "MUFU.RSQ" in e.stage("right", "SASS").lit("right") and "LDG" not in e.lit("right")
    e.stage("left", "Triton").click(".tkx-right .tkx-line", "LDG")
    assert e.lit("left").strip().startswith("tmp0 = tl.load(")
    e(".tkx-left .tkx-line", "tl.load").click()
    e.root.page.keyboard.press("ArrowDown")
    assert "tl.load" not in e.settled().lit("left") and "tmp1" in e.lit("left")


def enter_compiles_a_config_in_place_and_keeps_the_focus(e, page):
    before = e.fact("registers")
    e("input[name=XBLOCK]").fill("4096")
    page.keyboard.press("Enter")
    assert e.settled().fact("grid") == ["4095"] and e.fact("registers") != before and e.focus() == "XBLOCK"
    assert python(page, "[first.kernel.config['XBLOCK'], str(first.kernel.registers)]") == [4096, *e.fact("registers")]
    assert "LDG" in e.lines("right") and e('[data-fact="registers"] s').all_text_contents() == before


def a_block_that_overruns_an_unmasked_kernel_is_refused(e):
    e.fill("input[name=XBLOCK]", "8192")
    assert "no mask along x, so XBLOCK=8192 would run past the end of its 16,773,120" in e.text(".tkx-status")
    assert e.fact("grid") == ["4095"] and e("input[name=XBLOCK]").input_value() == "4096" and e.focus() == "num_warps"
    assert "power of two" in e.fill("input[name=XBLOCK]", "100").text(".tkx-status")


def a_finding_jumps_to_its_line(e):
    e.click(".tkx-others summary").click(".tkx-list .tkx-finding", "narrow-access")
    assert "relu" in e.chosen("Kernel") and "tl.load" in e.lit("left") and "LDG" in e.lit("right")


def a_target_recompiles_in_place_and_keeps_the_edited_config(e, page):
    assert ".target sm_90" in e.stage("right", "PTX").fill(".tkx-right input", ".target").lines("right")
    e.choose("Target", "A100").fill(".tkx-right input", ".TARGET sm")
    assert ".target sm_80" in e.lines("right") and "A100" in e(".tkx-head strong").text_content()
    assert python(page, "[first.result.target.arch, c.target.arch, 'relu' in first.kernel.name]") == [80, 90, True]
    assert e.text(".tkx-notice") == "Your XBLOCK=4096 for triton_poi_fused_mul_rsqrt_0 is kept."
    assert e.choose("Kernel", "rsqrt").fact("grid") == ["4095"]
    before = e('[data-fact="grid"] s').all_text_contents()
    assert e.choose("Config", "(original)").fact("grid") == before != ["4095"]
    e.choose("Kernel", "relu")


def a_rebound_variable_is_pointed_out(e, page):
    assert "runs layer again, with its side effects" in e.text(".tkx-head")
    run_cell(page, "scale = 3")
    assert e.choose("Target", "H100").text(".tkx-notice") == "" and python(page, "first.result is c")
    notice = e.choose("Target", "L4").text(".tkx-notice")
    assert notice.startswith("layer is not the program that it was") and ", 3)` where it had" in notice


def the_saved_page_opens_where_the_reader_was(e, page, other_page, folder):
    with page.expect_download() as download:
        e.click("button", "Save as HTML")
    download.value.save_as(folder / "saved.html")
    saved = open_file(other_page, folder / "saved.html")
    assert saved.chosen("Kernel") == e.chosen("Kernel") and "A100" in saved(".tkx-head").text_content()
    assert "MUFU.RSQ" in saved.stage("right", "SASS").click(".tkx-op", "rsqrt").lit("right")


def a_rewritten_winner_runs_as_it_is_pasted(e, page):
    e.fill("[aria-label=Filter]", "XBLOCK=1 R0_BLOCK=2048 num_warps=16 default").click(".tkx-body .tkx-trial")
    assert e.fact("µs in the search") == ["327.5", "116.3"] and e.fact("registers") == ["32", "58"]
    run_cell(page, e.fill("[aria-label=Filter]", "").copy("Copy the winner"))
    run_cell(page, CHECK_THE_PASTED_KERNEL)
    loss, expected = python(page, "[loss.tolist(), expected.tolist()]")
    assert loss == pytest.approx(expected, rel=1e-6)


def a_live_tuning_shows_assembly(e):
    assert e("button", "Copy the winner").count() == 0, "nothing was timed, so nothing won"
    e.fill("[aria-label=Filter]", "XBLOCK=128").click(".tkx-body .tkx-trial").click("[role=tab]", "PTX")
    assert "ld.global.b32" in e.lit("left") and "ld.global.v4.b32" in e.lit("right")
    assert "add.f32: 1 vs 8" in e(".tkx-stage").text_content()
    assert "LDG.E.128" in e.click("[role=tab]", "SASS").lit("right")


def the_magic(e, page):
    assert e(".tkx-head strong").text_content().startswith("In[5] for NVIDIA A100")
    assert "abs(" in e.click(".tkx-left .tkx-line", "x.abs()").lit("right")
    assert e(".tkx-trail").text_content().startswith("In[5], line 3: kept =")
    assert python(page, "[len(caught.kernels), 'kept' in globals()]") == [1, False]


def nothing_is_cut_off_at_1280_pixels(page):
    assert [explorer(page, cell).cut_off() for cell in (1, 5, 2)] == [[], [], []]
    e = explorer(page, 2).choose("Across", "load_bytes")
    e("[aria-label=Across]").press("ArrowDown")  # the menu gets the key, not JupyterLab, and keeps the focus
    assert e.settled().chosen("Across") == "variant" and e.focus() == "Across"
    assert "block_max+peel_rows+evict_first" in e(".tkx-chart svg > text").all_text_contents() and e.cut_off() == []


def the_theme_is_followed(e, page):
    paper, ink = e.brightness()
    assert paper > 200 > 60 > ink
    command(page, "apputils:change-theme", theme="JupyterLab Dark")
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    paper, ink = e.brightness()
    assert ink > 200 > 60 > paper


def reopen(page):
    command(page, "docmanager:save")
    page.evaluate("jupyterapp.shell.currentWidget.dispose()")
    page.evaluate("async () => void await jupyterapp.commands.execute('docmanager:open', { path: 'visit.ipynb' })")
    wait_for_the_kernel(page)


def a_notebook_that_reopens_on_its_kernel_has_live_explorers(page):
    reopen(page)
    e = explorer(page, 1)
    assert "L4" in e.chosen("Target") and "tt.load" in e.stage("right", "TTIR").lines("right")
    assert e.text(".tkx-gone") == ""


def a_restart_is_announced(page):
    shown = [explorer(page, cell) for cell in (5, 2, 1)]
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    for cell in (5, 2, 1):
        expect(output(page, cell)).to_contain_text("Python is gone")
    e = shown[-1]
    assert e("[aria-label=Target]").is_disabled() and e("input[name=XBLOCK]").is_disabled()
    assert "not opened" in e.stage("right", "LLVM").lines("right")
    assert "tt.load" in e.stage("right", "TTIR").lines("right")
    assert "not opened" in e.choose("Kernel", "rsqrt").text(".tkx-status") and "relu" in e.chosen("Kernel")


def a_notebook_that_reopens_without_its_kernel_has_the_summaries(page, folder):
    reopen(page)
    for cell, words in {1: "layer for NVIDIA H100", 2: "2.84x the default compilation", 5: "estimated"}.items():
        expect(output(page, cell).locator(".toolkit")).to_contain_text(words)
    assert page.locator(".tkx").count() == 0 and WIDGET not in (folder / "visit.ipynb").read_text()
