"""The examples in the README and docs/ run, and their links lead somewhere."""

import os
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from tests.course import ROOT
from toolkit._seam.inductor import setup
from toolkit.compiler.fake_gpu import shim
from toolkit.processes import isolated

PAGES = [ROOT / "README.md", ROOT / "notebooks" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, fence):
    return re.findall(rf"(?ms)^```{fence}\n(.*?)^```$", page.read_text())


def pages_with(fence, *marks):
    return [pytest.param(p, fence, id=f"{p.stem}-{fence}", marks=marks) for p in PAGES if examples(p, fence)]


@pytest.mark.parametrize(("page", "fence"), pages_with("python") + pages_with("python gpu", pytest.mark.gpu))
def test_examples_run(page, fence, tmp_path):
    """A page's `python` blocks are one script. On a GPU, its `python gpu` blocks join them."""
    if "transformers" in "".join(examples(page, "python")) and not find_spec("transformers"):
        pytest.skip("needs transformers, of the dev extra")
    script = tmp_path / "example.py"
    script.write_text("\n".join(examples(page, "python" if fence == "python" else "python(?: gpu)?")))
    if fence == "python" and not torch.cuda.is_available():  # a fork has Inductor imported already
        shim.build_shim()
        setup.warm_up()
        isolated(lambda: os.chdir(tmp_path) or runpy.run_path(str(script), run_name="__main__").clear())
        return
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path)
    assert run.returncode == 0, run.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    prose = re.sub(r"(?ms)^```.*?^```$|`[^`\n]*`", "", page.read_text())
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
