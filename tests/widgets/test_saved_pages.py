"""The one-file export of loaded results, in a browser with no Python behind it."""

import json
import re
from dataclasses import replace

import pytest
import torch

import toolkit as tk
from tests.course import ROOT
from tests.widgets import results
from tests.widgets.driving import expect, open_file
from toolkit.autotune.result import Tuning
from toolkit.autotune.sweep import Sweep
from toolkit.codegen import Compilation
from toolkit.profiler import Profile
from toolkit.records import files
from toolkit.records.compilation import CompilationRecord
from toolkit.records.kernel import Launch, Origin, Place
from toolkit.records.tuning import ChangeTrial, SweepRecord

pytest.importorskip("anywidget")

FILTER = "[aria-label=Filter]"


@pytest.fixture
def opened(window, tmp_path):
    """Takes a file, or a record, which is explored as if it came from one."""

    def open_page(source, sass=True):
        if isinstance(source, CompilationRecord):
            source = Compilation(source, live=False)
        elif isinstance(source, SweepRecord):
            source = Sweep(source)
        return open_file(window(), tk.explore(source).save(tmp_path / "page.html", sass))

    return open_page


def shown(e):
    return int(e.text(".tkx-tally").split()[0].replace(",", ""))


def test_a_line_is_linked_in_every_stage(opened):
    e = opened(results.ADD_RELU)
    e.click(".tkx-finding")
    loads = {"TTIR": "tt.load", "TTGIR": "tt.load", "LLVM": "ld.global", "PTX": "ld.global", "SASS": "LDG"}
    for stage, load in {**loads, "FX": "aten.add", "Python": "(x + 1).relu()"}.items():
        lit = e.stage("left", stage).lit("left")
        assert load in lit and not re.search(r"tt\.store|st\.global|STG|aten\.relu", lit), stage
        assert not re.search(r"\.loc\s|#loc|!dbg|//## File", e.lines("left")), stage
    assert e("input[name], [aria-label=Target]").count() == 0, "a page cannot recompile"
    assert "ld.global" in e.stage("left", "PTX").fill(".tkx-left input", "LD.Global").text(".tkx-found")
    assert e.copy("Copy as a script") == tk.load(results.ADD_RELU).kernels[0].script()


def test_a_profile_leads_from_a_module_to_a_launch_to_its_code(opened):
    e = opened(ROOT / "tests" / "samples" / "profile.v1.json")
    assert "estimated" in e(".tkx-head").text_content()
    e.click(".tkx-modules .tkx-body .tkx-trial", "layers.*.up")
    e.click(".tkx-launches .tkx-body .tkx-trial", re.compile(r"\d(add)?mm "))
    assert (
        "self.up(" in e(".tkx-launch").text_content() and "self.up(" in e.lit("left") and e.chosen("Kernel") == "none"
    )
    e.click(".tkx-modules .tkx-body .tkx-trial", "layers.*.norm")
    assert "layer_norm" in e.lines("right") and "layer_norm" in e(".tkx-launches .tkx-lit").text_content()
    e.choose("Kernel", "gelu")
    assert "gelu" in e(".tkx-launches .tkx-lit").text_content()
    e.click(".tkx-finding", "float32-matmul")
    assert "mm f32" in e(".tkx-launches .tkx-lit").text_content() and e.cut_off() == []


def test_a_large_profile_counts_its_findings_and_opens_at_the_line_of_its_launch(opened):
    p = files.read(ROOT / "tests" / "samples" / "profile.v1.json")
    # A hundred lines of Python come before the model's own, and the kernels hold a node of the first.
    early = tuple(Origin(f"early{n}", "aten.view.default", place=Place("a.py", n + 1, "x.view()")) for n in range(100))
    graphs = tuple(replace(graph, nodes=early + graph.nodes) for graph in p.compilation.graphs)
    kernels = tuple(replace(k, launches=(*k.launches, Launch(("early0",), ()))) for k in p.compilation.kernels)
    compilation = replace(p.compilation, graphs=graphs, kernels=kernels)
    e = opened(Profile(replace(p, compilation=compilation, findings=p.findings[:1] * 5), live=False))
    assert "5 findings, largest first" in e.root.text_content()
    line = e.text(".tkx-launch code").partition(": ")[2]
    assert line and line in e.lines("left") and "a.py" not in e.lines("left"), "only what is in sight is drawn"


def test_a_models_tuning_tells_a_launch_from_a_step_and_names_all_that_it_keeps(opened):
    record = files.read(results.RMS_NORM)
    (default,) = (each for each in record.kernels[0].finalists if each.config == record.kernels[0].default)
    kernel = replace(record.kernels[0], launches=12, finalists=(default,))
    changes = (ChangeTrial("cuda_graphs", "setting", "faster", kept=True), ChangeTrial("pdl", "setting", "no gain"))
    e = opened(Tuning(replace(record, kernels=(kernel,), passes=("pad_matmuls",), changes=changes)))
    assert f"12 launches of {default.timing.median_us:.1f} µs" in e.chosen("Kernel")
    assert e(".tkx-versus thead th").all_text_contents() == ["", "Inductor's choice", "winner"]
    assert "keeps: pad_matmuls, cuda_graphs." in e.root.text_content()


