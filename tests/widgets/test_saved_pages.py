"""The one-file export of loaded results, in a browser with no Python behind it."""

import json
import re
from dataclasses import replace

import pytest

import toolkit as tk
from tests.course import ROOT
from tests.widgets import results
from tests.widgets.driving import expect, open_file
from toolkit.records import files
from toolkit.records.tuning import SweepRecord

pytest.importorskip("anywidget")

FILTER = "[aria-label=Filter]"


@pytest.fixture
def opened(new_page, tmp_path):
    def open_page(source, sass=True, **options):
        path = source if not hasattr(source, "save") else source.save(tmp_path / "result.json")
        return open_file(new_page(**options), tk.explore(path).save(tmp_path / "page.html", sass))

    return open_page


def shown(e):
    return int(e(".tkx-tally").text_content().split()[0].replace(",", ""))


def test_a_line_is_linked_in_every_stage(opened):
    e = opened(results.ADD_RELU)
    e.click(".tkx-finding")
    loads = {"TTIR": "tt.load", "TTGIR": "tt.load", "LLVM": "ld.global", "PTX": "ld.global", "SASS": "LDG"}
    for stage, load in {**loads, "FX": "aten.add", "Python": "(x + 1).relu()"}.items():
        lit = e.stage("left", stage).lit("left")
        assert load in lit and not re.search(r"tt\.store|st\.global|STG|aten\.relu", lit), stage
        assert not re.search(r"\.loc\s|#loc|!dbg|//## File", e.lines("left")), stage
    assert e("input[name], [aria-label=Target]").count() == 0, "a page cannot recompile"


def test_a_profile_leads_from_a_module_to_a_launch_to_its_code(opened):
    e = opened(ROOT / "tests" / "samples" / "profile.v1.json")
    assert "estimated" in e(".tkx-head").text_content()
    e.click(".tkx-modules .tkx-body .tkx-trial", "layers.*.up")
    e.click(".tkx-launches .tkx-body .tkx-trial", re.compile("^(add)?mm "))
    assert (
        "self.up(" in e(".tkx-launch").text_content() and "self.up(" in e.lit("left") and e.chosen("Kernel") == "none"
    )
    e.click(".tkx-modules .tkx-body .tkx-trial", "layers.*.norm")
    assert "layer_norm" in e.lines("right") and "layer_norm" in e(".tkx-launches .tkx-lit").text_content()
    e.choose("Kernel", "gelu")
    assert "gelu" in e(".tkx-launches .tkx-lit").text_content()
    e.click(".tkx-finding", "float32-matmul")
    assert "mm f32" in e(".tkx-launches .tkx-lit").text_content()


def test_a_page_saved_without_sass_says_so(opened):
    assert "saved without" in opened(results.ADD_RELU, sass=False).stage("left", "SASS").lines("left")


def test_filters_agree_with_pandas(opened):
    e, trials = opened(results.RMS_NORM), tk.load(results.RMS_NORM).trials
    for typed, query in {
        "registers < 64 spills=0": "registers < 64 and spills == 0",
        "num_warps=4,8 median_us<=70": "num_warps in (4, 8) and median_us <= 70",
        "xblock!=1,2 occupancy>=50%": "XBLOCK not in (1, 2) and occupancy >= 0.5",
    }.items():
        assert 0 < shown(e.fill(FILTER, typed)) == len(trials.query(query)) < len(trials)
    assert shown(e.fill(FILTER, "registers>9999")) == 0
    assert "no column regs" in e.fill(FILTER, "regs<4")(".tkx-tally").text_content()


def test_a_cell_of_the_heat_map_is_its_best_trial(opened):
    e, trials = opened(results.RMS_NORM), tk.load(results.RMS_NORM).trials
    e.choose("Across", "num_warps").choose("Up", "R0_BLOCK")
    best = trials.groupby(["num_warps", "R0_BLOCK"]).median_us.min()
    cells = sorted(map(float, e(".tkx-tile title").all_text_contents()))
    assert cells == pytest.approx(sorted(best), rel=1e-3)
    e(".tkx-tile").nth(20).click()
    warps, block = (int(e.settled().fact(name)[0]) for name in ("num_warps", "R0_BLOCK"))
    assert float(e.fact("µs in the search")[0]) == pytest.approx(best[warps, block], rel=1e-3) == cells[20]


def test_ten_thousand_trials(opened):
    e = opened(results.crowded())
    assert shown(e) == 10_000 and shown(e.fill(FILTER, "tail")) == 1000
    assert e.click(".tkx-body .tkx-trial")(".tkx-verdict").text_content() == "wrong: it skips the tail"
    assert shown(e.fill(FILTER, "").choose("Variant", "default")) == 5000
    e.choose("Across", "registers").choose("Up", "median_us").click(".tkx-columns button", "registers")
    assert e.click(".tkx-body .tkx-trial").fact("registers")[0] == "16"
    assert "slow(x)" in e.lit("left") and "fast(x)" in e.lit("right") and "store" not in e.lit("right")
    assert e("*").count() < 2500, "only what is in sight is drawn"
    expect(e.click("button", "Copy the winner")("button", "Copied")).to_be_visible()
    assert "{'A': 24, 'B': 19, 'C': 9}" in e.copied() and "fast(x)" in e.copied()


def test_five_hundred_kernels(opened):
    e = opened(results.chain(500))
    assert e(".tkx-box").count() == 500 and e(".tkx-line").count() < 200
    e.fill("[aria-label='Narrow the kernels']", "link_43")
    assert e("[aria-label=Kernel] option").count() == 12  # link_43, link_430 to link_439, and the one on show
    e.choose("Kernel", "link_437")
    expect(e(".tkx-box.tkx-chosen")).to_be_in_viewport()
    assert "link_438" in e.click(".tkx-left .tkx-line", "step(438)").chosen("Kernel")
    assert "link_499" in e.click(".tkx-others summary").click(".tkx-list .tkx-finding", "#499").chosen("Kernel")


def test_a_sweep_lists_each_shape(opened):
    small = files.read(results.RMS_NORM)
    e = opened(SweepRecord({"small": small, "large": results.crowded()}, "recorded"))
    assert shown(e.choose("Kernel", "small")) == len(small.kernels[0].trials)
    assert shown(e.choose("Kernel", "large")) == 10_000


def test_a_page_follows_the_systems_theme(opened):
    paper, ink = opened(results.RMS_NORM, color_scheme="dark").brightness()
    assert ink > 200 > 60 > paper


def test_a_page_reads_with_scripts_off(new_page, tmp_path):
    page = new_page(java_script_enabled=False)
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
