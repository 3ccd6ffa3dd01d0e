"""The examples in the README and docs/ run, and their links lead somewhere."""

import json
import os
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from tests.course import NOTEBOOKS, ROOT, examples
from toolkit._seam.inductor import setup
from toolkit.compiler.fake_gpu import shim
from toolkit.processes import isolated

PAGES = [ROOT / "README.md", ROOT / "notebooks" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def pages_with(fence, *marks):
    pages = PAGES[1:] if fence == "python" else PAGES  # test_install.py runs the README's, from a wheel
    return [pytest.param(p, fence, id=f"{p.stem}-{fence}", marks=marks) for p in pages if examples(p, fence)]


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


def prose(page):
    text = page.read_text()
    if page.suffix == ".ipynb":
        text = "\n".join("".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "markdown")
    return re.sub(r"(?ms)^```.*?^```$", "", text)


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES + NOTEBOOKS:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert broken == []
