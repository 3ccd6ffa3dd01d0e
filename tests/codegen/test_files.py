"""Saving, loading, comparing and showing compilations."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import toolkit as tk
from tests.codegen.support import meta, on_h100
from toolkit.codegen.compilation import loaded
from toolkit.records import expressions

SAMPLE = Path(__file__).parents[1] / "samples" / "compilation.v1.json"


def shifted(x):
    return (x + 1).relu()


@pytest.fixture(scope="module")
def compilation():
    return on_h100(shifted, meta(1 << 20, dtype=torch.bfloat16))


def test_a_loaded_compilation_has_every_stage(compilation, tmp_path):
    again = tk.load(compilation.save(tmp_path / "c.json"))
    assert again.record == compilation.record and repr(again) == repr(compilation)
    ours, theirs = again.kernels[0], compilation.kernels[0]
    assert (
        ours.sass == theirs.sass and ours.listing("sass") == theirs.listing("sass") and ours.script() == theirs.script()
    )
    assert ours.signature.equals(theirs.signature) and again.table().equals(compilation.table())
    assert "/tmp" not in (tmp_path / "c.json").read_text().replace(str(tmp_path), "")


def test_the_stored_sample_from_another_torch_loads_and_compares(compilation):
    old = tk.load(SAMPLE)
    assert old.platform.torch.startswith("2.11") and "LDG" in old.kernels[0].sass
    assert [finding.code for finding in old.findings] == ["narrow-access"]
    (kernel,) = tk.diff(SAMPLE, compilation).kernels
    assert ("load bytes", "2", "16") in [(change.what, change.before, change.after) for change in kernel.changes]


def test_nothing_in_a_file_is_run_and_its_text_stays_text(tmp_path):
    marker, document = tmp_path / "ran", json.loads(SAMPLE.read_text())
    code = f"__import__('pathlib').Path({str(marker)!r}).touch()"
    kernel = document["data"]["kernels"][0]
    kernel.update(module=f"{code}\n{kernel['module']}", binary=None, name="<script>", source="# <script>\n")
    kernel["accesses"][0]["expression"] = code
    document["data"]["function"] = "<script>"
    (tmp_path / "c.json").write_text(json.dumps(document))
    c = tk.load(tmp_path / "c.json")
    k = c.kernels[0]
    assert all("<script>" not in shown._repr_html_() for shown in (c, k, k.source, k.listing(), tk.diff(c, SAMPLE)))
    assert len(k.indexing) == 2 and k.script() and c.save(tmp_path / "again.json")
    for attempt in (lambda: k.ptx, lambda: k.compile(XBLOCK=64)):
        with pytest.raises(tk.ToolkitError, match="without its binary|never run"):
            attempt()
    assert not marker.exists()


@pytest.mark.parametrize("text", ["x0 +", "(" * 500, "1+" * 20_000 + "1"])
def test_a_damaged_expression_is_refused(text):
    with pytest.raises(tk.ToolkitError, match="not an index expression"):
        expressions.parse(text)


def test_diff_of_an_edit_shows_only_the_edit(compilation):
    def renamed(y):
        return (y.sin() + 1).relu()

    difference = tk.diff(compilation, on_h100(renamed, meta(1 << 20, dtype=torch.bfloat16)))
    changed = [line for line in difference.kernels[0].source.splitlines() if line[0] in "+-"]
    assert difference and not difference.context and len(changed) == 3 and "sin" in "".join(changed)
    assert repr(difference).index("registers") < repr(difference).index("@@")


def test_diff_of_a_gpu_and_of_structure(compilation):
    def broken(x):
        y = shifted(x)
        torch._dynamo.graph_break()
        return y.sum()

    difference = tk.diff(compilation, tk.inspect(broken, meta(1 << 20, dtype=torch.bfloat16), target="a100"))
    assert [change.what for change in difference.context] == ["card"]
    assert {"forward graphs": "2", "graph breaks": "1", "kernels": "3"}.items() <= {
        c.what: c.after for c in difference.structure
    }.items()
    assert [k.before for k in difference.kernels].count(None) == 2 and not any(k.source for k in difference.kernels)
    with pytest.raises(tk.ToolkitError, match="not a int"):
        tk.diff(compilation, 3)


def test_a_summary_of_hundreds_of_kernels_stays_short():
    record = tk.load(SAMPLE).record
    kernels = tuple(replace(record.kernels[0], name=f"kernel_{'op_' * 50}{n}", bytes_moved=n) for n in range(500))
    c = loaded(replace(record, kernels=kernels, findings=record.findings * 500))
    text = repr(c)
    assert len(text.splitlines()) < 25 and "op_499" in text and "500 narrow-access" in text
    assert len(c._repr_html_()) < 10_000 and len(c.table()) == 500
