"""Every notebook passes strict nbval, and nbval really compares."""

import json
import os
import re
import subprocess
import sys
import warnings

import pytest
import torch

from tests.course import NOTEBOOKS, ROOT, STORED_TORCH, outputs_are_comparable

pytest.importorskip("nbval", reason="needs the notebook extras")
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def nbval(path, tmp_path):
    """The tour starts a kernel as a user does, and so does each notebook on a GPU, which a fork cannot use."""
    mode = "--nbval" if outputs_are_comparable() else "--nbval-lax"
    if mode == "--nbval-lax":
        warnings.warn(f"Notebooks are run, but not compared: that takes torch {STORED_TORCH} and no GPU.", stacklevel=1)
    masks = ROOT / "tests" / "nbval_masks.cfg"
    arguments = ["-q", "-p", "no:cacheprovider", mode, "--nbval-sanitize-with", str(masks), "--color=no", str(path)]
    if path != NOTEBOOKS[0] and not torch.cuda.is_available():
        from tests import forked_nbval

        return forked_nbval.run(arguments, path.parent, tmp_path)
    command = [sys.executable, "-m", "pytest", "-p", "nbval.plugin", "--nbval-current-env", *arguments]
    alone = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # the other plugins take seconds to import
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=alone)


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


@each_notebook
def test_notebook_passes_nbval(path, tmp_path):
    run = nbval(path, tmp_path)
    assert run.returncode == 0, run.stdout[-6000:]
    assert f"\n{len(code_cells(json.loads(path.read_text())))} passed" in run.stdout


def test_outputs_are_stored_for_the_torch_that_make_installs():
    assert f"\nTORCH := {STORED_TORCH}\n" in (ROOT / "Makefile").read_text()


@each_notebook
def test_every_cell_is_stored_executed(path):
    cells = code_cells(json.loads(path.read_text()))
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not [out for cell in cells for out in cell["outputs"] if out.get("name") == "stderr"]


def test_the_course_lists_each_notebook_in_order_under_its_title():
    titles = [json.loads(path.read_text())["cells"][0]["source"][0].strip("# \n") for path in NOTEBOOKS]
    rows = re.findall(r"\| (\d+) \| \[(.*)\]\((.*)\)", (ROOT / "notebooks" / "README.md").read_text())
    assert rows == [(str(int(path.name[:2])), title, path.name) for title, path in zip(titles, NOTEBOOKS, strict=True)]


def test_every_recording_is_shown_and_can_be_recorded_again():
    cells = [cell for path in NOTEBOOKS for cell in code_cells(json.loads(path.read_text()))]
    saved = {tag.rpartition(":")[2] for cell in cells for tag in cell["metadata"].get("tags", ()) if ":" in tag}
    loaded = {name for cell in cells for name in re.findall(r'"data/([\w.]+)"', "".join(cell["source"]))}
    assert saved == loaded == {path.name for path in (ROOT / "notebooks" / "data").iterdir()}


def test_canary_with_an_altered_output_fails(tmp_path):
    if not outputs_are_comparable():
        pytest.skip("outputs are only compared on the torch that stored them, with no GPU")
    notebook = json.loads((ROOT / "notebooks" / "15_launch_configs.ipynb").read_text())
    (tmp_path / "data").symlink_to(ROOT / "notebooks" / "data")
    first = next(cell for cell in code_cells(notebook) if cell["outputs"])
    notebook["cells"] = notebook["cells"][: notebook["cells"].index(first) + 1]
    output = first["outputs"][0]
    (output["text"] if "text" in output else output["data"]["text/plain"]).append("altered")
    canary = tmp_path / "canary.ipynb"
    canary.write_text(json.dumps(notebook))
    run = nbval(canary, tmp_path)
    assert run.returncode == 1 and "Cell outputs differ" in run.stdout