def test_a_compilation_with_no_python_opens_on_its_wrapper(opened):
    c = results.chain(1)
    graph = replace(c.graphs[0], nodes=tuple(replace(node, place=None) for node in c.graphs[0].nodes))
    assert opened(replace(c, graphs=(graph,))).text(".tkx-left [role=tab][aria-selected=true]") == "Wrapper"


def test_torchs_own_layer_shows_its_lines(opened):
    with torch.device("meta"):
        layer, x = torch.nn.TransformerEncoderLayer(16, 1, 32, dropout=0.0), torch.empty(8, 16)
    e = opened(tk.inspect(layer.requires_grad_(False), x, target="h100").record)
    assert "# transformer.py" in e.lines("left") and "self.self_attn(" in e.lines("left")
    assert "maximum(" in e.click(".tkx-op", "relu").lit("right") and "self.activation(" in e.lit("left")


def gated(x, weight, bias):
    hidden = x @ weight
    gate = torch.nn.functional.gelu(hidden + bias)
    normed = torch.nn.functional.layer_norm(gate.tanh() * hidden, (64,), bias)
    return normed.softmax(-1).sin()


def test_a_line_of_a_backward_kernel_leads_to_the_forward_line(opened):
    args = [torch.empty(shape, device="meta", requires_grad=True) for shape in ((32, 64), (64, 64), (64,))]
    e = opened(tk.inspect(gated, *args, target="h100", backward=True).record).choose("Graph", "backward")

    def click_on(text):
        return e.fill(".tkx-right input", text).click(".tkx-found")

    assert click_on("cos(").lit("left") == "return normed.softmax(-1).sin()"
    assert e.text(".tkx-trail").startswith("The backward pass of test_saved_pages.py")
    assert "gelu(" in click_on("erf(").lit("left")
    # The gradient of `hidden` is stored over a buffer of the norm's, and its last term comes through the gate.
    assert "gelu(hidden + bias)" in click_on("store(in_out_ptr0").lit("left")
    assert "no single op" in click_on("program_id").text(".tkx-trail")


def test_a_page_saved_without_sass_says_so(opened):
    assert "saved without" in opened(results.ADD_RELU, sass=False).stage("left", "SASS").lines("left")


def test_filters_agree_with_pandas_or_say_what_is_wrong(opened):
    e, trials = opened(results.CROSS_ENTROPY), tk.load(results.CROSS_ENTROPY).trials
    for typed, query in {
        "registers < 64 spills=0": "registers < 64 and spills == 0",
        "registers<64 AND spills=0, xblock=1": "registers < 64 and spills == 0 and XBLOCK == 1",
        "num_warps=4,8 median_us<=170 or xblock>=512": "num_warps in (4, 8) and median_us <= 170 or XBLOCK >= 512",
        "xblock!=1,2 occupancy>=50%": "XBLOCK not in (1, 2) and occupancy >= 0.5",
        "occupancy=56%": "occupancy == 0.5625",
        "occupancy<=56 occupancy>0.5": "0.5 < occupancy <= 0.5625",
        "median_us=327.5": "is_default",
        "variant='Default' && ok": "variant == 'default'",
    }.items():
        assert 0 < shown(e.fill(FILTER, typed)) == len(trials.query(query)) < len(trials), typed
    assert e.fill(FILTER, "registers>9999").text(".tkx-tally") == "0 of 128 trials: none matches"
    for typed, words in {
        "regs<4": "no column regs",
        "regsiters": 'has the word "regsiters"',
        "registers<6x": '"6x" is not',
        "registers=>6": "no comparison",
        "registers<": "lacks a value",
        "spills=0 and": "each side",
        "variant=defualt": "There are: block_max+evict_first",
    }.items():
        assert words in e.fill(FILTER, typed).text(".tkx-problem"), typed
    assert shown(e) == len(trials) and e.text(".tkx-problem").startswith("Not filtered")


def test_a_cell_of_the_heat_map_is_its_best_trial_and_an_outline_holds_its_own(opened):
    e, trials = opened(results.CROSS_ENTROPY), tk.load(results.CROSS_ENTROPY).trials
    best, default = trials.groupby(["XBLOCK", "R0_BLOCK"]).median_us.min(), trials.query("is_default").iloc[0]
    cells = [float(title.split()[0]) for title in e(".tkx-tile title").all_text_contents()]
    assert sorted(cells) == pytest.approx(sorted([*best, default.median_us]), rel=1e-3)
    e(".tkx-tile").nth(20).click()
    rows, block = (int(e.settled().fact(name)[0]) for name in ("XBLOCK", "R0_BLOCK"))
    assert float(e.fact("µs in the search")[0]) == pytest.approx(best[rows, block], rel=1e-3) == cells[20]

    assert best[default.XBLOCK, default.R0_BLOCK] < 120 and "Inductor's choice: 327.5 µs" in e.text(".tkx-legend")
    box = e("rect.tkx-default").bounding_box()
    middle = [box["x"] + box["width"] / 2, box["y"] + box["height"] / 2]
    under = e.root.page.evaluate("(at) => document.elementFromPoint(...at).closest('g').lastChild.textContent", middle)
    e.root.page.mouse.click(*middle)
    assert under.startswith("327") and e.settled().fact("µs in the search")[0] == "327.5"


def test_the_plot_too_gives_the_own_time_of_inductors_choice():
    legend = tk.load(results.CROSS_ENTROPY).plot("heatmap", variant="default").axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["Inductor's choice: 327.5 µs"]


def test_a_sweep_with_ten_thousand_trials(opened):
    small = files.read(results.RMS_NORM)
    e = opened(SweepRecord({"small": small, "large": results.crowded()}, "recorded"))
    e.root.page.emulate_media(color_scheme="dark")
    paper, ink = e.brightness()
    e.root.page.emulate_media(color_scheme="light")
    assert ink > 200 > 60 > paper, "a page follows the system's theme"
    assert shown(e.choose("Kernel", "small")) == len(small.kernels[0].trials)
    assert shown(e.choose("Kernel", "large")) == 10_000 and shown(e.fill(FILTER, "tail")) == 1000
    assert e.click(".tkx-body .tkx-trial")(".tkx-verdict").text_content() == "wrong: it skips the tail"
    assert shown(e.fill(FILTER, "").choose("Variant", "default")) == 5000
    e.choose("Across", "registers").choose("Up", "median_us").click(".tkx-columns button", "registers")
    assert e.click(".tkx-body .tkx-trial").fact("registers")[0] == "16"
    assert "slow(x)" in e.lit("left") and "fast(x)" in e.lit("right") and "store" not in e.lit("right")
    assert e("*").count() < 2500, "only what is in sight is drawn"
    assert e.cut_off() == []
    code = e.copy("Copy the winner")
    assert "{'A': 24, 'B': 19, 'C': 9}" in code and "fast(x)" in code and "does not hold fast" in code


def test_five_hundred_kernels(opened):
    e = opened(results.chain(500))
    assert e(".tkx-box").count() == 500 and e(".tkx-line").count() < 200
    e.fill("[aria-label='Narrow the kernels']", "link_43")
    assert e("[aria-label=Kernel] option").count() == 12  # link_43, link_430 to link_439, and the one on show
    assert e.text(".tkx-narrowed") == "11 of 500 match"
    e.choose("Kernel", "link_437")
    expect(e(".tkx-box.tkx-chosen")).to_be_in_viewport()
    assert "link_438" in e.click(".tkx-left .tkx-line", "step(438)").chosen("Kernel")
    assert "link_499" in e.click(".tkx-others summary").click(".tkx-list .tkx-finding", "#499").chosen("Kernel")


def test_a_page_reads_with_scripts_off(window, tmp_path):
    page = window(java_script_enabled=False)
    page.goto(tk.explore(results.RMS_NORM).save(tmp_path / "page.html").as_uri())
    assert "Recorded on NVIDIA H200" in page.content() and page.locator("table").is_visible()


MARKUP = "</script></title></div><img src=x onerror=alert(1)>&amp;{0}$'\""


@pytest.mark.parametrize(
    ("path", "words"),
    [
        (results.ADD_RELU, ["relu", "in_ptr0", "H100", "test_files", "narrow-access", "XBLOCK"]),
        (results.RMS_NORM, ["rms_norm", "rsqrt", "H200", "XBLOCK", "A sweep"]),
    ],
)
def test_text_stays_text(opened, tmp_path, path, words):
    marked = re.sub("|".join(words), lambda word: word[0] + json.dumps(MARKUP)[1:-1], path.read_text())
    (tmp_path / "marked.json").write_text(marked)
    e = opened(tmp_path / "marked.json")
    assert MARKUP in e.root.page.title() and MARKUP in e(".tkx-head").text_content() and MARKUP in e.lines("right")
    assert e.root.page.locator("img").count() == 0


def test_a_compilation_with_no_kernel_shows_its_graph(opened):
    c = results.chain(1)
    graph = replace(c.graphs[0], steps=(replace(c.graphs[0].steps[0], call="extern_kernels.mm"),))
    e = opened(replace(c, kernels=(), graphs=(graph,)))
    assert e.click(".tkx-op", "mm").lit("left") == "step(0)" and "No kernel" in e(".tkx-menus").text_content()
